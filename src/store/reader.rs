//! Reading a queue for delivery.

pub(super) mod merged;

use std::collections::VecDeque;
use std::ops::Range;
use std::task::{Context, Poll, Waker};
use std::time::Instant;

use super::dead_letters::{DeadLetter, Origin};
use super::generate_random_id;
use super::queue::priority::get_output_name;
use super::queue::read_cursor::ReadCursor;
use super::queue::state::QueueState;
use super::queue::{Queue, retention};
use super::range_set::RangeSet;
use crate::model::{DeliveryMetadata, DeliveryOutcome, Record, RecordId};

/// Limits one poll, so that skipping a long expired backlog does not delay the connection's pings.
const MAX_BLOCKS_PER_POLL: usize = 16;

/// Reads the records of one priority.
struct QueueReader {
    queue: Queue,
    id: u64,
    backlog_cursor: ReadCursor,
    live_cursor: ReadCursor,
    window: Window,
}

/// The unacknowledged records, by sequence number. A rejected one is needed for its dead letter.
struct Window {
    records: VecDeque<Record>,
    bytes: usize,
    /// What the reader of the other priority uses of `limit_bytes`.
    other_reader_bytes: usize,
    limit_bytes: usize,
    /// Set while a record waits for capacity in the window.
    waker: Option<Waker>,
}

enum ReadStep {
    Yield(Record),
    Load {
        seq: u64,
        live: bool,
    },
    Wait,
    /// No record is queued at or after the requested sequence number.
    End,
}

impl QueueReader {
    fn new(queue: Queue, window_bytes: usize) -> Self {
        // A crash can undo a trim, whose records would then be sent after later ones.
        retention::enforce_size_limit(&queue);
        let reader_id = generate_random_id();
        queue.with_state(|state| {
            set_reader(state, Some(reader_id));
            state.live_start_seq = state.next_seq;
        });
        Self {
            queue,
            id: reader_id,
            backlog_cursor: ReadCursor::default(),
            live_cursor: ReadCursor::default(),
            window: Window {
                records: VecDeque::new(),
                bytes: 0,
                other_reader_bytes: 0,
                limit_bytes: window_bytes,
                waker: None,
            },
        }
    }

    /// With `from_seq`, takes the first record at or after that sequence number.
    fn get_next_step(&mut self, waker: &Waker, from_seq: Option<u64>) -> ReadStep {
        self.queue.with_state(|state| {
            if state.reader_id != Some(self.id) {
                return ReadStep::Wait;
            }
            while !state.is_paused {
                let next =
                    match from_seq.map(|from_seq| state.dispatched.find_first_missing(from_seq)) {
                        Some(seq) if seq >= state.next_seq => return ReadStep::End,
                        Some(seq) => Some((seq, false)),
                        None => state.find_next_unread(),
                    };
                let Some((seq, live)) = next else { break };
                let read_cursor = if live {
                    &mut self.live_cursor
                } else {
                    &mut self.backlog_cursor
                };
                let Some(record) = read_cursor.peek(seq) else {
                    // While one record exceeds the window, loading the next would only use memory.
                    if self.window.get_used_bytes() <= self.window.limit_bytes {
                        return ReadStep::Load { seq, live };
                    }
                    self.window.waker = Some(waker.clone());
                    break;
                };
                if retention::expire_record(state, record) {
                    self.queue.update_capacity(state);
                } else if !self.window.has_capacity_for(record, state.rejected_bytes) {
                    self.window.waker = Some(waker.clone());
                    break;
                } else if let Some(record) = read_cursor.take(seq) {
                    state.dispatched.insert(seq..seq + 1);
                    return ReadStep::Yield(record);
                }
            }
            state.waker = Some(waker.clone());
            ReadStep::Wait
        })
    }

