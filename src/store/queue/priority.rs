//! An output's high-priority records are in a second queue, which its queue owns. The two have
//! their own files, cursors and sequence numbers, and share one size limit.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::Queue;
use super::limits::WhenFull;
use crate::model::Priority;

/// Appended to the output's name. No output can have such a name.
pub(super) const HIGH_PRIORITY_SUFFIX: &str = ".high";
/// The size limit divided by this is reserved for the priority that would otherwise get nothing.
const RESERVE_DIVISOR: u64 = 16;
/// Enough for a few hundred alarms.
const MIN_HIGH_PRIORITY_RESERVE_BYTES: u64 = 64 << 10;

pub(in crate::store) fn get_output_name(queue_name: &str) -> &str {
    queue_name
        .strip_suffix(HIGH_PRIORITY_SUFFIX)
        .unwrap_or(queue_name)
}

/// One queue's view of the size limit that it shares with the queue of the other priority.
#[derive(Default)]
pub(super) struct SharedLimit {
    pub priority: Priority,
    /// The stored bytes, indexed by priority.
    stored_bytes: Arc<[AtomicU64; 2]>,
}

impl SharedLimit {
    pub(super) fn to_high_priority(&self) -> Self {
        Self {
            priority: Priority::High,
            stored_bytes: self.stored_bytes.clone(),
        }
    }

    pub(super) fn set_stored_bytes(&self, bytes: u64) {
        self.stored_bytes[self.priority as usize].store(bytes, Relaxed);
    }

    /// This queue's part of `max_bytes`.
    pub(super) fn compute_limit_bytes(&self, max_bytes: u64, when_full: WhenFull) -> u64 {
        let get_remaining_bytes = |other: Priority| {
            max_bytes.saturating_sub(self.stored_bytes[other as usize].load(Relaxed))
        };
        let reserve_bytes = max_bytes / RESERVE_DIVISOR;
        match (self.priority, when_full) {
            (Priority::Normal, _) => get_remaining_bytes(Priority::High),
            (Priority::High, WhenFull::Block) => get_remaining_bytes(Priority::Normal)
                .saturating_add(reserve_bytes.max(MIN_HIGH_PRIORITY_RESERVE_BYTES)),
            // Normal records are evicted first, down to the reserve.
            (Priority::High, WhenFull::DropOldest) => max_bytes - reserve_bytes,
        }
    }
}

impl Queue {
    /// The queue that stores the records of `priority`.
    pub(crate) fn select_by_priority(&self, priority: Priority) -> &Self {
        match (priority, &self.0.high_priority) {
            (Priority::High, Some(queue)) => queue,
            _ => self,
        }
    }

    /// `None` unless this is the queue of an output.
    pub(in crate::store) fn get_high_priority_queue(&self) -> Option<&Self> {
        self.0.high_priority.as_ref()
    }

    pub(in crate::store) fn is_high_priority(&self) -> bool {
        self.0.shared_limit.priority == Priority::High
    }

    /// The high-priority queue, if there is one, and then this queue.
    pub(in crate::store) fn iter_by_priority(&self) -> impl Iterator<Item = &Self> {
        self.get_high_priority_queue().into_iter().chain([self])
    }

    /// Takes no lock. It can stay true for one maintenance interval after the last delivery.
    pub(in crate::store) fn may_have_records(&self) -> bool {
        self.0.may_have_records.load(Relaxed)
    }
}
