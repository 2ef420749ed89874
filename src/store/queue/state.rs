//! One queue's state in memory: where its records are, and which are removed. It does no I/O.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::task::Waker;
use std::time::Instant;

use bytes::Bytes;

use super::limits::QueueLimits;
use super::replay::HeldRecords;
use super::unsealed_block::UnsealedBlock;
use crate::model::{DropReason, Message, Timestamp};
use crate::store::block::Block;
use crate::store::checkpoint::QueueCheckpoint;
use crate::store::gaps::PendingGaps;
use crate::store::range_set::RangeSet;
use crate::store::segment::Segment;
use crate::store::space::{QueueRole, Usage};

pub(crate) enum RecordLocation {
    /// With its rows, if they were cached.
    Unsealed(Block, Option<Bytes>),
    Segment(Segment),
    /// No record is stored between the requested sequence number and `next_stored_seq`.
    Missing {
        next_stored_seq: u64,
    },
}

#[derive(Default)]
pub(crate) struct QueueState {
    pub limits: QueueLimits,
    pub role: QueueRole,
    pub usage: Usage,
    /// How much the disk lets the queue grow, whatever its size limit.
    pub growth_bytes: u64,
    /// Replaces the size limit while the disk does not let the queue grow.
    pub disk_limit_bytes: Option<u64>,
    pub next_seq: u64,
    pub segments: VecDeque<Segment>,
    pub unsealed_blocks: VecDeque<UnsealedBlock>,
    /// The total size of `segments` and `unsealed_blocks`.
    pub bytes: u64,
    /// Segments that the cursor covers, each with the version that must be durable before its
    /// deletion.
    pub obsolete_segments: VecDeque<(u64, Segment)>,

    /// The records that are permanently removed.
    pub cursor: RangeSet,
    /// `cursor`, plus the records that are kept only for a trial, a replay or an uncommitted dead
    /// letter.
    pub completed: RangeSet,
    pub(super) held: HeldRecords,
    /// `completed`, plus the records that the current reader has in flight.
    pub dispatched: RangeSet,
    /// Rejected records and their dead letters.
    pub rejected: Vec<(u64, Message)>,
    pub rejected_bytes: usize,
    /// During a trial, the records that were rejected.
    pub trial_rejections: Option<RangeSet>,
    /// `rejected` is waiting for capacity in the dead-letter queue.
    pub awaits_dead_letter_capacity: bool,
    /// A rollback would replace some of its records. Until the trial ends, the size limit does not
    /// apply and `rejected` gets no dead letters.
    pub has_trial_records: bool,
    /// The rollback log is being replayed, so the reader gets no record and nothing is trimmed.
    pub is_paused: bool,

    pub gaps: PendingGaps,
    /// The version that must be durable before the frozen gaps are sent.
    pub gaps_version: u64,
    pub losses: BTreeMap<DropReason, u64>,
    /// Counts the changes to `cursor` and `gaps`.
    pub version: u64,
    pub saved_version: u64,
    pub unsaved_since: Option<Instant>,

    /// The id of the current reader. Any other reader is stale.
    pub reader_id: Option<u64>,
    pub waker: Option<Waker>,
    pub live_start_seq: u64,
    pub live_since: Option<Instant>,

    /// The sequence number and timestamp of the first record not in `completed`, as last read.
    pub oldest_record: Option<(u64, Timestamp)>,
    pub unreadable_since: Option<Instant>,
    pub appended: u64,
    pub appended_bytes: u64,
    pub delivered: u64,
}

impl QueueState {
    pub(crate) fn count_queued(&self) -> u64 {
        self.completed.count_missing(0..self.next_seq)
    }

    /// The rejected records that stay in the queue because they cannot get dead letters yet.
    pub(crate) fn count_held_rejections(&self) -> u64 {
        match self.awaits_dead_letter_capacity || self.has_trial_records {
            true => self.rejected.len() as u64,
            false => 0,
        }
    }

    /// During a trial only the disk limits the queue.
    pub(crate) fn is_size_limit_suspended(&self) -> bool {
        self.trial_rejections.is_some() || self.has_trial_records
    }

    pub(crate) fn find_unsealed_index(&self, seq: u64) -> usize {
        self.unsealed_blocks
            .partition_point(|unsealed| unsealed.block.seqs().end <= seq)
    }

    pub(crate) fn locate_record(&self, seq: u64) -> RecordLocation {
        let segment = self.segments.get(
            self.segments
                .partition_point(|segment| segment.seqs.end <= seq),
        );
        let unsealed = self.unsealed_blocks.get(self.find_unsealed_index(seq));
        match (segment, unsealed) {
            (Some(segment), _) if segment.seqs.contains(&seq) => {
                RecordLocation::Segment(segment.clone())
            }
            (_, Some(UnsealedBlock { block, rows })) if block.seqs().contains(&seq) => {
                RecordLocation::Unsealed(block.clone(), rows.as_ref().map(|rows| rows.0.clone()))
            }
            _ => RecordLocation::Missing {
                next_stored_seq: segment
                    .map(|segment| segment.seqs.start)
                    .or(unsealed.map(|unsealed| unsealed.block.seqs().start))
                    .unwrap_or(self.next_seq),
            },
        }
    }

    /// Marks records as completed. They are removed permanently unless the queue is on trial.
    pub(crate) fn complete_records(&mut self, seqs: Range<u64>) {
        self.completed.insert(seqs.clone());
        if self.trial_rejections.is_none() {
            self.advance_cursor(seqs);
        }
    }

