//! Tracks deliveries from their arrival to their acknowledgement.

mod acknowledge;

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::time::Duration;

use async_nats::Subject;
use async_nats::jetstream::consumer::AckPolicy;
use bytestring::ByteString;
use serde_json::json;
use tokio::sync::{Notify, Semaphore};

use super::Session;
use super::delivery::Delivery;
use super::position::MessageInfo;
use super::sequence::SequenceTracker;
use crate::connector::{Backpressure, CommitFuture, ConnectorError};
use crate::connectors::nats::api::{AckSubjectParser, ConsumerInfo, to_unix_nanos};
use crate::connectors::nats::input::buffer::BufferReceiver;
use crate::model::{DeliveryMetadata, DropReason, Event};

/// The number of batches that may wait for their commit while the next is read.
const MAX_UNCOMMITTED_BATCHES: usize = 8;

pub(super) struct AckTracker<'a> {
    session: Session<'a>,
    buffer: &'a BufferReceiver,
    stream: ByteString,
    consumer: ByteString,
    policy: AckPolicy,
    ack_wait: Duration,
    /// The delivery count at which a route's failure is final.
    max_delivery_count: u64,
    parser: RefCell<AckSubjectParser>,
    sequence: RefCell<SequenceTracker>,
    /// The highest stream sequence that this connection has received.
    max_seq: Cell<u64>,
    /// Set when a delivery shows that the stream reuses sequence numbers from here on.
    reused_seq: Cell<Option<u64>>,
    /// Oldest first.
    uncommitted_batches: RefCell<VecDeque<UncommittedBatch>>,
    /// Committed, and not yet acknowledged.
    pending_acks: RefCell<VecDeque<Delivery>>,
    submitted: Notify,
    batch_permits: Semaphore,
}

struct UncommittedBatch {
    deliveries: Vec<Delivery>,
    /// `None` while the batch waits for queue capacity, and after its commit failed.
    commit: Option<CommitFuture>,
}

impl<'a> AckTracker<'a> {
    pub(super) fn new(
        session: Session<'a>,
        info: &ConsumerInfo,
        buffer: &'a BufferReceiver,
    ) -> Self {
        let policy = info.config.ack_policy;
        let max_deliver = u64::try_from(info.config.max_deliver)
            .ok()
            .filter(|n| *n > 0);
        let configured_count = match policy {
            AckPolicy::Explicit => u64::from(session.consumer.settings.max_retries) + 1,
            AckPolicy::All | AckPolicy::None => 1,
        };
        Self {
            session,
            buffer,
            stream: info.stream_name.as_str().into(),
            consumer: info.name.as_str().into(),
            policy,
            ack_wait: info.config.ack_wait,
            max_delivery_count: configured_count.min(max_deliver.unwrap_or(configured_count)),
            parser: AckSubjectParser::new(session.client).into(),
            sequence: SequenceTracker::new(info, session.consumer.is_exclusive(info)).into(),
            max_seq: Cell::new(0),
            reused_seq: Cell::new(None),
            uncommitted_batches: RefCell::default(),
            pending_acks: RefCell::default(),
            submitted: Notify::new(),
            batch_permits: Semaphore::new(MAX_UNCOMMITTED_BATCHES),
        }
    }

    /// Sends deliveries to the event sink. With `is_stub`, it first fetches the payload of each.
    pub(crate) async fn store_deliveries(
        &self,
        received: Vec<Event>,
        is_stub: bool,
    ) -> Result<(), ConnectorError> {
        let mut deliveries = Vec::with_capacity(received.len());
        let mut events = Vec::with_capacity(received.len());
        for mut event in received {
            let mut delivery = self.record_delivery(&mut event, is_stub)?;
            delivery.is_duplicate = self.is_duplicate(delivery.message.seq, &deliveries);
            if !delivery.is_duplicate && self.session.consumer.matches_subject(&event.subject) {
                events.push((deliveries.len(), event));
            }
            deliveries.push(delivery);
        }
        self.batch_permits
            .acquire()
            .await
            .map_err(ConnectorError::local)?
            .forget();
        let commit = None;
        self.uncommitted_batches
            .borrow_mut()
            .push_back(UncommittedBatch { deliveries, commit });
        let commit = if is_stub {
            self.fetch_stub_payloads(events).await?
        } else {
            self.submit_events(events).await
        };
        if let Some(pending) = self.uncommitted_batches.borrow_mut().back_mut() {
            pending.commit = Some(commit);
        }
        self.submitted.notify_one();
        Ok(())
    }

