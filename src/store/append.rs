//! Records that await a commit. They are encoded on the thread that produced them.

use super::block::{RowBatch, RowBatchBuilder};
use super::queue::Queue;
use super::trial::{RollbackEntryHeader, Trial, TrialScope};
use crate::model::{Message, Timestamp};

/// Records for any number of queues that are committed atomically.
#[derive(Default)]
pub struct Append {
    pub(super) parts: Vec<AppendPart>,
    size: usize,
}

impl Append {
    /// `has_embedded_timestamp` is true if the gateway wrote `timestamp` into the payload.
    pub fn push(
        &mut self,
        queue: &Queue,
        message: &Message,
        timestamp: Timestamp,
        has_embedded_timestamp: bool,
    ) {
        self.size += self
            .get_part(queue.select_by_priority(message.priority), None)
            .push(message, timestamp, has_embedded_timestamp);
    }

    /// As `push`, for a record whose delivery depends on the outcome of `trial`.
    pub(crate) fn push_in_trial(
        &mut self,
        (trial, scope): (&Trial, TrialScope),
        queue: &Queue,
        message: &Message,
        timestamp: Timestamp,
        has_embedded_timestamp: bool,
    ) {
        let part = self.get_part(queue.select_by_priority(message.priority), Some(trial));
        let mut added_bytes = 0;
        if let Some(old_rows) = part
            .old_rows
            .as_mut()
            .filter(|_| scope != TrialScope::NewOnly)
        {
            let common_offset = (scope == TrialScope::Both).then_some(part.record_count);
            added_bytes += old_rows.push(message, timestamp, has_embedded_timestamp, common_offset);
        }
        if scope != TrialScope::OldOnly {
            added_bytes += part.push(message, timestamp, has_embedded_timestamp);
        }
        self.size += added_bytes;
    }

    /// The size in memory, in bytes.
    pub fn size(&self) -> usize {
        self.size
    }

    pub fn is_empty(&self) -> bool {
        self.size == 0
    }

    /// Reuses only the last part of `queue`, so that its records stay in order.
    fn get_part(&mut self, queue: &Queue, trial: Option<&Trial>) -> &mut AppendPart {
        let last = self.parts.iter().rposition(|part| part.queue == *queue);
        let reusable = last.filter(|&last| self.parts[last].old_rows.is_some() == trial.is_some());
        let index = reusable.unwrap_or_else(|| {
            self.parts.push(AppendPart::new(queue, trial));
            self.parts.len() - 1
        });
        &mut self.parts[index]
    }
}

/// The records of an append that belong to one queue. They count against the queue's capacity until
/// the part is dropped.
pub(super) struct AppendPart {
    pub queue: Queue,
    /// The total size of the messages before encoding.
    pub message_bytes: u64,
    pub record_count: u32,
    row_bytes: usize,
    full_batches: Vec<RowBatch>,
    builder: RowBatchBuilder,
    old_rows: Option<Box<OldRows>>,
}

/// The rows that replace a part after a rollback. They count against the rollback log's capacity.
struct OldRows {
    trial: Trial,
    builder: RowBatchBuilder,
    common_rows: Vec<(u32, u32)>,
    row_bytes: usize,
}

impl AppendPart {
    fn new(queue: &Queue, trial: Option<&Trial>) -> Self {
        Self {
            queue: queue.clone(),
            message_bytes: 0,
            record_count: 0,
            row_bytes: 0,
            full_batches: Vec::new(),
            builder: RowBatchBuilder::default(),
            old_rows: trial.map(|trial| {
                Box::new(OldRows {
                    trial: trial.clone(),
                    builder: RowBatchBuilder::default(),
                    common_rows: Vec::new(),
                    row_bytes: 0,
                })
            }),
        }
    }

    fn push(
        &mut self,
        message: &Message,
        timestamp: Timestamp,
        has_embedded_timestamp: bool,
    ) -> usize {
        let batch = &mut self.builder.batch;
        if batch.record_count > 0
            && batch.rows.len() + message.size() > self.queue.get_max_block_bytes()
        {
            self.full_batches.push(std::mem::take(batch));
        }
        let added_bytes = self
            .builder
            .push(message, timestamp, has_embedded_timestamp);
        self.message_bytes += message.size() as u64;
        self.record_count += 1;
        self.row_bytes += added_bytes;
        self.queue.add_pending_bytes(added_bytes);
        added_bytes
    }

    pub(crate) fn take_batches(&mut self) -> impl Iterator<Item = RowBatch> {
        let batches = self
            .full_batches
            .drain(..)
            .chain([std::mem::take(&mut self.builder.batch)]);
        batches.filter(|batch| batch.record_count > 0)
    }

    pub(crate) fn get_trial(&self) -> Option<&Trial> {
        Some(&self.old_rows.as_ref()?.trial)
    }

    pub(crate) fn has_ended_trial(&self) -> bool {
        self.get_trial().and_then(Trial::get_outcome).is_some()
    }

    /// Detaches the part from its trial. The caller sets the header's `replaced_seqs`.
    pub(crate) fn take_old_rows(&mut self) -> Option<(RollbackEntryHeader, RowBatch)> {
        let mut old_rows = self.old_rows.take()?;
        let header = RollbackEntryHeader {
            routing_digest: Some(old_rows.trial.get_routing_digest()),
            replaced_seqs: 0..0,
            common_rows: std::mem::take(&mut old_rows.common_rows),
        };
        Some((header, std::mem::take(&mut old_rows.builder.batch)))
    }
}

impl Drop for AppendPart {
    fn drop(&mut self) {
        self.queue.subtract_pending_bytes(self.row_bytes);
    }
}

impl OldRows {
    /// `common_offset` is the index of the same record in the part. Returns the bytes added.
    fn push(
        &mut self,
        message: &Message,
        timestamp: Timestamp,
        has_embedded_timestamp: bool,
        common_offset: Option<u32>,
    ) -> usize {
        let row_index = self.builder.batch.record_count;
        self.common_rows
            .extend(common_offset.map(|offset| (row_index, offset)));
        let added_bytes = self
            .builder
            .push(message, timestamp, has_embedded_timestamp)
            + size_of::<(u32, u32)>();
        self.row_bytes += added_bytes;
        self.trial.get_log().add_pending_bytes(added_bytes);
        added_bytes
    }
}

impl Drop for OldRows {
    fn drop(&mut self) {
        self.trial.get_log().subtract_pending_bytes(self.row_bytes);
    }
}