    fn acknowledge_record(&self, record: Record, outcome: &DeliveryOutcome) {
        let (seq, message_bytes) = (record.id.seq, record.message.size());
        let dead_letter = match outcome {
            DeliveryOutcome::Delivered => None,
            DeliveryOutcome::Rejected(reason) => Some(DeadLetter::encode(DeadLetter {
                origin: Origin::Output(get_output_name(self.queue.name()).to_owned()),
                reason: reason.clone(),
                timestamp: record.timestamp,
                message: record.message,
                meta: DeliveryMetadata::None,
                element_keys: Vec::new(),
            })),
        };
        self.queue.with_state(|state| {
            // A record that was dropped while in flight is already counted.
            if state.reader_id != Some(self.id) || state.completed.contains(seq) {
                return;
            }
            let (bytes, mut holds_new_group) = (state.bytes, false);
            match (dead_letter, &mut state.trial_rejections) {
                (None, _) => {
                    state.delivered += 1;
                    holds_new_group = state.complete_delivery(seq, message_bytes, Instant::now);
                }
                (Some(_), Some(rejected_seqs)) => {
                    rejected_seqs.insert(seq..seq + 1);
                    state.complete_records(seq..seq + 1);
                }
                (Some(dead_letter), None) => {
                    state.completed.insert(seq..seq + 1);
                    state.rejected_bytes += dead_letter.size();
                    state.rejected.push((seq, dead_letter));
                }
            }
            if state.bytes != bytes || holds_new_group {
                self.queue.update_capacity(state);
            }
        });
    }

    fn poll_record(&mut self, cx: &mut Context<'_>, from_seq: Option<u64>) -> Poll<Option<Record>> {
        for _ in 0..MAX_BLOCKS_PER_POLL {
            let loaded = match self.get_next_step(cx.waker(), from_seq) {
                ReadStep::Yield(record) => {
                    self.window.insert(record.clone());
                    return Poll::Ready(Some(record));
                }
                ReadStep::Wait => return Poll::Pending,
                ReadStep::End => return Poll::Ready(None),
                ReadStep::Load { seq, live: true } => self.live_cursor.load_block(&self.queue, seq),
                ReadStep::Load { seq, live: false } => {
                    self.backlog_cursor.load_block(&self.queue, seq)
                }
            };
            if loaded.is_err() {
                // The alarm is raised, and the next `Store::maintain` wakes this task to retry.
                self.queue
                    .with_state(|state| state.waker = Some(cx.waker().clone()));
                return Poll::Pending;
            }
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    }

    fn release(&mut self, id: RecordId) {
        let mut released = RangeSet::default();
        for seq in id
            .get_seqs()
            .filter(|seq| self.window.remove(*seq).is_some())
        {
            released.insert(seq..seq + 1);
        }
        self.queue.update_state(|state| {
            if state.reader_id == Some(self.id) {
                // A record that was dropped while in flight must not be yielded again.
                state.dispatched = state
                    .dispatched
                    .difference(&released.difference(&state.completed));
            }
        });
    }

    fn wake_on_append(&mut self, waker: &Waker) {
        self.queue
            .with_state(|state| state.waker = Some(waker.clone()));
    }

    fn get_queued_seqs(&self) -> Range<u64> {
        self.queue.with_state(|state| {
            state.completed.find_first_missing(0).min(state.next_seq)..state.next_seq
        })
    }

    fn acknowledge(&mut self, id: RecordId, outcome: &DeliveryOutcome) {
        for seq in id.get_seqs() {
            if let Some(record) = self.window.remove(seq) {
                self.acknowledge_record(record, outcome);
            }
        }
    }
}

impl Drop for QueueReader {
    fn drop(&mut self) {
        self.queue.with_state(|state| {
            if state.reader_id == Some(self.id) {
                set_reader(state, None);
            }
        });
    }
}

fn set_reader(state: &mut QueueState, reader: Option<u64>) {
    state.reader_id = reader;
    state.waker = None;
    state.dispatched = state.completed.clone();
}

impl Window {
    fn get_used_bytes(&self) -> usize {
        self.bytes + self.other_reader_bytes
    }

    fn wake(&mut self) {
        if let Some(waker) = self.waker.take() {
            waker.wake();
        }
    }

    /// Uncommitted dead letters also count against the window.
    fn has_capacity_for(&self, record: &Record, rejected_bytes: usize) -> bool {
        let used_bytes = self.get_used_bytes() + rejected_bytes;
        used_bytes == 0 || used_bytes + record.window_bytes() <= self.limit_bytes
    }

    fn insert(&mut self, record: Record) {
        self.bytes += record.window_bytes();
        let is_before = |other: &Record| other.id.seq < record.id.seq;
        if self.records.back().is_none_or(is_before) {
            self.records.push_back(record);
        } else {
            self.records
                .insert(self.records.partition_point(is_before), record);
        }
    }

    fn remove(&mut self, seq: u64) -> Option<Record> {
        let first = self.records.pop_front_if(|first| first.id.seq == seq);
        let record = first.or_else(|| {
            let found = self
                .records
                .binary_search_by_key(&seq, |record| record.id.seq);
            self.records.remove(found.ok()?)
        })?;
        self.bytes -= record.window_bytes();
        Some(record)
    }
}
