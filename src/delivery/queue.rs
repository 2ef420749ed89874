//! The queue that an engine reads. It is a trait so that simulations can run without a disk.

use std::time::Duration;

use crate::model::{Gap, Record, RecordId};
use crate::store::{LookaheadCursor, Queue, RecordStream};

pub(crate) trait QueueAccess: Send + Sync {
    /// Opens a stream that replaces any earlier one, with at most `window_bytes` unacknowledged.
    fn open_stream(&self, window_bytes: usize) -> Box<dyn RecordStream>;

    /// The gaps that the destination has not acknowledged, or `None` while they are being saved.
    /// It is never called while a gap event is in flight.
    fn list_pending_gaps(&self) -> Option<Vec<Gap>>;

    /// Removes the gap `id`, whose event was delivered.
    fn remove_gap(&self, id: RecordId);

    /// Holds delivered records for `window`, or none if it is zero.
    fn hold_delivered(&self, window: Duration);

    /// Queues the held records again, and returns their size in bytes.
    fn requeue_held(&self) -> u64;

    /// Visits the queued records after `cursor`, for a bounded time.
    fn visit_queued(&self, cursor: &mut LookaheadCursor, visit: &mut dyn FnMut(Record));
}

impl QueueAccess for Queue {
    fn open_stream(&self, window_bytes: usize) -> Box<dyn RecordStream> {
        Box::new(self.create_reader(window_bytes))
    }

    fn list_pending_gaps(&self) -> Option<Vec<Gap>> {
        self.freeze_gaps()
    }

    fn remove_gap(&self, id: RecordId) {
        self.acknowledge_gap(id);
    }

    fn hold_delivered(&self, window: Duration) {
        self.set_replay_window(window);
    }

    fn requeue_held(&self) -> u64 {
        self.requeue_held_records()
    }

    fn visit_queued(&self, cursor: &mut LookaheadCursor, visit: &mut dyn FnMut(Record)) {
        self.read_ahead(cursor, visit);
    }
}
