//! Detects births that exceed a packet size limit which the broker has not announced.
//!
//! An MQTT 3.1.1 broker only closes the connection. The next session would send the same births, so
//! the engine would never get to test the record that has supplied a long text.

use std::collections::HashMap;

use super::table::MetricTable;
use crate::connector::{ConnectorError, ConnectorErrorKind};

/// An unstable link can end two sessions in the same way, so births keep text up to this size.
const MAX_SHORT_TEXT_BYTES: usize = 256;

#[derive(Default)]
pub(super) struct BirthMonitor {
    /// The size of each DBIRTH that no pong has followed, by device index.
    unconfirmed_sizes: HashMap<usize, usize>,
    /// The number of the first ping after those births.
    confirming_ping: u64,
    /// The largest unconfirmed DBIRTH of an earlier session, until one as large is confirmed.
    failed_bytes: Option<usize>,
}

impl BirthMonitor {
    pub(super) fn record_birth(&mut self, device_index: usize, bytes: usize, ping_count: u64) {
        self.unconfirmed_sizes.insert(device_index, bytes);
        self.confirming_ping = ping_count + 1;
    }

    pub(super) fn record_pongs(&mut self, pong_count: u64) {
        if pong_count >= self.confirming_ping
            && let Some((_, confirmed_bytes)) = self.find_largest_birth()
        {
            self.failed_bytes.take_if(|bytes| *bytes <= confirmed_bytes);
            self.unconfirmed_sizes.clear();
        }
    }

    /// Call it before each session. If two sessions have ended on unconfirmed births, it discards
    /// long text values, so that no birth has more than half the size of the largest.
    pub(super) fn shrink_failed_births(&mut self, table: &mut MetricTable) {
        let Some((_, largest_bytes)) = self.find_largest_birth() else {
            return;
        };
        let is_repeat = self.failed_bytes.replace(largest_bytes).is_some();
        for (device_index, bytes) in self.unconfirmed_sizes.drain() {
            let excess_bytes = bytes.saturating_sub(largest_bytes / 2);
            if is_repeat && table.shrink_birth(device_index, excess_bytes, MAX_SHORT_TEXT_BYTES) {
                self.failed_bytes = None;
            }
        }
    }

    /// Adds the largest birth to the `error` of the second session that ends on unconfirmed births.
    pub(super) fn explain_error(&self, error: &mut ConnectorError, table: &MetricTable) {
        if error.kind == ConnectorErrorKind::Unreachable
            && self.failed_bytes.is_some()
            && let Some((device_index, bytes)) = self.find_largest_birth()
        {
            error.message += &format!(
                "; the DBIRTH of `{}` has {bytes} bytes, which may exceed the broker's packet size",
                table.devices.keys()[device_index]
            );
        }
    }

    /// The device index and the size of the largest unconfirmed DBIRTH.
    fn find_largest_birth(&self) -> Option<(usize, usize)> {
        let births = self.unconfirmed_sizes.iter();
        let (bytes, device_index) = births.map(|(index, bytes)| (*bytes, *index)).max()?;
        Some((device_index, bytes))
    }
}
