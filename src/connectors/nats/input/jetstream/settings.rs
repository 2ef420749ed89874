//! The `jetstream` table of an input.

use std::fmt;
use std::num::NonZeroU16;
use std::time::Duration;

use async_nats::jetstream::consumer;
use schemars::JsonSchema;
use serde::de::value::MapAccessDeserializer;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::connectors::nats::client::check_name;
use crate::connectors::nats::input::InputSettings;
use crate::model::{ConfigDuration, ConfigIssues, ConfigPath, Size};

/// The server requires a heartbeat interval of 100 ms or more, and at least two per pull.
const MIN_TIMEOUT: ConfigDuration = ConfigDuration::from_millis(250);
pub(crate) const DEFAULT_ACK_WAIT: ConfigDuration = ConfigDuration::from_secs(30);
pub(crate) const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);

/// Which consumer to read, and how.
#[derive(Clone, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct JetStream {
    /// The stream to read. Default: the one that holds the input's subjects.
    pub stream: Option<String>,
    /// An existing consumer of `stream` to bind to; its own mode, policies and subjects apply.
    pub consumer: Option<String>,
    /// Whether the gateway pulls messages or the server pushes them.
    pub mode: Mode,
    /// Where a new consumer starts: at the first message, at the last, or at the next new one.
    pub deliver_policy: DeliverPolicy,
    /// Whether each message is acknowledged, or all up to one; with `none` a crash loses messages.
    pub ack_policy: AckPolicy,
    /// How long the server waits for an acknowledgement before it sends a message again.
    /// Default: 30s for a new consumer; an existing one keeps its own.
    pub ack_wait: Option<ConfigDuration>,
    /// How many redeliveries to request for a message on which a route fails, before it is
    /// dead-lettered.
    pub max_retries: u16,
    /// How long the server waits before each such retry.
    pub retry_delay: ConfigDuration,
    /// The maximum number of messages in one pull, unless `max_bytes` is set.
    pub batch_size: NonZeroU16,
    /// The maximum bytes in one pull; 0 disables it. The memory budget caps both limits.
    pub max_bytes: Size,
    /// How long one pull waits for messages.
    pub pull_timeout: ConfigDuration,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub(crate) enum Mode {
    Pull,
    Push,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum DeliverPolicy {
    All,
    Last,
    New,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
#[schemars(inline)]
pub enum AckPolicy {
    Explicit,
    All,
    None,
}

impl From<DeliverPolicy> for consumer::DeliverPolicy {
    fn from(policy: DeliverPolicy) -> Self {
        match policy {
            DeliverPolicy::All => Self::All,
            DeliverPolicy::Last => Self::Last,
            DeliverPolicy::New => Self::New,
        }
    }
}

impl From<AckPolicy> for consumer::AckPolicy {
    fn from(policy: AckPolicy) -> Self {
        match policy {
            AckPolicy::Explicit => Self::Explicit,
            AckPolicy::All => Self::All,
            AckPolicy::None => Self::None,
        }
    }
}

impl Default for JetStream {
    fn default() -> Self {
        Self {
            stream: None,
            consumer: None,
            mode: Mode::Pull,
            deliver_policy: DeliverPolicy::All,
            ack_policy: AckPolicy::Explicit,
            ack_wait: None,
            max_retries: 0,
            retry_delay: ConfigDuration::from_secs(1),
            batch_size: const { NonZeroU16::new(500).unwrap() },
            max_bytes: Size(0),
            pull_timeout: ConfigDuration::from_secs(30),
        }
    }
}

impl JetStream {
    pub(crate) fn has_stream(&self) -> bool {
        self.stream.is_some()
    }

    /// `key` is the config path of the input.
    pub(super) fn check(&self, input: &InputSettings, key: &ConfigPath, issues: &mut ConfigIssues) {
        let table_key = key.join("jetstream");
        let durable = input
            .client_name
            .clone()
            .filter(|_| self.consumer.is_none());
        for (key, name) in [
            (table_key.join("stream"), &self.stream),
            (table_key.join("consumer"), &self.consumer),
            (key.join("client_name"), &durable),
        ] {
            issues.ok_or_record(key, name.as_deref().map_or(Ok(()), check_name));
        }
        for (name, duration) in [
            ("ack_wait", self.ack_wait.unwrap_or(DEFAULT_ACK_WAIT)),
            ("pull_timeout", self.pull_timeout),
        ] {
            if duration < MIN_TIMEOUT {
                issues.add_error(
                    table_key.join(name),
                    format!("`{name}` is {duration}; give at least {MIN_TIMEOUT}"),
                );
            }
        }
        if self.max_retries > 0 && self.ack_policy != AckPolicy::Explicit {
            let message = r#"retries need ack_policy = "explicit""#;
            issues.add_error(table_key.join("max_retries"), message);
        }
        if self.consumer.is_some() {
            self.check_binding(input, key, issues);
        } else if input.queue_group.is_some() && durable.is_none() {
            let message = "on JetStream, gateways share messages through a durable consumer; give them the same `client_name`";
            issues.add_error(key.join("queue_group"), message);
        }
    }

    fn check_binding(&self, input: &InputSettings, key: &ConfigPath, issues: &mut ConfigIssues) {
        if self.stream.is_none() && input.subjects.is_empty() {
            let message = "name the `stream` that this consumer belongs to";
            issues.add_error(key.join("jetstream").join("consumer"), message);
        } else if !input.subjects.is_empty() {
            let hint = "a bound consumer delivers its own subjects, regardless of this list; select among them with a route's `match`";
            issues.add_warning(key.join("subjects"), hint);
        }
    }
}

/// Also accepts `jetstream = true`, as an output does.
pub(crate) fn table_or_switch<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<JetStream>, D::Error> {
    struct BoolOrTableVisitor;

    impl<'de> Visitor<'de> for BoolOrTableVisitor {
        type Value = Option<JetStream>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str(r#"true, or a table such as { mode = "pull" }"#)
        }

        fn visit_bool<E>(self, is_enabled: bool) -> Result<Self::Value, E> {
            Ok(is_enabled.then(JetStream::default))
        }

        fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Self::Value, A::Error> {
            JetStream::deserialize(MapAccessDeserializer::new(map)).map(Some)
        }
    }

    deserializer.deserialize_any(BoolOrTableVisitor)
}
