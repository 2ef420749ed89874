//! Recovers the deliveries that an earlier connection left unacknowledged on a named consumer.
//!
//! The server would send them again only after `ack_wait`, behind newer messages. They are either
//! requeued, which is fast, or fetched from the stream, which takes a round trip each but does not
//! depend on a redelivery.

use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use async_nats::Request;
use async_nats::client::traits::Requester;
use async_nats::jetstream::AckKind;
use async_nats::jetstream::consumer::AckPolicy;
use bytes::Bytes;
use tracing::debug;

use super::fetch::format_ack_subject;
use super::{Session, create_consumer_not_found_error};
use crate::connector::ConnectorError;
use crate::connectors::nats::api::ConsumerInfo;
use crate::connectors::nats::client::RequestError;

/// A gateway that shares the consumer and is only busy shows activity within this time.
const ACTIVITY_TIMEOUT: Duration = Duration::from_millis(300);
/// The server does not list the pending messages, so every sequence number in a range is sent.
const MAX_REQUEUE_COUNT: u64 = 10_000;

impl Session<'_> {
    /// Returns the consumer's state after the recovery.
    pub(crate) async fn recover_pending(
        self,
        info: ConsumerInfo,
    ) -> Result<ConsumerInfo, ConnectorError> {
        let mut info = self.wait_for_own_pull(info).await?;
        while info.num_ack_pending > 0 {
            let is_abandoned = self.is_abandoned(&info).await?;
            if !self.should_fetch(&info, is_abandoned) {
                if is_abandoned {
                    self.requeue(&info, get_pending_range(&info)).await?;
                }
                break;
            }
            self.reporter.set_connected();
            let has_uncommitted =
                self.lock_position().get_resume_seq() <= info.delivered.stream_sequence;
            self.acknowledge_committed(&info).await?;
            self.fetch_range(&info, get_pending_range(&info)).await?;
            // While the server pushes to a dead connection, each acknowledgement makes it send
            // another message there.
            if !(has_uncommitted && info.push_bound && self.consumer.is_exclusive(&info)) {
                break;
            }
            info = self.refresh_info(&info).await?;
        }
        let mut state = self.consumer.state.lock();
        (state.has_parse_error, state.is_requeue_unfinished) = (false, false);
        Ok(info)
    }

    fn should_fetch(self, info: &ConsumerInfo, is_abandoned: bool) -> bool {
        let state = self.consumer.state.lock();
        // A redelivery of an unreadable message would end the connection again. Under the policy
        // `all`, the first new acknowledgement would cover every pending message.
        if state.has_parse_error || info.config.ack_policy == AckPolicy::All {
            return true;
        }
        if !is_abandoned {
            return self.consumer.is_exclusive(info);
        }
        // A fetch would duplicate what another reader has acknowledged in the range.
        !self.lock_position().has_other_readers
            && (info.config.max_deliver > 0 || state.is_requeue_unfinished || !is_dense(info))
    }

    /// A server that has not noticed the end of a connection keeps serving its pull, which would
    /// take some of the next messages and look like another reader.
    async fn wait_for_own_pull(
        self,
        mut info: ConsumerInfo,
    ) -> Result<ConsumerInfo, ConnectorError> {
        let expiry = self.consumer.state.lock().pull_expiry;
        while info.num_waiting > 0 && expiry.is_some_and(|expiry| Instant::now() < expiry) {
            tokio::time::sleep(ACTIVITY_TIMEOUT).await;
            info = self.refresh_info(&info).await?;
        }
        Ok(info)
    }

    async fn is_abandoned(self, info: &ConsumerInfo) -> Result<bool, ConnectorError> {
        tokio::time::sleep(ACTIVITY_TIMEOUT).await;
        let later = self.refresh_info(info).await?;
        Ok((later.num_waiting, later.push_bound) == (0, false)
            && later.get_progress() == info.get_progress())
    }

    async fn refresh_info(self, info: &ConsumerInfo) -> Result<ConsumerInfo, ConnectorError> {
        let (stream, name) = (&info.stream_name, &info.name);
        let later = self.client.fetch_consumer_info(stream, name).await?;
        let later = later.filter(|later| later.created == info.created);
        later.ok_or_else(|| create_consumer_not_found_error(stream, name))
    }

    /// Repeats acknowledgements that were lost, which would hold the window until `ack_wait`.
    async fn acknowledge_committed(self, info: &ConsumerInfo) -> Result<(), ConnectorError> {
        if info.config.ack_policy == AckPolicy::Explicit && is_dense(info) {
            for seq in get_pending_range(info) {
                if self.lock_position().is_committed(seq) {
                    self.client
                        .send(format_ack_subject(info, seq), None, "")
                        .await?;
                }
            }
        }
        Ok(())
    }

    /// Makes the server redeliver the pending messages of `range` first, in order.
    pub(crate) async fn requeue(
        self,
        info: &ConsumerInfo,
        range: RangeInclusive<u64>,
    ) -> Result<(), ConnectorError> {
        let (first, last) = range.into_inner();
        let range = first.max(last.saturating_sub(MAX_REQUEUE_COUNT))..=last;
        debug!(first = range.start(), last, "requeueing pending messages");
        self.consumer.state.lock().is_requeue_unfinished = true;
        // A plain NAK leaves a message where it is if `ack_wait` has already put it in the
        // server's redelivery queue. A delayed one removes it from there.
        let delayed_nak = Bytes::from(AckKind::Nak(Some(info.config.ack_wait)));
        let mut byte_count = 0;
        for seq in range.clone() {
            let subject = format_ack_subject(info, seq);
            byte_count += 2 * subject.len() + delayed_nak.len();
            if self.lock_position().is_committed(seq) {
                self.client.send(subject, None, "").await?;
            } else {
                self.client
                    .send(&*subject, None, delayed_nak.clone())
                    .await?;
                self.client.send(subject, None, AckKind::Nak(None)).await?;
            }
        }
        // The server processes acknowledgements in order, but separately from pulls.
        let subject = format_ack_subject(info, last);
        let request = Request::new().payload(AckKind::Progress.into());
        let request = Requester::send_request(self.client.jetstream(), subject.clone(), request);
        let result = self.client.run_request(&subject, byte_count, request).await;
        if let Err(RequestError::Connection(error)) = result {
            return Err(error);
        }
        let mut state = self.consumer.state.lock();
        (state.requeued, state.is_requeue_unfinished) = (Some(range), false);
        Ok(())
    }
}

fn get_pending_range(info: &ConsumerInfo) -> RangeInclusive<u64> {
    info.get_ack_floor() + 1..=info.delivered.stream_sequence
}

/// Whether enough of the pending range is pending to justify a message per sequence number.
fn is_dense(info: &ConsumerInfo) -> bool {
    let range_length = info
        .delivered
        .stream_sequence
        .saturating_sub(info.get_ack_floor());
    range_length <= MAX_REQUEUE_COUNT.min(16 * info.num_ack_pending as u64 + 256)
}
