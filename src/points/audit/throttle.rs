//! Limits the rate at which one source adds entries for commands that wrote nothing.

use std::time::Instant;

use super::entry::AuditEntry;

/// About 200 commands with one value each.
const BURST_BYTES: f64 = 65_536.0;
/// About one such command in ten seconds.
const BYTES_PER_SECOND: f64 = 32.0;

/// A token bucket that counts stored bytes.
pub(super) struct Throttle {
    /// Negative after an entry that exceeded it.
    available_bytes: f64,
    refilled_at: Instant,
    /// The newest entry that has not been stored. It counts those that it has replaced.
    held_entry: Option<AuditEntry>,
}

impl Throttle {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            available_bytes: BURST_BYTES,
            refilled_at: now,
            held_entry: None,
        }
    }

    pub(super) fn hold_entry(&mut self, mut entry: AuditEntry) {
        entry.truncate_writes();
        if let Some(replaced) = &self.held_entry {
            entry.omitted_count += replaced.omitted_count + replaced.writes.len() as u64;
        }
        self.held_entry = Some(entry);
    }

    pub(super) fn has_held_entry(&self) -> bool {
        self.held_entry.is_some()
    }

    /// Returns the held entry's chunks if the rate allows it, or if `is_forced`.
    pub(super) fn release_entry(&mut self, now: Instant, is_forced: bool) -> Vec<(u64, Vec<u8>)> {
        let elapsed = now.saturating_duration_since(self.refilled_at);
        self.refilled_at = now;
        self.available_bytes =
            BURST_BYTES.min(self.available_bytes + elapsed.as_secs_f64() * BYTES_PER_SECOND);
        let is_allowed = is_forced || self.available_bytes > 0.0;
        let entry = self.held_entry.take_if(|_| is_allowed);
        let chunks = entry.map_or_default(AuditEntry::encode_chunks);
        self.available_bytes -= chunks.iter().map(|(_, json)| json.len()).sum::<usize>() as f64;
        chunks
    }
}
