//! A limit in bytes per second.
//!
//! A record is sent first, and its size then delays the next one. So no record is too large for the
//! limit, and none is dequeued early, which would delay a newer record under `live_first`.

use std::time::Duration;

use tokio::time::Instant;

use crate::model::Size;

/// The unused allowance that is carried over, to compensate for timers that fire late.
const MAX_BURST: Duration = Duration::from_millis(100);

#[derive(Debug, Clone)]
pub(super) struct RateLimit {
    bytes_per_second: f64,
    next_send: Option<Instant>,
}

impl RateLimit {
    pub(super) fn new(rate: Size) -> Self {
        Self {
            bytes_per_second: rate.0.max(1) as f64,
            next_send: None,
        }
    }

    pub(crate) fn get_next_send(&self) -> Option<Instant> {
        self.next_send
    }

    pub(crate) fn record_send(&mut self, bytes: usize, now: Instant) {
        let earliest = now.checked_sub(MAX_BURST).unwrap_or(now);
        let start = self.next_send.unwrap_or(now).max(earliest);
        let cost = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        self.next_send = Some(start + cost);
    }

    /// Replaces the size that was passed to the last `record_send`.
    pub(crate) fn correct_last_send(&mut self, recorded_bytes: usize, actual_bytes: usize) {
        let get_cost = |bytes| Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        self.next_send = (self.next_send)
            .and_then(|at| (at + get_cost(actual_bytes)).checked_sub(get_cost(recorded_bytes)));
    }
}
