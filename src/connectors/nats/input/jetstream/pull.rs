//! Sends the pull requests of a pull consumer, and handles the status messages that end them.

use std::time::{Duration, Instant};

use async_nats::jetstream::consumer::pull::BatchConfig;

use super::Session;
use super::ack_tracker::AckTracker;
use super::monitor::ConsumerMonitor;
use super::settings::HEARTBEAT_INTERVAL;
use crate::connector::ConnectorError;
use crate::connectors::nats::api::ConsumerInfo;
use crate::connectors::nats::client;
use crate::connectors::nats::input::buffer::{Batch, EVENT_OVERHEAD_BYTES, StatusMessage};

/// The delay after a rejected pull, as at `max_waiting`. An immediate retry would be a busy loop.
const REJECTED_PULL_DELAY: Duration = Duration::from_secs(1);
/// Allowance for transit: the server starts a pull's expiry timer when it receives the pull.
const PULL_TRANSIT_TIME: Duration = Duration::from_secs(2);

/// One pull at a time, so that the messages in transit always fit the receive buffer.
pub(super) struct PullState {
    inbox: String,
    pub subject: String,
    batch: usize,
    max_bytes: usize,
    expires: Duration,
    pull_id: u32,
    /// The messages and bytes that remain of the open pull.
    remaining: (usize, usize),
    /// The next message exceeds `max_bytes`, so it is pulled alone and without a byte limit.
    is_next_oversize: bool,
}

impl PullState {
    pub(super) fn new(session: Session<'_>, info: &ConsumerInfo, inbox: String) -> Self {
        let (settings, limits) = (&session.consumer.settings, &info.config);
        let apply_limit = |limit: i64, value: usize| match usize::try_from(limit) {
            Ok(limit @ 1..) => value.min(limit),
            _ => value,
        };
        let (batch, max_bytes) = match settings.max_bytes.as_usize() {
            0 => (settings.batch_size.get().into(), usize::MAX),
            bytes => (usize::MAX, bytes),
        };
        let batch = batch
            .min(session.buffer_bytes / 2 / EVENT_OVERHEAD_BYTES)
            .max(1);
        let max_bytes = max_bytes.min(session.buffer_bytes / 2);
        let call = format!("CONSUMER.MSG.NEXT.{}.{}", info.stream_name, info.name);
        Self {
            inbox,
            subject: session.client.format_api_subject(&call),
            batch: apply_limit(limits.max_batch, batch),
            max_bytes: apply_limit(limits.max_bytes, max_bytes),
            expires: match limits.max_expires {
                Duration::ZERO => settings.pull_timeout.0,
                limit => settings.pull_timeout.0.min(limit),
            },
            pull_id: 0,
            remaining: (0, 0),
            is_next_oversize: false,
        }
    }

    pub(super) fn get_heartbeat_interval(&self) -> Duration {
        HEARTBEAT_INTERVAL.min(self.expires / 2)
    }

    pub(super) async fn renew_pull(&mut self, session: Session<'_>) -> Result<(), ConnectorError> {
        if self.remaining.0 > 0 && self.remaining.1 > 0 {
            return Ok(());
        }
        let mut pull = BatchConfig {
            expires: Some(self.expires),
            idle_heartbeat: self.get_heartbeat_interval(),
            ..BatchConfig::default()
        };
        if std::mem::take(&mut self.is_next_oversize) {
            self.remaining = (1, usize::MAX);
        } else {
            self.remaining = (self.batch, self.max_bytes);
            pull.max_bytes = self.max_bytes;
        }
        pull.batch = self.remaining.0;
        let pull = serde_json::to_vec(&pull).map_err(ConnectorError::local)?;
        self.pull_id = self.pull_id.wrapping_add(1);
        session.consumer.state.lock().pull_expiry =
            Some(Instant::now() + self.expires + PULL_TRANSIT_TIME);
        let reply = Some(format!("{}.{}", self.inbox, self.pull_id));
        session.client.send(&*self.subject, reply, pull).await
    }

    /// Marks the open pull as ended, so that `renew_pull` sends another.
    pub(super) fn end_pull(&mut self) {
        self.remaining = (0, 0);
    }

    pub(super) fn record_batch(&mut self, batch: &Batch) {
        self.remaining.0 = self.remaining.0.saturating_sub(batch.events.len());
        self.remaining.1 = self.remaining.1.saturating_sub(batch.wire_bytes);
    }

    pub(super) async fn handle_status(
        &mut self,
        status: &StatusMessage,
        monitor: &ConsumerMonitor<'_>,
        ack_tracker: &AckTracker<'_>,
    ) -> Result<(), ConnectorError> {
        if status.code == 100 || client::parse_last_token(&status.subject) != Some(self.pull_id) {
            return Ok(());
        }
        let is_empty_pull = self.remaining.0 == self.batch;
        self.end_pull();
        match (status.code, &*status.description) {
            (409, "Message Size Exceeds MaxBytes") => {
                self.is_next_oversize = is_empty_pull;
                monitor
                    .restore_redelivery_order(ack_tracker.get_max_seq())
                    .await?;
            }
            (404 | 408, _) | (409, "Batch Completed" | "Leadership Change") => {}
            (code, description) => {
                monitor.verify_consumer().await?;
                let message = format!("JetStream ended a pull: {code} {description}");
                monitor.session.reporter.report_error(message);
                tokio::time::sleep(REJECTED_PULL_DELAY).await;
            }
        }
        Ok(())
    }
}
