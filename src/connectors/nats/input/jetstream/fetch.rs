//! Reads a consumer's messages directly from the stream, commits them and acknowledges them.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::AckPolicy;
use serde_json::json;
use tracing::debug;

use super::Session;
use super::position::MessageInfo;
use crate::connector::{Backpressure, ConnectorError};
use crate::connectors::nats::api::{ConsumerInfo, StoredMessage};
use crate::model::topic::TopicSyntax;
use crate::model::{DeliveryMetadata, Event};

const MAX_BATCH_BYTES: usize = 64 * 1024;
/// Limits the work that a lost connection discards on a slow link.
const MAX_BATCH_DURATION: Duration = Duration::from_secs(1);

impl Session<'_> {
    /// Skips the messages of `range` that are already committed.
    pub(crate) async fn fetch_range(
        self,
        info: &ConsumerInfo,
        range: RangeInclusive<u64>,
    ) -> Result<(), ConnectorError> {
        let (mut next, last) = range.into_inner();
        debug!(first = next, last, "fetching messages from the stream");
        while next <= last {
            next = self.fetch_batch(info, next, last).await?;
        }
        if info.config.ack_policy == AckPolicy::All {
            self.client
                .send(format_ack_subject(info, last), None, "")
                .await?;
        }
        Ok(())
    }

    /// Returns the sequence number at which the next batch starts.
    async fn fetch_batch(
        self,
        info: &ConsumerInfo,
        first: u64,
        last: u64,
    ) -> Result<u64, ConnectorError> {
        let first = self.lock_position().find_uncommitted(first);
        let (mut messages, mut events, mut byte_count) = (Vec::new(), Vec::new(), 0);
        let (mut next, deadline) = (first, Instant::now() + MAX_BATCH_DURATION);
        while next <= last && byte_count < MAX_BATCH_BYTES && Instant::now() < deadline {
            let stored = self.fetch_next(info, next).await?;
            let Some(stored) = stored.filter(|stored| stored.seq <= last) else {
                next = last + 1;
                break;
            };
            next = stored.seq + 1;
            if !self.lock_position().is_committed(stored.seq) {
                byte_count += stored.event.size() + size_of::<Event>();
                messages.push(MessageInfo {
                    seq: stored.seq,
                    timestamp: stored.timestamp,
                    byte_count: stored.event.size(),
                });
                events.extend(self.convert_to_redelivery(info, stored));
            }
        }
        self.sink
            .send(events, Backpressure::WaitForCapacity)
            .await
            .commit
            .await?;
        self.lock_position().commit_range(first..=next - 1);
        for message in &messages {
            self.lock_position().commit_message(*message);
        }
        if info.config.ack_policy == AckPolicy::Explicit {
            for message in messages {
                let subject = format_ack_subject(info, message.seq);
                self.client.send(subject, None, "").await?;
            }
        }
        Ok(next)
    }

    async fn fetch_next(
        self,
        info: &ConsumerInfo,
        seq: u64,
    ) -> Result<Option<StoredMessage>, ConnectorError> {
        let filter = Some(&*info.config.filter_subject).filter(|filter| !filter.is_empty());
        let query = json!({ "seq": seq, "next_by_subj": filter.unwrap_or(">") });
        let fetching = self
            .client
            .fetch_message(&info.stream_name, query, self.buffer_bytes);
        Ok(fetching.await?)
    }

    /// Returns `None` for a message whose subject the input does not subscribe to.
    fn convert_to_redelivery(self, info: &ConsumerInfo, stored: StoredMessage) -> Option<Event> {
        let StoredMessage { seq, event, .. } = stored;
        let filters = &info.config.filter_subjects;
        let matches = |filter: &String| TopicSyntax::Nats.matches(filter, &event.subject);
        let is_match = filters.is_empty() || filters.iter().any(matches);
        (is_match && self.consumer.matches_subject(&event.subject)).then(|| Event {
            meta: DeliveryMetadata::JetStream {
                stream: info.stream_name.as_str().into(),
                consumer: info.name.as_str().into(),
                seq,
                redelivery_count: 1,
            },
            is_brokered: true,
            ..event
        })
    }
}

/// The server finds a pending message by its stream sequence alone.
pub(crate) fn format_ack_subject(info: &ConsumerInfo, seq: u64) -> String {
    let (stream, consumer) = (&info.stream_name, &info.name);
    let latest = info.delivered.consumer_sequence;
    format!("$JS.ACK.{stream}.{consumer}.1.{seq}.{latest}.0.0")
}
