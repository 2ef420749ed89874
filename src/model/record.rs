//! The messages that routes produce and the records that outputs send.

use std::fmt::Write;
use std::ops::Range;

use bytes::Bytes;
use bytestring::ByteString;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{DropReason, Headers, Timestamp};

/// The [position](RecordId::get_position) of the normal record with sequence number 0.
pub const FIRST_NORMAL_POSITION: u64 = 1 << 62;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Priority {
    #[default]
    Normal,
    High,
}

/// A fully rendered message. For the state database, `topic` is the path.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Message {
    pub topic: ByteString,
    pub payload: Bytes,
    pub headers: Headers,
    /// The destination should keep the message for later subscribers.
    pub retain: bool,
    pub priority: Priority,
}

impl Message {
    pub fn new(topic: impl Into<ByteString>, payload: impl Into<Bytes>) -> Self {
        Self {
            topic: topic.into(),
            payload: payload.into(),
            ..Self::default()
        }
    }

    pub fn size(&self) -> usize {
        self.topic.len() + self.payload.len() + self.headers.size()
    }
}

/// A durable message that was read from a queue.
#[derive(Debug, Clone, PartialEq)]
pub struct Record {
    pub id: RecordId,
    pub timestamp: Timestamp,
    /// The gateway wrote `timestamp` into the payload, and may correct it there.
    pub has_embedded_timestamp: bool,
    pub message: Message,
}

impl Record {
    /// The bytes that it occupies in a record stream's window until it is acknowledged.
    pub fn window_bytes(&self) -> usize {
        self.message.size() + size_of::<Self>()
    }

    /// Whether the time of its readings is from an unsynchronized clock. `has_own_time` means
    /// that they take their time from the payload, which a device may have written.
    pub fn is_time_unsynchronized(&self, has_own_time: bool) -> bool {
        !self.timestamp.is_synchronized() && (!has_own_time || self.has_embedded_timestamp)
    }
}

/// Identifies a record within its queue. It is stable across resends and never reused, even after
/// corruption or on a cloned disk image, because JetStream deduplicates on it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct RecordId {
    /// Chosen at random at each start, and stored with the record.
    pub epoch: u64,
    /// Each priority has its own sequence numbers.
    pub priority: Priority,
    pub seq: u64,
    /// The number of records that this id covers, starting at `seq`: more than one for a batch.
    pub count: u32,
}

impl RecordId {
    pub fn get_seqs(&self) -> Range<u64> {
        self.seq..self.seq + u64::from(self.count)
    }

    /// The record's index in the delivery order, in which every high-priority record precedes
    /// every normal one.
    pub fn get_position(&self) -> u64 {
        match self.priority {
            Priority::High => self.seq,
            Priority::Normal => FIRST_NORMAL_POSITION + self.seq,
        }
    }

    pub fn get_positions(&self) -> Range<u64> {
        self.get_position()..self.get_position() + u64::from(self.count)
    }

    /// Formats the id as the destination receives it.
    pub fn format_message_id(&self, queue: &str) -> String {
        let mut text = String::with_capacity(queue.len() + 32);
        self.write_message_id(queue, &mut text);
        text
    }

    /// Like `format_message_id`, but overwrites a reusable buffer.
    pub fn write_message_id(&self, queue: &str, text: &mut String) {
        let (epoch, seq, count) = (self.epoch, self.seq, self.count);
        text.clear();
        let _ = match self.priority {
            Priority::Normal => write!(text, "{queue}-{epoch:x}-{seq}"),
            Priority::High => write!(text, "{queue}-{epoch:x}-h{seq}"),
        };
        if count != 1 {
            let _ = write!(text, "+{count}");
        }
    }
}

/// Converts the queued sequence numbers of each priority to one range of positions.
pub fn join_queued_ranges(high: Range<u64>, normal: Range<u64>) -> Range<u64> {
    let normal = FIRST_NORMAL_POSITION + normal.start..FIRST_NORMAL_POSITION + normal.end;
    match (high.is_empty(), normal.is_empty()) {
        (true, _) => normal,
        (false, true) => high,
        (false, false) => high.start..normal.end,
    }
}

/// How a record leaves its queue.
#[derive(Debug, Clone, PartialEq)]
pub enum DeliveryOutcome {
    Delivered,
    /// Rejected permanently, for this reason. It becomes a dead letter, and the cursor advances.
    Rejected(String),
}

/// A range of events that one queue dropped, not yet reported to the destination.
#[derive(Debug, Clone, PartialEq)]
pub struct Gap {
    /// Differs from every record's id.
    pub id: RecordId,
    /// `None` if corruption has made the count unknown.
    pub count: Option<u64>,
    pub from: Timestamp,
    pub to: Timestamp,
    pub reason: DropReason,
}
