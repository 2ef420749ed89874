//! The subjects that a stream has stored recently, as a fixed-size table of checksums.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

const SLOT_COUNT: usize = 4096;

/// A subject replaces an earlier one in the same slot.
pub(super) struct StoredSubjects(Box<[AtomicU32]>);

impl Default for StoredSubjects {
    fn default() -> Self {
        Self((0..SLOT_COUNT).map(|_| AtomicU32::new(0)).collect())
    }
}

impl StoredSubjects {
    pub(super) fn insert(&self, subject: &str) {
        let checksum = crc32fast::hash(subject.as_bytes());
        self.0[checksum as usize % SLOT_COUNT].store(checksum, Relaxed);
    }

    pub(super) fn contains(&self, subject: &str) -> bool {
        let checksum = crc32fast::hash(subject.as_bytes());
        self.0[checksum as usize % SLOT_COUNT].load(Relaxed) == checksum
    }
}
