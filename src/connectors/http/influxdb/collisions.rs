//! Keeps two samples of one series from overwriting each other.
//!
//! InfluxDB keeps one value per series, field and timestamp. The gateway's times have a resolution
//! of a millisecond, so the nanoseconds are free to distinguish samples. An offset must be the same
//! on a resend, which then overwrites its own first copy.

use std::collections::HashMap;
use std::mem;

use crate::model::{Priority, RecordId};

pub(super) const NANOS_PER_MILLI: i64 = 1_000_000;
/// The capacity of a hash table with 4,096 buckets.
const SAMPLES_PER_GENERATION: usize = 3584;

/// The offset of a message that has no time of its own. It ascends in queue order, until it wraps.
pub(super) fn get_record_offset(id: RecordId) -> i64 {
    const OFFSETS_PER_PRIORITY: i64 = NANOS_PER_MILLI / 2;
    let offset = (id.seq % OFFSETS_PER_PRIORITY as u64) as i64;
    offset + i64::from(id.priority == Priority::High) * OFFSETS_PER_PRIORITY
}

/// Maps the hash of a series and a time to the checksum of the first payload with that time.
#[derive(Default)]
pub(super) struct RecentSamples {
    current: HashMap<u64, u32>,
    previous: HashMap<u64, u32>,
}

impl RecentSamples {
    /// The offset of a point event: zero, unless a different event recently had the same time.
    pub(super) fn assign_offset(&mut self, series_time_hash: u64, payload: &[u8]) -> i64 {
        if self.current.len() >= SAMPLES_PER_GENERATION {
            mem::swap(&mut self.current, &mut self.previous);
            self.current.clear();
        }
        let checksum = crc32fast::hash(payload);
        let first_checksum = self
            .current
            .entry(series_time_hash)
            .or_insert_with(|| *self.previous.get(&series_time_hash).unwrap_or(&checksum));
        match *first_checksum == checksum {
            true => 0,
            false => 1 + i64::from(checksum) % (NANOS_PER_MILLI - 1),
        }
    }
}
