//! One stream over an output's two queues, which yields high-priority records first.

use std::ops::Range;
use std::task::{Context, Poll, Waker, ready};

use super::QueueReader;
use crate::model::{
    DeliveryOutcome, FIRST_NORMAL_POSITION, Priority, Record, RecordId, join_queued_ranges,
};
use crate::store::queue::Queue;
use crate::store::record_stream::RecordStream;

/// A stream without an end. Once a newer reader exists, this one yields and acknowledges nothing.
pub(crate) struct Reader {
    high: QueueReader,
    normal: QueueReader,
}

impl Queue {
    /// Replaces any earlier reader, and yields that reader's unacknowledged records again.
    pub(crate) fn create_reader(&self, window_bytes: usize) -> Reader {
        let high_priority_queue = self
            .get_high_priority_queue()
            .expect("only the queue of an output has a reader");
        Reader {
            high: QueueReader::new(high_priority_queue.clone(), window_bytes),
            normal: QueueReader::new(self.clone(), window_bytes),
        }
    }
}

impl Reader {
    /// Polls the reader of `priority`. The two readers share one window.
    fn poll_record(
        &mut self,
        cx: &mut Context<'_>,
        priority: Priority,
        from_seq: Option<u64>,
    ) -> Poll<Option<Record>> {
        let (reader, other) = self.select_readers(priority);
        reader.window.other_reader_bytes = other.window.bytes;
        reader.poll_record(cx, from_seq)
    }

    /// `None` if no high-priority record is unread from `seq` on.
    fn poll_high_priority(&mut self, cx: &mut Context<'_>, seq: u64) -> Poll<Option<Record>> {
        let polled = self.poll_record(cx, Priority::High, Some(seq));
        if polled.is_pending() {
            // The end of a pause wakes only the reader of a queue that has unread records.
            self.normal.wake_on_append(cx.waker());
        }
        polled
    }

    /// The reader of `priority`, and the other one.
    fn select_readers(&mut self, priority: Priority) -> (&mut QueueReader, &mut QueueReader) {
        match priority {
            Priority::High => (&mut self.high, &mut self.normal),
            Priority::Normal => (&mut self.normal, &mut self.high),
        }
    }
}

impl RecordStream for Reader {
    fn poll_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Record>> {
        // While a high-priority record waits for the window, no normal record may take its space.
        if self.high.queue.may_have_records()
            && let Some(record) = ready!(self.poll_high_priority(cx, 0))
        {
            return Poll::Ready(Some(record));
        }
        match self.poll_record(cx, Priority::Normal, None) {
            Poll::Pending => self.poll_record(cx, Priority::High, None),
            polled => polled,
        }
    }

    fn poll_from(&mut self, cx: &mut Context<'_>, position: u64) -> Poll<Option<Record>> {
        if position < FIRST_NORMAL_POSITION
            && let Some(record) = ready!(self.poll_high_priority(cx, position))
        {
            return Poll::Ready(Some(record));
        }
        let seq = position.saturating_sub(FIRST_NORMAL_POSITION);
        self.poll_record(cx, Priority::Normal, Some(seq))
    }

    fn acknowledge(&mut self, id: RecordId, outcome: DeliveryOutcome) {
        let (reader, other) = self.select_readers(id.priority);
        reader.acknowledge(id, &outcome);
        reader.window.wake();
        other.window.wake();
    }

    fn release(&mut self, id: RecordId) {
        self.select_readers(id.priority).0.release(id);
    }

    fn wake_on_append(&mut self, waker: &Waker) {
        self.high.wake_on_append(waker);
        self.normal.wake_on_append(waker);
    }

    fn get_queued_range(&self) -> Range<u64> {
        join_queued_ranges(self.high.get_queued_seqs(), self.normal.get_queued_seqs())
    }
}
