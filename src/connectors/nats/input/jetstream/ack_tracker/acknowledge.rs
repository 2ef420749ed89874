//! Sends the positive, negative and in-progress acknowledgements of tracked deliveries.

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

use async_nats::jetstream::AckKind;
use async_nats::jetstream::consumer::AckPolicy;
use bytes::Bytes;
use bytestring::ByteString;
use futures_util::FutureExt;

use super::{AckTracker, UncommittedBatch};
use crate::connector::ConnectorError;
use crate::connectors::nats::input::jetstream::delivery::record_commit;
use crate::connectors::nats::input::record_overflow;
use crate::model::DropReason;

const MIN_PROGRESS_INTERVAL: Duration = Duration::from_millis(50);

impl AckTracker<'_> {
    /// Acknowledges each batch when its commit completes.
    pub(crate) async fn acknowledge_commits(&self) -> Result<!, ConnectorError> {
        loop {
            if !self.acknowledge_oldest_batch().await? {
                self.submitted.notified().await;
            }
        }
    }

    /// Returns false if the oldest batch has not been submitted. Cancel safe.
    async fn acknowledge_oldest_batch(&self) -> Result<bool, ConnectorError> {
        let synced = poll_fn(|cx| {
            let mut pending = self.uncommitted_batches.borrow_mut();
            let Some(UncommittedBatch { commit, .. }) = pending.front_mut() else {
                return Poll::Ready(None);
            };
            let Some(waiting) = commit else {
                return Poll::Ready(None);
            };
            let result = std::task::ready!(waiting.poll_unpin(cx));
            *commit = None;
            Poll::Ready(Some(result))
        });
        if synced.await.transpose()?.is_none() {
            return Ok(false);
        }
        let stored = self.uncommitted_batches.borrow_mut().pop_front();
        let mut deliveries = stored.map_or_default(|pending| pending.deliveries);
        self.batch_permits.add_permits(1);
        record_commit(&mut self.session.lock_position(), &mut deliveries);
        match self.policy {
            AckPolicy::Explicit => self.pending_acks.borrow_mut().extend(deliveries),
            AckPolicy::All => {
                let newest = deliveries.into_iter().max_by_key(|it| it.message.seq);
                self.pending_acks.borrow_mut().extend(newest);
            }
            AckPolicy::None => {}
        }
        self.send_pending_acks().await?;
        Ok(true)
    }

    /// Cancel safe, because an acknowledgement lost at a stop would cause a duplicate.
    async fn send_pending_acks(&self) -> Result<(), ConnectorError> {
        let oldest = || self.pending_acks.borrow().front().cloned();
        while let Some(delivery) = oldest() {
            let payload = if delivery.retry {
                AckKind::Nak(Some(self.session.consumer.settings.retry_delay.0)).into()
            } else {
                // Equivalent to `AckKind::Ack`, and four bytes shorter.
                Bytes::new()
            };
            self.session
                .client
                .send(&*delivery.ack_subject, None, payload)
                .await?;
            self.pending_acks.borrow_mut().pop_front();
        }
        Ok(())
    }

    /// Sends in-progress acknowledgements, so that a full queue causes no redelivery.
    pub(crate) async fn send_progress_acks(&self) -> Result<!, ConnectorError> {
        if self.policy == AckPolicy::None {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep((self.ack_wait / 3).max(MIN_PROGRESS_INTERVAL)).await;
            self.send_to_unacknowledged(AckKind::Progress).await?;
        }
    }

    /// Waits for a partly stored batch, whose stored part would otherwise be redelivered.
    pub(crate) async fn wait_for_last_submit(&self) {
        const SUBMIT_TIMEOUT: Duration = Duration::from_secs(1);
        let submitted = async {
            while self
                .uncommitted_batches
                .borrow()
                .back()
                .is_some_and(|pending| pending.commit.is_none())
            {
                tokio::time::sleep(Duration::from_millis(5)).await;
            }
        };
        let _ = tokio::time::timeout(SUBMIT_TIMEOUT, submitted).await;
    }

    /// Acknowledges the committed deliveries, and negatively acknowledges the rest.
    pub(crate) async fn finish(&self) -> Result<(), ConnectorError> {
        let mut result = self.send_pending_acks().await;
        loop {
            match self.acknowledge_oldest_batch().await {
                Ok(true) => {}
                Ok(false) => break,
                // Without a connection, the position still has to advance.
                Err(error) => result = Err(error),
            }
        }
        if let Some(seq) = self.reused_seq.get() {
            self.session.lock_position().rewind(seq);
        }
        if self.policy != AckPolicy::None {
            return result.and(self.send_to_unacknowledged(AckKind::Nak(None)).await);
        }
        // A private consumer resumes at the position. A named one never redelivers these.
        let lost_count = self.list_unacknowledged().len() as u64;
        if !self.session.consumer.is_private() {
            record_overflow(self.buffer, self.session.reporter);
            if lost_count > 0 {
                let detail = r#"the input stopped, and under ack_policy = "none" the server does not redeliver"#;
                self.session.reporter.record_dropped_events(
                    DropReason::Overload,
                    lost_count,
                    detail,
                );
            }
        }
        result
    }

    async fn send_to_unacknowledged(&self, kind: AckKind) -> Result<(), ConnectorError> {
        for ack_subject in self.list_unacknowledged() {
            self.session.client.send(&*ack_subject, None, kind).await?;
        }
        Ok(())
    }

    fn list_unacknowledged(&self) -> Vec<ByteString> {
        let pending = self.uncommitted_batches.borrow();
        let deliveries = pending.iter().flat_map(|pending| &pending.deliveries);
        let waiting = self
            .buffer
            .map_buffered_events(|event| Some(event.reply_to.as_ref()?.topic.clone()));
        deliveries
            .map(|it| it.ack_subject.clone())
            .chain(waiting)
            .collect()
    }
}
