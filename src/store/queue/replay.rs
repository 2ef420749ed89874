//! Holds delivered records for a replay, where a delivery does not prove that the consumer has them.
//!
//! A held record is in `completed` and not in `cursor`, so after a restart it is queued again.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Queue;
use super::state::QueueState;
use crate::store::range_set::RangeSet;

/// After this many replays a record is not held again, so a failing link still makes progress.
const MAX_REPLAY_COUNT: usize = 3;
/// A group spans at most this fraction of the window, and of the queue's size limit.
const GROUP_DIVISOR: u32 = 64;
/// Held records may use the size limit divided by this, even in a full queue.
const RESERVE_DIVISOR: u64 = 16;

#[derive(Default)]
pub(crate) struct HeldRecords {
    /// Zero if no record is held.
    window: Duration,
    groups: VecDeque<Group>,
    /// The size of the messages in `groups`, before compression.
    bytes: u64,
    max_group_bytes: u64,
    /// Element `n` has the records that were replayed more than `n` times.
    replayed: [RangeSet; MAX_REPLAY_COUNT],
}

/// Records that were delivered at about the same time, and are released together.
struct Group {
    started_at: Instant,
    seqs: RangeSet,
    bytes: u64,
}

impl HeldRecords {
    pub(super) fn is_empty(&self) -> bool {
        self.groups.is_empty()
    }

    pub(super) fn collect_seqs(&self) -> RangeSet {
        let mut seqs = RangeSet::default();
        self.groups.iter().for_each(|it| seqs.insert_all(&it.seqs));
        seqs
    }

    pub(super) fn clear(&mut self) {
        self.groups.clear();
        self.bytes = 0;
    }
}

impl QueueState {
    /// Completes or holds the delivered record `seq`. Returns whether it starts a group, after
    /// which the queue's capacity must be updated.
    pub(crate) fn complete_delivery(
        &mut self,
        seq: u64,
        bytes: usize,
        get_time: impl FnOnce() -> Instant,
    ) -> bool {
        let held = &mut self.held;
        if held.window.is_zero() || held.replayed[MAX_REPLAY_COUNT - 1].contains(seq) {
            self.complete_records(seq..seq + 1);
            return false;
        }
        let (now, window) = (get_time(), held.window);
        let starts_group = held.groups.back().is_none_or(|last| {
            now >= last.started_at + window / GROUP_DIVISOR || last.bytes >= held.max_group_bytes
        });
        if starts_group {
            held.groups.push_back(Group {
                started_at: now,
                seqs: RangeSet::default(),
                bytes: 0,
            });
        }
        if let Some(group) = held.groups.back_mut() {
            group.seqs.insert(seq..seq + 1);
            group.bytes += bytes as u64;
            held.bytes += bytes as u64;
        }
        self.completed.insert(seq..seq + 1);
        // A consumer detects a loss at the next message, so the window starts with that.
        while (self.held.groups.get(1)).is_some_and(|next| now >= next.started_at + window) {
            self.release_oldest_group();
        }
        starts_group
    }

    /// Releases the oldest held records while the queue is over two thirds of `limit_bytes`.
    pub(super) fn release_held_excess(&mut self, limit_bytes: u64) {
        self.held.max_group_bytes = limit_bytes / u64::from(GROUP_DIVISOR);
        while self.bytes > limit_bytes / 3 * 2 && self.held.bytes > limit_bytes / RESERVE_DIVISOR {
            self.release_oldest_group();
        }
    }

    fn release_oldest_group(&mut self) {
        if let Some(group) = self.held.groups.pop_front() {
            self.held.bytes -= group.bytes;
            group.seqs.iter().for_each(|it| self.complete_records(it));
        }
    }

    /// Returns the size of the records that are queued again.
    fn requeue_held(&mut self) -> u64 {
        let seqs = self.held.collect_seqs().difference(&self.cursor);
        self.completed = self.completed.difference(&seqs);
        self.dispatched = self.dispatched.difference(&seqs);
        let mut promoted = seqs;
        for level in &mut self.held.replayed {
            let first_time = promoted.difference(level);
            promoted = promoted.difference(&first_time);
            level.insert_all(&first_time);
            *level = level.difference(&self.cursor);
        }
        let bytes = self.held.bytes;
        self.held.clear();
        bytes
    }
}

impl Queue {
    /// Holds each delivered record until `window` after the next delivery. Zero releases all.
    pub(crate) fn set_replay_window(&self, window: Duration) {
        for queue in self.iter_by_priority() {
            queue.update_state(|state| {
                state.held.window = window;
                while window.is_zero() && !state.held.is_empty() {
                    state.release_oldest_group();
                }
            });
        }
    }

    /// Queues the held records again, and returns the size of their messages.
    pub(crate) fn requeue_held_records(&self) -> u64 {
        self.iter_by_priority()
            .map(|queue| queue.update_state(QueueState::requeue_held))
            .sum()
    }
}
