//! How the delivery engine reads a queue.

use std::ops::Range;
use std::task::{Context, Poll, Waker};

use crate::model::{DeliveryOutcome, Record, RecordId};

/// Yields durable records within a window of unacknowledged bytes. A record that is unacknowledged
/// when the stream is dropped is yielded again by the next stream.
pub(crate) trait RecordStream {
    /// The next record in delivery order. `None` if no record will ever follow.
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Record>>;

    /// The first queued record at `position` or later, or `None` if there is none.
    fn poll_from(&mut self, cx: &mut Context<'_>, position: u64) -> Poll<Option<Record>>;

    /// Removes the records of `id` from the queue. Records may be acknowledged in any order.
    fn acknowledge(&mut self, id: RecordId, outcome: DeliveryOutcome);

    /// Returns the unacknowledged records of `id` to the queue, which yields them again in order.
    fn release(&mut self, id: RecordId);

    /// Wakes `waker` when a record is appended, and possibly sooner.
    fn wake_on_append(&mut self, waker: &Waker);

    /// The [positions](RecordId::get_position) from the first queued record to the next unused one.
    fn get_queued_range(&self) -> Range<u64>;
}
