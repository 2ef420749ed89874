//! Reading queued records ahead of their delivery, in bounded time.

use std::time::{Duration, Instant};

use super::Queue;
use super::read_cursor::Scan;
use crate::model::Record;

/// Limits the pass from the oldest record, and the pass over the newest ones.
const MAX_PASS_DURATION: Duration = Duration::from_secs(1);
const NEWEST_RECORD_COUNT: u64 = 4096;

/// How far a queue has been read ahead.
#[derive(Debug, Clone, Copy, Default)]
pub struct LookaheadCursor {
    /// Indexed by priority.
    next_seqs: [u64; 2],
}

impl Queue {
    /// Visits the queued records after `cursor`, oldest first. In a backlog that takes too long to
    /// read, it skips to the newest records. A read error is left to the delivery.
    pub(crate) fn read_ahead(&self, cursor: &mut LookaheadCursor, visit: &mut dyn FnMut(Record)) {
        for queue in self.iter_by_priority() {
            let next_seq = &mut cursor.next_seqs[queue.0.shared_limit.priority as usize];
            let end_seq = queue.with_state(|state| state.next_seq);
            for min_seq in [0, end_seq.saturating_sub(NEWEST_RECORD_COUNT)] {
                let deadline = Instant::now() + MAX_PASS_DURATION;
                let records = Scan::new(queue.clone(), min_seq.max(*next_seq)).flatten();
                for record in records.take_while(|_| Instant::now() < deadline) {
                    *next_seq = record.id.seq + 1;
                    visit(record);
                }
            }
        }
    }
}