    /// Removes records permanently, and counts those that were still queued as lost.
    pub(crate) fn drop_records(
        &mut self,
        seqs: Range<u64>,
        reason: DropReason,
        time_range: (Timestamp, Timestamp),
    ) -> u64 {
        let rejected = self.take_rejected(|seq| seqs.contains(&seq));
        let count = self.completed.count_missing(seqs.clone()) + rejected.len() as u64;
        if count > 0 {
            *self.losses.entry(reason).or_default() += count;
            self.gaps.add(reason, Some(count), time_range);
        }
        self.remove_records(seqs);
        count
    }

    pub(crate) fn remove_records(&mut self, seqs: Range<u64>) {
        self.take_rejected(|seq| seqs.contains(&seq));
        self.dispatched.insert(seqs.clone());
        self.completed.insert(seqs.clone());
        self.advance_cursor(seqs);
    }

    fn advance_cursor(&mut self, seqs: Range<u64>) {
        self.cursor.insert(seqs.clone());
        self.increment_version();
        self.release_storage(seqs);
    }

    /// Releases the blocks and segments that overlap `seqs` and that the cursor covers.
    pub(crate) fn release_storage(&mut self, seqs: Range<u64>) {
        let mut index = self.find_unsealed_index(seqs.start);
        while let Some(UnsealedBlock { block, .. }) = self.unsealed_blocks.get(index)
            && block.seqs().start < seqs.end
        {
            if self.cursor.covers(&block.seqs()) {
                self.bytes -= block.frame.len() as u64;
                self.unsealed_blocks.remove(index);
            } else {
                index += 1;
            }
        }
        let mut index = self
            .segments
            .partition_point(|segment| segment.seqs.end <= seqs.start);
        while let Some(segment) = self.segments.get(index)
            && segment.seqs.start < seqs.end
        {
            if self.cursor.covers(&segment.seqs) {
                self.bytes -= segment.bytes;
                let obsolete = self
                    .segments
                    .remove(index)
                    .map(|segment| (self.version, segment));
                self.obsolete_segments.extend(obsolete);
            } else {
                index += 1;
            }
        }
    }

    /// Replaces unsealed blocks by `segment`. Returns the smaller segment that it supersedes, if
    /// any.
    pub(crate) fn add_segment(&mut self, segment: Segment) -> Option<Segment> {
        let replaced = self
            .segments
            .pop_back_if(|last| last.seqs.start == segment.seqs.start);
        let sealed = self
            .unsealed_blocks
            .drain(..self.find_unsealed_index(segment.seqs.end));
        let sealed_bytes: usize = sealed.map(|unsealed| unsealed.block.frame.len()).sum();
        self.bytes -= sealed_bytes as u64 + replaced.as_ref().map_or(0, |old| old.bytes);
        self.bytes += segment.bytes;
        let seqs = segment.seqs.clone();
        self.segments.push_back(segment);
        self.release_storage(seqs);
        replaced
    }

    /// Advances the cursor over the rejected records `seqs`, whose dead letters are durable.
    pub(crate) fn remove_rejected(&mut self, seqs: &RangeSet) {
        for seq in self.take_rejected(|seq| seqs.contains(seq)) {
            self.advance_cursor(seq..seq + 1);
        }
    }

    /// Removes the matching records from `rejected`, and returns their sequence numbers.
    fn take_rejected(&mut self, matches: impl Fn(u64) -> bool) -> Vec<u64> {
        let taken = self.rejected.extract_if(.., |(seq, _)| matches(*seq));
        taken
            .map(|(seq, dead_letter)| {
                self.rejected_bytes -= dead_letter.size();
                seq
            })
            .collect()
    }

    pub(crate) fn end_trial(&mut self, rewind: bool) {
        let Some(rejected_seqs) = self.trial_rejections.take() else {
            return;
        };
        let mut pending_dead_letter_seqs = RangeSet::default();
        self.rejected
            .iter()
            .for_each(|(seq, _)| pending_dead_letter_seqs.insert(*seq..seq + 1));
        if rewind {
            self.held.clear();
        }
        let held_seqs = self.held.collect_seqs();
        if !rewind {
            // What a trial rejected is sent once more, and becomes a dead letter if that fails.
            let resend_seqs = rejected_seqs.difference(&self.cursor);
            self.dispatched = self.dispatched.difference(&resend_seqs);
            self.cursor = self
                .completed
                .difference(&resend_seqs)
                .difference(&held_seqs.difference(&self.cursor))
                .difference(&pending_dead_letter_seqs.difference(&self.cursor));
            self.increment_version();
            self.release_storage(0..self.next_seq);
        }
        self.completed = self.cursor.clone();
        self.completed.insert_all(&held_seqs);
        self.rejected
            .iter()
            .for_each(|(seq, _)| self.completed.insert(*seq..seq + 1));
        if self.reader_id.is_none() {
            self.dispatched = self.completed.clone();
        }
    }

    pub(crate) fn has_saved_gaps(&self) -> bool {
        self.saved_version >= self.gaps_version
    }

    pub(crate) fn increment_version(&mut self) {
        self.version += 1;
        self.unsaved_since.get_or_insert_with(Instant::now);
    }

    pub(crate) fn to_checkpoint(&self) -> QueueCheckpoint {
        QueueCheckpoint {
            version: self.version,
            next_seq: self.next_seq,
            cursor: self.cursor.clone(),
            gaps: self.gaps.clone(),
        }
    }

    pub(crate) fn set_saved_version(&mut self, version: u64) {
        self.saved_version = self.saved_version.max(version);
        self.unsaved_since = (self.saved_version < self.version).then(Instant::now);
    }
}
