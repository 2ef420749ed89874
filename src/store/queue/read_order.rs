//! The order in which a reader gets records: oldest first, or live records before the backlog.

use std::time::{Duration, Instant};

use super::state::QueueState;
use super::unsealed_block::UnsealedBlock;

/// Under `live_first`, live records become backlog after `LIVE_TIMEOUT`. In a queue of more than
/// `LONG_QUEUE_RECORDS`, they do as soon as newer ones are committed.
const LIVE_TIMEOUT: Duration = Duration::from_millis(500);
const LONG_QUEUE_RECORDS: u64 = 4096;
/// Every skip ahead splits the cursor, which is saved in full. After this many skips, the live
/// timeout doubles.
const SKIPS_PER_DOUBLING: usize = 64;

impl QueueState {
    /// Makes the blocks of a durable commit visible.
    pub(crate) fn publish_blocks(&mut self, blocks: Vec<UnsealedBlock>) {
        let Some(first) = blocks.first() else { return };
        if self.count_queued() == 0 {
            self.oldest_record = Some((self.next_seq, first.block.header.oldest_timestamp));
        }
        if self.limits.live_first && self.should_skip_ahead() {
            self.live_start_seq = self.next_seq;
            self.live_since = Some(Instant::now());
        }
        for unsealed in blocks {
            self.appended += u64::from(unsealed.block.header.record_count);
            self.next_seq = unsealed.block.seqs().end;
            self.bytes += unsealed.block.frame.len() as u64;
            self.unsealed_blocks.push_back(unsealed);
        }
    }

    fn should_skip_ahead(&self) -> bool {
        let doubling_count = (self.dispatched.range_count() / SKIPS_PER_DOUBLING).min(20);
        let live_timeout = LIVE_TIMEOUT * (1 << doubling_count);
        self.dispatched
            .covers(&(self.live_start_seq..self.next_seq))
            || (doubling_count == 0 && self.count_queued() > LONG_QUEUE_RECORDS)
            || self
                .live_since
                .is_none_or(|since| since.elapsed() > live_timeout)
    }

    /// The sequence number that the reader should yield next, and whether it skips a backlog.
    pub(crate) fn find_next_unread(&self) -> Option<(u64, bool)> {
        if self.is_paused {
            return None;
        }
        let oldest = self.dispatched.find_first_missing(0);
        if self.limits.live_first && oldest < self.live_start_seq {
            let live = self.dispatched.find_first_missing(self.live_start_seq);
            if live < self.next_seq {
                return Some((live, true));
            }
        }
        (oldest < self.next_seq).then_some((oldest, false))
    }
}
