//! Offline detection and poll counters of one device.

use std::time::Duration;

use super::poll::Poll;
use super::value::BadQuality;
use crate::model::DeviceStatus;
use crate::util::backoff::Backoff;

/// The longest probe interval while no other device is online, so that probes delay nothing.
const SOLE_DEVICE_PROBE_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Debug, Clone, Copy)]
pub struct OfflinePolicy {
    /// The number of consecutive polls without a response after which a device is offline.
    pub offline_after: u32,
    pub min_probe_interval: Duration,
    pub max_probe_interval: Duration,
}

impl OfflinePolicy {
    pub fn create_backoff(self) -> Backoff {
        Backoff::new(self.min_probe_interval, self.max_probe_interval)
    }
}

#[derive(Default)]
pub struct DeviceHealth {
    pub(super) status: DeviceStatus,
    /// The device is offline, and no intermediate gateway responds on its behalf either.
    pub(super) is_unresponsive: bool,
    /// Consecutive polls without a response.
    miss_count: u32,
    backoff: Option<Backoff>,
}

impl DeviceHealth {
    pub fn is_offline(&self) -> bool {
        self.status.online == Some(false)
    }

    /// Updates the status from a finished poll. If the poll got no response and the device is
    /// offline, returns the delay until the next probe.
    pub fn record_poll(
        &mut self,
        poll: &Poll,
        policy: OfflinePolicy,
        is_other_device_online: bool,
    ) -> Option<Duration> {
        self.status.polls += 1;
        self.status.skipped_polls += poll.skipped_count;
        // A poll that sent no request says nothing about the device.
        if poll.has_result {
            self.status.failed_polls += u64::from(poll.error.is_some());
            self.status.error = poll.error.as_ref().map(|error| error.message.clone());
        }
        if let Some(round_trip) = poll.round_trip {
            self.status.online = Some(true);
            self.status.round_trip_ms = Some(round_trip.as_micros() as f64 / 1000.0);
            self.is_unresponsive = false;
            self.miss_count = 0;
            self.backoff = None;
        }
        let quality = poll.get_no_response_error()?.quality;
        self.miss_count = self.miss_count.saturating_add(1);
        if self.miss_count < policy.offline_after && !self.is_offline() {
            return None;
        }
        self.status.online = Some(false);
        self.is_unresponsive = matches!(quality, BadQuality::Timeout | BadQuality::Garbled);
        let delay = self
            .backoff
            .get_or_insert(policy.create_backoff())
            .next_delay();
        Some(match is_other_device_online {
            true => delay,
            false => delay.min(SOLE_DEVICE_PROBE_INTERVAL),
        })
    }

    pub(super) fn record_connection_failure(&mut self, message: &str) {
        self.status.online = Some(false);
        self.status.error = Some(message.to_owned());
        self.is_unresponsive = false;
    }
}
