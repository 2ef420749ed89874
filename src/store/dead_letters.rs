//! Messages that could not be routed or delivered, kept for inspection and retry.

use std::io;
use std::ops::Range;

use bytes::Bytes;
use bytestring::ByteString;
use serde::{Deserialize, Serialize};

use super::append::Append;
use super::frame;
use super::queue::limits::QueueLimits;
use super::queue::read_cursor::{ReadCursor, Scan};
use super::queue::{Queue, QueueStats};
use super::space::QueueRole;
use crate::model::{DeliveryMetadata, DropReason, Headers, Message, Record, Timestamp};

/// The dead letters are an ordinary queue, with a name that is invalid for an output.
pub(super) const DEAD_LETTER_QUEUE: &str = ".dead-letters";
/// Dead letters of routes and inputs fill at most this percentage of the size limit. The rest is
/// reserved for outputs, so that a failing route cannot block an output that has one record to
/// reject.
const INGEST_LIMIT_PERCENT: u64 = 75;
/// Removing single dead letters splits the cursor, which is held in memory and saved in full.
pub(super) const MAX_CURSOR_RANGES: usize = 4096;
/// The maximum size that one compaction moves, unless one dead letter is larger.
const MAX_COMPACTION_BYTES: usize = 256 << 10;
/// Twice the default message size limit, so that a message just over that limit is kept.
const MAX_PAYLOAD_BYTES: usize = 2 << 20;
/// A reason may quote the message.
const MAX_REASON_BYTES: usize = 1024;
const MAX_PAGE_BYTES: usize = 1 << 20;

/// Its variant index is stored on disk, so add variants only at the end.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Origin {
    Output(String),
    Route { input: String, route: String },
    Input(String),
}

#[derive(Debug, Clone, PartialEq)]
pub struct DeadLetter {
    pub origin: Origin,
    pub reason: String,
    pub timestamp: Timestamp,
    pub message: Message,
    pub meta: DeliveryMetadata,
    /// The elements of a split on which a route failed. Empty if it failed on the whole event.
    pub element_keys: Vec<u64>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct StoredDeadLetter {
    /// Increases with each dead letter, and is stable across restarts. Only compaction changes it.
    pub id: u64,
    pub dead_letter: DeadLetter,
    /// The size of a payload that was too large to keep. Such a letter cannot be retried.
    pub omitted_bytes: Option<u64>,
}

/// The payload of a record in the queue of dead letters. Any element keys follow it, and the
/// record has the message's flags.
#[derive(Serialize, Deserialize)]
struct DeadLetterPayload {
    origin: Origin,
    reason: String,
    timestamp: Timestamp,
    meta: DeliveryMetadata,
    topic: ByteString,
    headers: Bytes,
    /// `Err` holds the size of a payload that was omitted.
    payload: Result<Bytes, u64>,
}

impl DeadLetter {
    /// The record to append to [`DeadLetters::get_queue`].
    pub fn encode(mut self) -> Message {
        self.reason
            .truncate(self.reason.floor_char_boundary(MAX_REASON_BYTES));
        let stored = DeadLetterPayload {
            origin: self.origin,
            reason: self.reason,
            timestamp: self.timestamp,
            meta: self.meta,
            topic: self.message.topic,
            headers: self.message.headers.as_packed().clone(),
            payload: match self.message.payload.len() {
                0..=MAX_PAYLOAD_BYTES => Ok(self.message.payload),
                size => Err(size as u64),
            },
        };
        let mut payload = Vec::new();
        frame::encode_value(&stored, &mut payload);
        if !self.element_keys.is_empty() {
            frame::encode_value(&self.element_keys, &mut payload);
        }
        Message {
            retain: self.message.retain,
            priority: self.message.priority,
            ..Message::new("", payload)
        }
    }
}

impl StoredDeadLetter {
    fn decode(record: &Record) -> io::Result<Self> {
        let (stored, tail): (DeadLetterPayload, _) =
            postcard::take_from_bytes(&record.message.payload).map_err(io::Error::other)?;
        let element_keys = match tail {
            [] => Vec::new(),
            _ => postcard::from_bytes(tail).map_err(io::Error::other)?,
        };
        Ok(Self {
            id: record.id.seq,
            omitted_bytes: stored.payload.as_ref().err().copied(),
            dead_letter: DeadLetter {
                origin: stored.origin,
                reason: stored.reason,
                timestamp: stored.timestamp,
                meta: stored.meta,
                element_keys,
                message: Message {
                    topic: stored.topic,
                    payload: stored.payload.unwrap_or_default(),
                    headers: Headers::from_packed(stored.headers),
                    retain: record.message.retain,
                    priority: record.message.priority,
                },
            },
        })
    }
}

/// Bounded in bytes like any queue. No dead letter is evicted: a new one needs free capacity. A
/// removal is saved with the cursors.
#[derive(Clone)]
pub struct DeadLetters(pub(super) Queue);

impl DeadLetters {
    pub fn count(&self) -> u64 {
        self.0.get_stats().queued
    }

