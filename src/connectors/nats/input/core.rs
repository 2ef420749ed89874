//! Core subscriptions. The server stores nothing, so a message that overflows the receive buffer is
//! counted as dropped.

use std::time::{Duration, Instant};

use async_nats::Message;
use tokio_util::sync::CancellationToken;

use super::buffer::{Batch, BufferReceiver, BufferSender, OverflowPolicy};
use super::record_overflow;
use super::replies::{ReplyPublisher, ReplyWindow};
use crate::connector::{Backpressure, ConnectorError, InputContext, StatusReporter};
use crate::connectors::nats::client::{
    Action, Client, PermissionViolation, Subscription, ViolationReceiver,
};
use crate::connectors::nats::convert;
use crate::model::DropReason;
use crate::model::topic::{MAX_SUBJECT_BYTES, TopicSyntax};

/// At a stop, how long to wait for the replies to requests that are still being committed.
const FINAL_REPLY_TIMEOUT: Duration = Duration::from_millis(250);
/// A slow consumer that the server disconnects still reads the socket buffers, which hold at least
/// this many bytes.
const MIN_BURST_BYTES: usize = 64 * 1024;
const BURST_IDLE_TIMEOUT: Duration = Duration::from_secs(2);
const SLOW_CONSUMER_MESSAGE: &str = "the connection closed during a burst, as when the server disconnects a slow consumer, and an unknown number of messages were lost; use JetStream to retain them";

pub(super) struct CoreSubscriber {
    pub subjects: Vec<String>,
    pub group: Option<String>,
}

impl CoreSubscriber {
    pub(super) async fn run(
        &self,
        client: &Client,
        context: InputContext,
    ) -> Result<(), ConnectorError> {
        let InputContext {
            sink,
            direct_receiver: inbox,
            reporter,
            stop,
            ..
        } = context;
        let buffer = BufferReceiver::new(
            context.buffer_bytes,
            OverflowPolicy::Drop,
            client.get_max_burst_bytes(),
        );
        let done = CancellationToken::new();
        let (mut replies, window) = (
            ReplyPublisher::new(client, inbox, &reporter),
            ReplyWindow::new(),
        );
        let subscribing = async {
            let mut subscriptions = Vec::new();
            let result = tokio::select! {
                result = self.subscribe_until_stopped(client, &buffer, &mut subscriptions, &reporter, &stop) => result,
                Err(error) = replies.send_with_second_connection(&window) => Err(error),
            };
            window.close();
            buffer.close();
            for subscription in subscriptions {
                subscription.close().await;
            }
            done.cancel();
            (result, Instant::now())
        };
        let storing = async {
            let mut burst = Burst::default();
            let mut store_batch = async |batch: Batch| {
                burst.add(batch.memory_bytes);
                let mut events = batch.events;
                window
                    .reserve_for_requests(&mut events, || buffer.get_remaining_wait())
                    .await;
                sink.send(events, Backpressure::WaitForMemory).await;
                record_overflow(&buffer, &reporter);
                // Replies are sent from this task too, and under a flood it would never yield.
                tokio::task::yield_now().await;
            };
            while let Some(batch) = reporter
                .wait_with_heartbeat(done.run_until_cancelled(buffer.receive_batch()))
                .await
            {
                store_batch(batch).await;
            }
            // Buffered messages are stored even if the connection has closed.
            while let Some(batch) = buffer.try_receive_batch() {
                store_batch(batch).await;
            }
            record_overflow(&buffer, &reporter);
            burst
        };
        let ((result, end_time), burst) = tokio::join!(subscribing, storing);
        if result.is_err() && burst.get_bytes_at(end_time) >= MIN_BURST_BYTES {
            // The server reports neither the number of discarded messages nor the reason.
            reporter.record_dropped_events(DropReason::Overload, 0, SLOW_CONSUMER_MESSAGE);
        }
        if client.has_parse_error() {
            let detail = "a message had a malformed header or subject";
            reporter.record_dropped_events(DropReason::Damaged, 1, detail);
        }
        result?;
        replies.finish(FINAL_REPLY_TIMEOUT).await
    }

