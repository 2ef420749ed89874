//! The periodic check of a client's keep-alive and read rate.

use super::{ClientConnection, CloseReason};
use crate::connectors::mqtt::packet::{Packet, ReasonCode};
use std::time::Duration;
use tokio::time::Instant;

impl ClientConnection<'_> {
    pub(super) fn check_timeouts(&mut self) -> Result<(), CloseReason> {
        let period = get_check_interval(self.keep_alive);
        self.check_timer.as_mut().reset(Instant::now() + period);
        let read = std::mem::take(&mut self.bytes_since_check);
        if read > 0 || self.is_read_paused {
            self.idle_duration = Duration::ZERO;
        } else {
            self.idle_duration += period;
        }
        if self.is_read_paused && read == 0 && self.framed.unsent_bytes() == 0 {
            // The client's pings are not being read. An unsolicited PINGRESP keeps it from timing
            // out, and the write fails if it has disconnected.
            self.framed.send(&Packet::Pong);
        }
        let is_too_slow = (read as f64) < MIN_BYTES_PER_SECOND * period.as_secs_f64();
        if is_too_slow && self.read_quota.holds_large_permit() && !self.is_read_paused {
            self.slow_read_duration += period;
        }
        if self.slow_read_duration > 2 * MAX_CHECK_INTERVAL {
            return Err(CloseReason::Error(
                ReasonCode::QUOTA_EXCEEDED,
                format!("a large message arrived at under {MIN_BYTES_PER_SECOND} bytes/s"),
            ));
        }
        if !self.keep_alive.is_zero() && self.idle_duration >= self.keep_alive * 3 / 2 {
            return Err(CloseReason::ClosedByServer(ReasonCode::KEEP_ALIVE_TIMEOUT));
        }
        Ok(())
    }
}

/// The minimum rate for a large packet, which holds memory that other clients may wait for.
const MIN_BYTES_PER_SECOND: f64 = 4096.0;

const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(10);

pub(super) fn get_check_interval(keep_alive: Duration) -> Duration {
    if keep_alive.is_zero() {
        MAX_CHECK_INTERVAL
    } else {
        (keep_alive / 2).min(MAX_CHECK_INTERVAL)
    }
}
