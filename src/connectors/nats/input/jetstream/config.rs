//! Builds the config of a consumer that the gateway creates or updates.

use async_nats::jetstream::consumer::{self, Config};
use async_nats::jetstream::stream::RetentionPolicy;

use super::filters::{compute_covering_filter, has_overlap, remove_covered_filters};
use super::position::Position;
use super::settings::{AckPolicy, DEFAULT_ACK_WAIT, DeliverPolicy, HEARTBEAT_INTERVAL, Mode};
use super::window::{INITIAL_WINDOW, set_window};
use super::{Consumer, Session};
use crate::connector::ConnectorError;
use crate::connectors::nats::api::StreamInfo;

impl Consumer {
    /// The fields that are set only at creation. There is no `max_deliver`, because lost
    /// connections would count against it.
    pub(super) fn build_default_config(&self) -> Config {
        let mut config = Config {
            ack_wait: DEFAULT_ACK_WAIT.0,
            ..Config::default()
        };
        // In a group, flow control and heartbeats would reach only one member.
        if self.settings.mode == Mode::Push && self.group.is_none() {
            config.flow_control = true;
            config.idle_heartbeat = HEARTBEAT_INTERVAL;
            if self.settings.ack_policy != AckPolicy::None {
                set_window(&mut config, INITIAL_WINDOW);
            }
        }
        config
    }

    /// Whether the saved `config` of a lost consumer suits the input's present settings.
    pub(super) fn is_compatible(&self, config: &Config) -> bool {
        config.ack_policy == self.settings.ack_policy.into()
            && config.deliver_subject.is_some() == (self.settings.mode == Mode::Push)
            && config.deliver_group.as_deref() == self.get_deliver_group()
    }

    fn get_deliver_group(&self) -> Option<&str> {
        self.group
            .as_deref()
            .filter(|_| self.settings.mode == Mode::Push)
    }
}

impl Session<'_> {
    /// Sets the fields of `config` that the input configures, and keeps the others.
    pub(crate) async fn apply_settings(
        self,
        config: &mut Config,
        stream: &str,
        name: &str,
    ) -> Result<(), ConnectorError> {
        let Self {
            consumer, client, ..
        } = self;
        config.durable_name = Some(name.to_owned());
        config.ack_policy = consumer.settings.ack_policy.into();
        if let Some(ack_wait) = consumer.settings.ack_wait {
            config.ack_wait = ack_wait.0;
        }
        config.deliver_subject = match consumer.settings.mode {
            Mode::Pull => None,
            Mode::Push if consumer.is_private() => Some(client.create_inbox()),
            // Every gateway that shares the consumer must compute the same subject.
            Mode::Push => Some(format!("{}{stream}.{name}", client.format_inbox_root())),
        };
        config.deliver_group = consumer.get_deliver_group().map(str::to_owned);
        if !consumer.subjects.is_empty() {
            let mut filters = self.choose_filters(stream).await?;
            config.filter_subject = match filters.len() {
                1 => filters.remove(0),
                _ => String::new(),
            };
            config.filter_subjects = filters;
        }
        Ok(())
    }

    async fn choose_filters(self, stream: &str) -> Result<Vec<String>, ConnectorError> {
        let filters = remove_covered_filters(&self.consumer.subjects);
        if filters == [">"] {
            return Ok(Vec::new());
        }
        if filters.len() == 1 || (self.client.is_server_at_least(2, 10) && !has_overlap(&filters)) {
            return Ok(filters.into_iter().map(String::from).collect());
        }
        // With any other retention policy, the messages that the input skips would be deleted.
        if self
            .client
            .fetch_stream_info(stream)
            .await?
            .config
            .retention
            == RetentionPolicy::Limits
        {
            return Ok(vec![compute_covering_filter(&filters)]);
        }
        Err(ConnectorError::refused(format!(
            "the stream `{stream}` deletes consumed messages, and this server cannot filter it by these subjects at once; give each subject an input"
        )))
    }
}

/// Returns the policy that starts a new consumer at `position`, or `policy` if that is unknown.
pub(crate) fn choose_deliver_policy(
    stream: &StreamInfo,
    position: &Position,
    policy: DeliverPolicy,
) -> consumer::DeliverPolicy {
    if !position.is_known() {
        policy.into()
    } else if stream.config.retention == RetentionPolicy::WorkQueue {
        // The only policy that a work queue accepts. It holds no acknowledged messages.
        consumer::DeliverPolicy::All
    } else {
        consumer::DeliverPolicy::ByStartSequence {
            start_sequence: position.get_resume_seq(),
        }
    }
}
