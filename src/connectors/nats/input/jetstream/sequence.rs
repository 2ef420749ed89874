//! Checks the sequence numbers of one connection's deliveries.

use std::ops::RangeInclusive;

use crate::connector::ConnectorError;
use crate::connectors::nats::api::ConsumerInfo;

/// A consumer numbers every delivery, so a gap in those numbers shows that one went elsewhere.
pub(super) struct SequenceTracker {
    is_exclusive: bool,
    consumer_seq: u64,
    /// The highest stream sequence that the consumer has delivered. `None` after a gap.
    stream_seq: Option<u64>,
}

impl SequenceTracker {
    /// With `is_exclusive`, the consumer has no other reader, so a gap is an error.
    pub(super) fn new(info: &ConsumerInfo, is_exclusive: bool) -> Self {
        Self {
            is_exclusive,
            consumer_seq: info.delivered.consumer_sequence,
            stream_seq: Some(info.delivered.stream_sequence),
        }
    }

    pub(crate) fn has_gap(&self) -> bool {
        self.stream_seq.is_none()
    }

    /// Returns the stream sequences just before `stream_seq` that hold no message for the consumer.
    pub(crate) fn record_delivery(
        &mut self,
        consumer_seq: u64,
        stream_seq: u64,
    ) -> Result<RangeInclusive<u64>, ConnectorError> {
        let (expected, actual) = (self.consumer_seq + 1, consumer_seq);
        if actual < expected || (actual > expected && self.is_exclusive) {
            return Err(ConnectorError::unreachable(format!(
                "received delivery {actual} of the consumer instead of {expected}; resuming after the last committed message"
            )));
        }
        self.consumer_seq = actual;
        let previous = self.stream_seq.filter(|_| actual == expected);
        self.stream_seq = previous.map(|seq| seq.max(stream_seq));
        let first = previous.map_or(u64::MAX, |seq| seq + 1);
        Ok(first..=stream_seq.saturating_sub(1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record_delivery(
        tracker: &mut SequenceTracker,
        consumer_seq: u64,
        stream_seq: u64,
    ) -> Option<Vec<u64>> {
        let range = tracker.record_delivery(consumer_seq, stream_seq);
        Some(range.ok()?.collect())
    }

    #[test]
    fn skipped_sequences_are_reported_only_while_every_delivery_arrives() {
        let mut tracker =
            SequenceTracker::new(&ConsumerInfo::from_config(&Default::default(), 0), false);
        assert_eq!(record_delivery(&mut tracker, 1, 3), Some(vec![1, 2]));
        assert_eq!(record_delivery(&mut tracker, 2, 3), Some(vec![]));
        assert_eq!(record_delivery(&mut tracker, 3, 5), Some(vec![4]));
        assert_eq!(record_delivery(&mut tracker, 5, 9), Some(vec![]));
        assert_eq!(record_delivery(&mut tracker, 6, 12), Some(vec![]));
        assert!(tracker.has_gap());
        assert_eq!(record_delivery(&mut tracker, 1, 1), None);
    }

    #[test]
    fn a_gap_is_an_error_on_an_exclusive_consumer() {
        let mut tracker =
            SequenceTracker::new(&ConsumerInfo::from_config(&Default::default(), 0), true);
        assert_eq!(record_delivery(&mut tracker, 2, 2), None);
    }
}