    pub(crate) fn get_stats(&self) -> QueueStats {
        self.0.get_stats()
    }

    pub(crate) fn get_queue(&self) -> &Queue {
        &self.0
    }

    /// Whether a letter of a route or an input may be added.
    pub(crate) fn has_ingest_capacity(&self) -> bool {
        let is_below_limit = self.0.with_state(|backlog| {
            let limit_bytes = self.0.get_effective_limit(backlog) / 100 * INGEST_LIMIT_PERCENT;
            backlog.bytes + self.0.get_pending_bytes() < limit_bytes
        });
        is_below_limit && self.0.has_capacity()
    }

    /// Up to `limit` dead letters with an id of at least `from_id`, oldest first. A page also ends
    /// at `MAX_PAGE_BYTES`, so only an empty page is the last. Reads from the disk.
    pub fn list(&self, from_id: u64, limit: usize) -> io::Result<Vec<StoredDeadLetter>> {
        let (mut page, mut bytes) = (Vec::new(), 0);
        for record in Scan::new(self.0.clone(), from_id).take(limit) {
            let record = record?;
            page.push(StoredDeadLetter::decode(&record)?);
            bytes += record.message.size() + size_of::<StoredDeadLetter>();
            if bytes >= MAX_PAGE_BYTES {
                break;
            }
        }
        Ok(page)
    }

    /// Returns the number of `ids` that existed.
    pub fn remove(&self, ids: &[u64]) -> u64 {
        self.0.update_state(|backlog| {
            let count_before = backlog.count_queued();
            let next = backlog.next_seq;
            ids.iter()
                .filter(|id| **id < next)
                .for_each(|id| backlog.remove_records(*id..id + 1));
            count_before - backlog.count_queued()
        })
    }

    /// Returns the number of dead letters removed.
    pub fn clear(&self) -> u64 {
        self.0.update_state(|backlog| {
            let count = backlog.count_queued();
            backlog.remove_records(0..backlog.next_seq);
            count
        })
    }

    /// The number of dead letters dropped for lack of capacity or found damaged since the last
    /// call.
    pub(crate) fn take_losses(&self) -> Vec<(DropReason, u64)> {
        self.0.take_losses()
    }

    /// `queue_size` is `gateway.queue_size`.
    pub fn configure(&self, queue_size: Option<u64>) {
        let limits = QueueLimits {
            default_size: queue_size,
            ..QueueLimits::default()
        };
        self.0.set_role(QueueRole::Internal, limits);
    }

    pub(super) fn needs_compaction(&self) -> bool {
        self.0
            .with_state(|backlog| backlog.cursor.range_count() > MAX_CURSOR_RANGES)
    }

    /// Copies the oldest short runs of consecutive dead letters to the end of the queue. Returns
    /// the copies, and the ids to remove once those are durable, which merges the cursor's ranges
    /// around each run.
    pub(super) fn read_compaction(&self) -> io::Result<(Append, Vec<u64>)> {
        let short_runs: Vec<_> = self.0.with_state(|backlog| {
            let (cursor, ids) = (&backlog.cursor, 0..backlog.cursor.end());
            // At least half of the runs are no longer than twice the mean.
            let max_length =
                2 * cursor.count_missing(ids.clone()) / cursor.range_count().max(1) as u64 + 1;
            // A long run that is not moved keeps its segment, so in a full queue all runs move.
            let is_moved =
                |run: &Range<u64>| run.end - run.start <= max_length || !self.0.has_capacity();
            let runs = cursor.iter_missing(ids).filter(is_moved);
            runs.take(MAX_CURSOR_RANGES / 2).collect()
        });
        let (mut copies, mut moved_ids) = (Append::default(), Vec::new());
        let mut read_cursor = ReadCursor::default();
        for id in short_runs.into_iter().flatten() {
            if copies.size() >= MAX_COMPACTION_BYTES {
                break;
            }
            if read_cursor.peek(id).is_none() {
                read_cursor.load_block(&self.0, id)?;
            }
            if let Some(record) = read_cursor.take(id) {
                copies.push(&self.0, &record.message, record.timestamp, false);
                moved_ids.push(id);
            }
        }
        Ok((copies, moved_ids))
    }
}