    async fn subscribe_until_stopped(
        &self,
        client: &Client,
        buffer: &BufferReceiver,
        subscriptions: &mut Vec<Subscription>,
        reporter: &StatusReporter,
        stop: &CancellationToken,
    ) -> Result<(), ConnectorError> {
        let mut violations = client.watch_violations();
        for (index, subject) in self.subjects.iter().enumerate() {
            let handler =
                self.create_handler(index, client.format_inbox_root(), buffer.create_sender());
            let subscription = client.subscribe(subject.clone(), self.group.clone(), handler);
            subscriptions.push(subscription.await?);
        }
        self.confirm_subscriptions(client, &mut violations).await?;
        reporter.set_connected();
        loop {
            tokio::select! {
                // Receive what the server has sent so far.
                () = stop.cancelled() => return client.flush_with_timeout(0).await,
                error = client.wait_until_closed() => return Err(error),
                violation = violations.receive_matching(|_| true) => {
                    if self.matches_violation(&violation) {
                        return Err(violation.into());
                    }
                    if is_reply_violation(&violation, client) {
                        reporter.report_error(ConnectorError::from(violation));
                    }
                }
            }
        }
    }

    /// Never joins the queue group, whose members would miss messages.
    pub(crate) async fn test_subscriptions(&self, client: &Client) -> Result<(), ConnectorError> {
        if self.group.is_some() {
            // Permissions can depend on the queue group, so a violation outside it proves nothing.
            return Ok(());
        }
        let mut violations = client.watch_violations();
        for subject in &self.subjects {
            client.subscribe(subject.clone(), None, drop).await?;
        }
        self.confirm_subscriptions(client, &mut violations).await
    }

    async fn confirm_subscriptions(
        &self,
        client: &Client,
        violations: &mut ViolationReceiver,
    ) -> Result<(), ConnectorError> {
        client.flush_with_timeout(0).await?;
        let violation =
            violations.try_receive_matching(|violation| self.matches_violation(violation));
        violation.map_or(Ok(()), |violation| Err(violation.into()))
    }

    fn matches_violation(&self, violation: &PermissionViolation) -> bool {
        self.subjects
            .iter()
            .any(|subject| violation.matches_subject(Action::Subscribe, subject))
    }

    fn create_handler(
        &self,
        index: usize,
        inbox_root: String,
        buffer: BufferSender,
    ) -> impl FnMut(Message) + use<> {
        // The server sends a copy for each subject that matches, but only one to a group.
        let earlier_filters = match self.group {
            Some(_) => Vec::new(),
            None => self.subjects[..index].to_vec(),
        };
        move |message| {
            let is_copy = |filter: &String| TopicSyntax::Nats.matches(filter, &message.subject);
            if message.subject.starts_with(&inbox_root) || earlier_filters.iter().any(is_copy) {
                return;
            }
            let mut event = convert::convert_to_event(message);
            // A publisher must not make us publish to the server's API with our permissions, and a
            // gateway's JetStream publish is not a request.
            event.reply_to.take_if(|requester| {
                let topic = &requester.topic;
                topic.starts_with('$')
                    || topic.starts_with(&inbox_root)
                    || topic.len() > MAX_SUBJECT_BYTES
            });
            buffer.push(event, 0);
        }
    }
}

/// The bytes received since the last idle period.
#[derive(Default)]
struct Burst {
    bytes: usize,
    last_arrival: Option<Instant>,
}

impl Burst {
    fn add(&mut self, bytes: usize) {
        let now = Instant::now();
        self.bytes = self.get_bytes_at(now).saturating_add(bytes);
        self.last_arrival = Some(now);
    }

    fn get_bytes_at(&self, time: Instant) -> usize {
        self.last_arrival
            .filter(|last| time < *last + BURST_IDLE_TIMEOUT)
            .map_or(0, |_| self.bytes)
    }
}

/// Excludes the violations of markers, which `flush_to_server` handles.
fn is_reply_violation(violation: &PermissionViolation, client: &Client) -> bool {
    violation.matches_prefix(Action::Publish, "_INBOX")
        && !violation.matches_prefix(Action::Publish, &client.format_inbox_root())
}
