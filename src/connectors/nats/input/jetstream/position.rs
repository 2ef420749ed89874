//! Which messages of a stream an input has committed.

use std::ops::RangeInclusive;

use async_nats::datetime::{DateTime, parse_rfc3339};
use chrono::SecondsFormat;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::ranges::SequenceRanges;
use crate::connectors::nats::api::{ConsumerInfo, StreamInfo, to_unix_nanos};

/// A message is added only after its commit, so any copy of this can be behind but never ahead.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Position {
    /// Empty until the input has read a stream.
    pub stream: String,
    pub stream_created: String,
    /// Distinguishes a consumer from a later one of the same name. Empty before the first one.
    pub consumer_id: String,
    /// The server's config of a named consumer, to recreate it from.
    pub consumer_config: Value,
    /// Set once a delivery of this consumer has gone to another reader.
    pub has_other_readers: bool,
    /// The committed message with the highest sequence number.
    pub newest: Option<MessageInfo>,
    /// Every message up to here is committed, acknowledged by another reader, or before the
    /// consumer's start.
    floor: u64,
    /// What this gateway committed, and the sequence numbers in between that the consumer's filter
    /// excludes. Unlike `floor`, it is exact enough to discard a redelivery by.
    committed: SequenceRanges,
    max_timestamp: i64,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) struct MessageInfo {
    pub seq: u64,
    /// When the stream stored it, in nanoseconds since 1970.
    pub timestamp: i64,
    pub byte_count: usize,
}

impl Position {
    /// The position before the first message of `stream`.
    pub(crate) fn at_start_of(stream: &StreamInfo) -> Self {
        Self {
            stream: stream.config.name.clone(),
            stream_created: format_time(stream.created),
            ..Self::default()
        }
    }

    pub(crate) fn is_known(&self) -> bool {
        !self.stream.is_empty()
    }

    /// Returns the sequence number at which a new consumer must start.
    pub(crate) fn get_resume_seq(&self) -> u64 {
        self.floor + 1
    }

    /// Returns the highest sequence number that the stream is known to have reached.
    pub(crate) fn get_max_seq(&self) -> u64 {
        self.floor.max(self.newest.map_or(0, |newest| newest.seq))
    }

    pub(crate) fn is_committed(&self, seq: u64) -> bool {
        self.committed.contains(seq)
    }

    /// Returns the lowest sequence number from `seq` on that is still to be committed.
    pub(crate) fn find_uncommitted(&self, seq: u64) -> u64 {
        self.committed.find_missing(seq.max(self.get_resume_seq()))
    }

    /// `range` must hold no message of the consumer that is not committed.
    pub(crate) fn commit_range(&mut self, range: RangeInclusive<u64>) {
        self.committed.insert(range);
        self.raise_floor(self.floor);
    }

    pub(crate) fn commit_message(&mut self, message: MessageInfo) {
        self.commit_range(message.seq..=message.seq);
        self.max_timestamp = self.max_timestamp.max(message.timestamp);
        if self.newest.is_none_or(|newest| newest.seq < message.seq) {
            self.newest = Some(message);
        }
    }

    pub(crate) fn raise_floor(&mut self, floor: u64) {
        self.floor = self.find_uncommitted(floor + 1) - 1;
    }

    /// Whether the stream has started its sequence again, or lost its latest messages in a crash:
    /// `message` is newer than every committed one, but does not come after them.
    pub(crate) fn is_seq_reused(&self, message: MessageInfo) -> bool {
        self.newest.is_some_and(|newest| message.seq <= newest.seq)
            && message.timestamp > self.max_timestamp
    }

    /// Forgets every committed message, and lowers the floor to below `seq`.
    pub(crate) fn rewind(&mut self, seq: u64) {
        self.floor = self.floor.min(seq.saturating_sub(1));
        (self.committed, self.newest, self.max_timestamp) = Default::default();
    }

    /// Records the config and the progress of a named consumer.
    pub(crate) fn record_consumer(&mut self, info: &ConsumerInfo) {
        let is_changed = |key: &&str| self.consumer_config[key] != info.raw_config[key];
        if ["filter_subject", "filter_subjects"].iter().any(is_changed) {
            // The ranges include messages that the old filter excluded.
            self.committed = SequenceRanges::default();
        }
        self.consumer_id = format_time(info.created);
        self.consumer_config.clone_from(&info.raw_config);
        self.raise_floor(info.get_ack_floor());
    }
}

pub(crate) fn format_time(time: DateTime) -> String {
    let time = chrono::DateTime::from_timestamp_nanos(to_unix_nanos(time));
    time.to_rfc3339_opts(SecondsFormat::Nanos, true)
}

/// Compares instants, because a saved time can have any number of fractional digits.
pub(crate) fn is_same_time(saved: &str, time: DateTime) -> bool {
    parse_rfc3339(saved).is_ok_and(|saved| saved == time)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_message(seq: u64, timestamp: i64) -> MessageInfo {
        MessageInfo {
            seq,
            timestamp,
            byte_count: 0,
        }
    }

    #[test]
    fn the_resume_sequence_stays_at_the_first_uncommitted_message() {
        let mut position = Position::default();
        position.raise_floor(10);
        position.commit_range(12..=20);
        assert_eq!(position.get_resume_seq(), 11);
        assert!(!position.is_committed(10));
        position.commit_message(create_message(11, 0));
        position.raise_floor(5);
        assert_eq!(position.get_resume_seq(), 21);
    }

    #[test]
    fn a_newer_message_under_a_committed_sequence_number_is_not_a_duplicate() {
        let mut position = Position::default();
        (1..=5).for_each(|seq| position.commit_message(create_message(seq, 100)));
        assert!(!position.is_seq_reused(create_message(3, 100)));
        assert!(!position.is_seq_reused(create_message(6, 200)));
        assert!(position.is_seq_reused(create_message(3, 200)));
        position.rewind(3);
        assert!(!position.is_committed(4));
        assert_eq!(position.get_resume_seq(), 3);
    }
}
