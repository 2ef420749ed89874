//! Receives deliveries by pull or push.
//!
//! It does not use the library's message streams. See docs/libraries.md.

use async_nats::Message;

use super::Session;
use super::ack_tracker::AckTracker;
use super::monitor::ConsumerMonitor;
use super::pull::PullState;
use super::settings::HEARTBEAT_INTERVAL;
use crate::connector::ConnectorError;
use crate::connectors::nats::api::ConsumerInfo;
use crate::connectors::nats::client::{
    Action, PermissionViolation, Subscription, ViolationReceiver,
};
use crate::connectors::nats::convert;
use crate::connectors::nats::input::buffer::{BufferReceiver, BufferSender, StatusMessage};

pub(super) struct Reader<'a> {
    monitor: ConsumerMonitor<'a>,
    buffer: &'a BufferReceiver,
    subscription: Option<Subscription>,
    /// `None` for a push consumer.
    pull_state: Option<PullState>,
    violations: ViolationReceiver,
    /// The subject filter on which deliveries arrive.
    filter: String,
}

impl<'a> Reader<'a> {
    pub(super) async fn open(
        session: Session<'a>,
        info: &'a ConsumerInfo,
        buffer: &'a BufferReceiver,
    ) -> Result<Self, ConnectorError> {
        let (inbox, violations) = (
            session.client.create_inbox(),
            session.client.watch_violations(),
        );
        let (filter, pull_state) = match &info.config.deliver_subject {
            Some(subject) => (subject.clone(), None),
            None => (
                format!("{inbox}.*"),
                Some(PullState::new(session, info, inbox)),
            ),
        };
        let (sender, group) = (buffer.create_sender(), info.config.deliver_group.clone());
        let handler = move |message| dispatch_message(message, &sender);
        let subscription = session
            .client
            .subscribe(filter.clone(), group, handler)
            .await?;
        session.reporter.set_connected();
        Ok(Self {
            monitor: ConsumerMonitor::new(session, info),
            buffer,
            subscription: Some(subscription),
            pull_state,
            violations,
            filter,
        })
    }

    pub(crate) async fn read_deliveries(
        &mut self,
        ack_tracker: &AckTracker<'_>,
    ) -> Result<!, ConnectorError> {
        let pull_subject = self
            .pull_state
            .as_ref()
            .map(|pull_state| pull_state.subject.clone());
        let ack_prefix = format!(
            "$JS.ACK.{}.{}.",
            self.monitor.info.stream_name, self.monitor.info.name
        );
        let is_relevant = |violation: &PermissionViolation| {
            violation.matches_subject(Action::Subscribe, &self.filter)
                || violation.matches_prefix(Action::Publish, &ack_prefix)
                || pull_subject
                    .as_ref()
                    .is_some_and(|it| violation.matches_subject(Action::Publish, it))
        };
        tokio::select! {
            result = process_batches(&self.monitor, self.buffer, &mut self.pull_state, ack_tracker) => result,
            result = self.monitor.poll_consumer_info() => result,
            violation = self.violations.receive_matching(is_relevant) => Err(violation.into()),
        }
    }

    /// Unsubscribes, so that negatively acknowledged messages go to another reader.
    pub(crate) async fn close(&mut self) {
        self.buffer.close();
        if let Some(subscription) = self.subscription.take() {
            subscription.close().await;
        }
    }
}

impl Drop for Reader<'_> {
    fn drop(&mut self) {
        self.buffer.close();
    }
}

fn dispatch_message(message: Message, buffer: &BufferSender) {
    if message
        .reply
        .as_ref()
        .is_some_and(|reply| reply.starts_with("$JS.ACK."))
    {
        let wire_bytes = message.length;
        buffer.push(convert::convert_to_event(message), wire_bytes);
    } else if let Some(code) = message.status {
        // A heartbeat repeats a flow control request that got no response.
        let stalled = message
            .headers
            .as_ref()
            .and_then(|it| it.get("Nats-Consumer-Stalled"));
        let reply = message.reply.as_deref().or(stalled.map(|it| it.as_str()));
        buffer.push_status(StatusMessage {
            code: code.as_u16(),
            reply: reply.map(str::to_owned),
            description: message.description.unwrap_or_default(),
            subject: message.subject.into_string(),
        });
    }
}

async fn process_batches(
    monitor: &ConsumerMonitor<'_>,
    buffer: &BufferReceiver,
    pull_state: &mut Option<PullState>,
    ack_tracker: &AckTracker<'_>,
) -> Result<!, ConnectorError> {
    let session = monitor.session;
    let idle_timeout = 2 * pull_state
        .as_ref()
        .map_or(HEARTBEAT_INTERVAL, PullState::get_heartbeat_interval);
    loop {
        if let Some(pull_state) = pull_state {
            pull_state.renew_pull(session).await?;
        }
        let Ok(mut batch) = tokio::time::timeout(idle_timeout, buffer.receive_batch()).await else {
            // The response queues behind any large message that is still in transit.
            monitor.verify_consumer().await?;
            if let Some(pull_state) = pull_state
                .as_mut()
                .filter(|_| buffer.map_buffered_events(|_| Some(())).is_empty())
            {
                pull_state.end_pull();
            }
            continue;
        };
        if let Some(pull_state) = pull_state {
            pull_state.record_batch(&batch);
        }
        monitor.check_overflow(buffer)?;
        if !batch.events.is_empty() {
            monitor.record_activity();
            let events = std::mem::take(&mut batch.events);
            ack_tracker.store_deliveries(events, batch.is_stub).await?;
        }
        match (batch.status, &mut *pull_state) {
            (Some(status), Some(pull_state)) => {
                pull_state
                    .handle_status(&status, monitor, ack_tracker)
                    .await?
            }
            (
                Some(StatusMessage {
                    reply: Some(reply), ..
                }),
                None,
            ) => {
                session.client.send(reply, None, "").await?;
            }
            _ => {}
        }
    }
}
