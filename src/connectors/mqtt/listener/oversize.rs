//! Recognizes the resend of an oversize message, so that it gets only one dead letter.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};

/// 8 KiB, and more than the default of `max_clients`.
const MAX_ENTRIES: usize = 1024;

/// A message is identified by its topic and size, which is all that its dead letter shows. The
/// client id is left out, because many devices choose a new one for each connection.
#[derive(Default)]
pub(super) struct OversizeHistory {
    /// The least recently seen comes first.
    hashes: RefCell<VecDeque<u64>>,
    hasher: RandomState,
}

impl OversizeHistory {
    /// Returns whether the message was recorded before.
    pub(super) fn record_message(&self, topic: &str, payload_bytes: usize) -> bool {
        let hash = self.hasher.hash_one((topic, payload_bytes));
        let mut hashes = self.hashes.borrow_mut();
        let index = hashes.iter().position(|known| *known == hash);
        if index.is_some() || hashes.len() == MAX_ENTRIES {
            hashes.remove(index.unwrap_or(0));
        }
        hashes.push_back(hash);
        index.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_least_recently_seen_message_is_evicted() {
        let history = OversizeHistory::default();
        assert!((0..MAX_ENTRIES).all(|size| !history.record_message("a", size)));
        assert!(history.record_message("a", 0));
        assert!(!history.record_message("b", 0));
        assert!(history.record_message("a", 0));
        assert!(!history.record_message("a", 1));
        assert_eq!(history.hashes.borrow().len(), MAX_ENTRIES);
    }
}
