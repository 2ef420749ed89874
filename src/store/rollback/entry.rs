//! One record of the rollback log: rows for one queue, and the records that they replace.

use std::io;
use std::ops::Range;

use bytes::Bytes;

use crate::model::Message;
use crate::store::append::Append;
use crate::store::block::{RecordDecoder, RowBatch};
use crate::store::frame;
use crate::store::queue::Queue;
use crate::store::range_set::RangeSet;
use crate::store::trial::RollbackEntryHeader;

pub(super) struct RollbackEntry {
    pub queue_name: String,
    pub header: RollbackEntryHeader,
    row_count: u32,
    rows: Bytes,
}

impl RollbackEntry {
    pub(super) fn new(queue: &Queue, header: RollbackEntryHeader, batch: RowBatch) -> Self {
        Self {
            queue_name: queue.name().to_owned(),
            header,
            row_count: batch.record_count,
            rows: batch.rows.into(),
        }
    }

    pub(super) fn encode(self) -> Message {
        let mut payload = Vec::new();
        frame::encode_value(&(&self.header, self.row_count), &mut payload);
        payload.extend_from_slice(&self.rows);
        Message::new(self.queue_name, payload)
    }

    pub(super) fn decode(message: &Message) -> io::Result<Self> {
        let ((header, row_count), rows) =
            postcard::take_from_bytes(&message.payload).map_err(io::Error::other)?;
        Ok(Self {
            queue_name: message.topic.to_string(),
            header,
            row_count,
            rows: message.payload.slice_ref(rows),
        })
    }

    /// Adds the rows to `append`, except those that `queue` has already dispatched to its output.
    /// Returns the records to remove from `queue` once `append` is durable.
    pub(super) fn restore(self, queue: &Queue, append: &mut Append) -> Vec<Range<u64>> {
        let replaced_seqs = self.header.replaced_seqs;
        let (mut sent_rows, mut sent_seqs) = (RangeSet::default(), RangeSet::default());
        queue.with_state(|state| {
            for (row, offset) in self.header.common_rows {
                let (row, seq) = (u64::from(row), replaced_seqs.start + u64::from(offset));
                if state.dispatched.contains(seq) {
                    sent_rows.insert(row..row + 1);
                    sent_seqs.insert(seq..seq + 1);
                }
            }
        });
        for record in RecordDecoder::from_rows(self.rows, self.row_count) {
            if !sent_rows.contains(record.id.seq) {
                append.push(
                    queue,
                    &record.message,
                    record.timestamp,
                    record.has_embedded_timestamp,
                );
            }
        }
        sent_seqs.iter_missing(replaced_seqs).collect()
    }
}