    fn record_delivery(
        &self,
        event: &mut Event,
        is_stub: bool,
    ) -> Result<Delivery, ConnectorError> {
        let ack_subject = event.reply_to.take().map(|it| it.topic).unwrap_or_default();
        let mut parser = self.parser.borrow_mut();
        let subject = Subject::from_utf8(ack_subject.as_bytes().clone()).ok();
        let Some(info) = subject.and_then(|subject| parser.parse(subject)) else {
            return Err(ConnectorError::refused(format!(
                "a delivery has the invalid acknowledgement subject {ack_subject:?}"
            )));
        };
        let delivery_count = u64::try_from(info.delivered).unwrap_or_default();
        let message = MessageInfo {
            seq: info.stream_sequence,
            timestamp: to_unix_nanos(info.published),
            byte_count: if is_stub { usize::MAX } else { event.size() },
        };
        let skipped = self
            .sequence
            .borrow_mut()
            .record_delivery(info.consumer_sequence, message.seq)?;
        let mut position = self.session.lock_position();
        position.has_other_readers |= self.sequence.borrow().has_gap();
        if position.is_seq_reused(message) {
            self.reused_seq.set(Some(message.seq));
            return Err(ConnectorError::refused(format!(
                "the stream `{}` reuses its sequence numbers from {}; resuming there",
                self.stream, message.seq
            )));
        }
        event.meta = DeliveryMetadata::JetStream {
            stream: self.stream.clone(),
            consumer: self.consumer.clone(),
            seq: info.stream_sequence,
            redelivery_count: delivery_count.saturating_sub(1),
        };
        event.is_brokered = true;
        event.retry_on_failure = delivery_count < self.max_delivery_count;
        Ok(Delivery {
            ack_subject,
            message,
            skipped,
            is_duplicate: false,
            retry: false,
        })
    }

    /// Whether the message at `seq` is committed, waits for its commit, or is already in `batch`.
    fn is_duplicate(&self, seq: u64, batch: &[Delivery]) -> bool {
        let is_original = |it: &Delivery| it.message.seq == seq && it.is_stored();
        let pending = self.uncommitted_batches.borrow();
        let mut uncommitted = pending
            .iter()
            .flat_map(|pending| &pending.deliveries)
            .chain(batch);
        let max_seq = self.max_seq.replace(self.max_seq.get().max(seq));
        self.session.lock_position().is_committed(seq)
            || (seq <= max_seq && uncommitted.any(is_original))
    }

    pub(crate) fn get_max_seq(&self) -> u64 {
        self.max_seq.get()
    }

    /// Each event is paired with its index in the newest uncommitted batch.
    async fn submit_events(&self, events: Vec<(usize, Event)>) -> CommitFuture {
        let (indices, events): (Vec<_>, _) = events.into_iter().unzip();
        let submitted = self
            .session
            .sink
            .send(events, Backpressure::WaitForCapacity)
            .await;
        if let Some(pending) = self.uncommitted_batches.borrow_mut().back_mut() {
            for failed in submitted.retry_indices {
                pending.deliveries[indices[failed]].retry = true;
            }
        }
        submitted.commit
    }

    /// Fetches one message at a time, because together they overflowed the receive buffer.
    async fn fetch_stub_payloads(
        &self,
        stubs: Vec<(usize, Event)>,
    ) -> Result<CommitFuture, ConnectorError> {
        let Session {
            client, reporter, ..
        } = self.session;
        let mut commits = Vec::new();
        for (position, mut stub) in stubs {
            let DeliveryMetadata::JetStream { seq, .. } = stub.meta else {
                continue;
            };
            let stored = client.fetch_message(
                &self.stream,
                json!({ "seq": seq }),
                self.session.buffer_bytes,
            );
            let Some(stored) = stored.await? else {
                reporter.record_dropped_events(
                    DropReason::Expired,
                    1,
                    "the stream removed a message before its payload was fetched",
                );
                continue;
            };
            (stub.payload, stub.headers) = (stored.event.payload, stored.event.headers);
            commits.push(self.submit_events(vec![(position, stub)]).await);
        }
        for commit in commits {
            commit.await?;
        }
        Ok(self.submit_events(Vec::new()).await)
    }
}
