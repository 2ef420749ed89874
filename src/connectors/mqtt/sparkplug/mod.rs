//! A Sparkplug B 3.0 edge node. The queue holds JSON, which is encoded when it is sent.
//!
//! | Modules | Responsibility |
//! |---|---|
//! | `payload`, `compression`, `topic`, `value` | The wire format |
//! | `sample`, `device`, `metric_list`, `table`, `usage` | Queued records as devices and metrics |
//! | `host`, `dial` | The primary host, and the start and end of a session |
//! | `publisher`, `command`, `node` | Outgoing messages, incoming commands, and the session's loop |
//! | `birth_monitor` | Births on which the broker disconnects |
//! | `settings` | The config keys |

mod birth_monitor;
mod command;
mod compression;
mod device;
mod dial;
#[cfg(fuzzing)]
pub(super) mod fuzz;
mod host;
mod metric_list;
mod node;
mod payload;
mod publisher;
mod sample;
mod settings;
mod table;
mod topic;
mod usage;
mod value;

use std::time::Duration;

use bytestring::ByteString;
use parking_lot::Mutex;
use serde_json::json;

use self::birth_monitor::BirthMonitor;
use self::compression::PayloadCompression;
use self::node::Node;
use self::publisher::Publisher;
use self::sample::Sample;
use self::table::{MetricTable, UpdateMode};
use self::topic::NodeId;
use super::dialer::Dialer;
use super::framed::READ_BYTES;
use super::identity::ClientIdentity;
use super::shared::ClientIdClaim;
use crate::connector::{
    ConnectorError, ConnectorFactory, ConnectorType, GatewayContext, InvalidRecordError,
    LookaheadCursor, Output, OutputCapabilities, OutputContext, PageSettings, RunFuture,
    SessionClaim, WireMessage,
};
use crate::model::{ConfigDuration, Message, Record};

/// The size of one metric in a birth, on average.
const BIRTH_BYTES_PER_METRIC: usize = 64;

pub const SPARKPLUG_TYPE: ConnectorType = ConnectorType {
    name: "sparkplug",
    title: "Sparkplug B",
    input: None,
    output: Some(ConnectorFactory::from_settings::<settings::SparkplugSettings>()),
    server: None,
    ota: None,
    page: PageSettings {
        summary: "Ignition or another SCADA host, through an MQTT broker.",
        primary_keys: &[
            "url",
            "group_id",
            "edge_node_id",
            "primary_host_id",
            "username",
            "password",
            "allow_writes",
        ],
        examples: &[
            ("url", "mqtts://broker.example.com:8883"),
            ("group_id", "plant"),
        ],
        labels: &[("failover_urls", "Failover URLs")],
        ..PageSettings::DEFAULT
    },
};

struct SparkplugOutput {
    name: String,
    /// One for each broker, in config order.
    dialers: Vec<Dialer>,
    identity: ClientIdentity,
    claim: Option<ClientIdClaim>,
    node_id: NodeId,
    /// The STATE topic of the primary host, if there is one.
    state_topic: Option<ByteString>,
    allows_writes: bool,
    replay_window: Duration,
    max_metrics: usize,
    compression: PayloadCompression,
    /// A run takes it and returns it, so one that hangs holds no lock.
    state: Mutex<NodeState>,
}

/// What outlives a connection.
#[derive(Default)]
struct NodeState {
    table: MetricTable,
    birth_monitor: BirthMonitor,
    /// Indexed by `UpdateMode`.
    cursors: [LookaheadCursor; 2],
    broker_index: usize,
    /// `None` until it is loaded from disk.
    next_bd_seq: Option<u8>,
}

impl NodeState {
    fn apply_config(&mut self, context: &OutputContext) {
        let snapshot = context.gateway_context.config_snapshot.borrow().clone();
        self.table.apply_config(snapshot);
    }

    /// Adds the queued records to the table. An invalid one is reported when it is due to be sent.
    fn read_ahead(&mut self, context: &OutputContext, mode: UpdateMode) {
        self.apply_config(context);
        let mut updates = Vec::new();
        (context.outbox).read_ahead(&mut self.cursors[mode as usize], &mut |record| {
            if let Ok(sample) = Sample::parse(record) {
                let _ = self.table.apply_sample(&sample, mode, &mut updates);
            }
        });
        self.cursors[UpdateMode::Define as usize] = self.cursors[mode as usize];
    }
}

impl SparkplugOutput {
    async fn run_session(
        &self,
        state: &mut NodeState,
        context: &OutputContext,
    ) -> Result<(), ConnectorError> {
        state.table.set_max_metrics(self.max_metrics);
        state.birth_monitor.shrink_failed_births(&mut state.table);
        // Each attempt during an outage reads a part of the backlog, so little is left at its end.
        state.read_ahead(context, UpdateMode::Replace);
        let connection = dial::connect(self, state, context).await?;
        let publisher = Publisher::new(self, context, state, connection);
        let mut result = Node::new(publisher).run().await;
        if let Err(error) = &mut result {
            state.birth_monitor.explain_error(error, &state.table);
        }
        result
    }
}

impl Output for SparkplugOutput {
    fn capabilities(&self) -> OutputCapabilities {
        let bytes_per_metric = usage::BYTES_PER_METRIC + BIRTH_BYTES_PER_METRIC;
        OutputCapabilities {
            has_literal_dots: true,
            encodes_records: true,
            bytes_per_point: usage::BYTES_PER_POINT,
            replay_window: self.replay_window,
            response_timeout: self.dialers[0].connection.get_response_timeout(),
            base_memory_bytes: 3 * READ_BYTES
                + node::MAX_IN_FLIGHT * size_of::<Record>()
                + self.compression.get_memory_bytes()
                + self.max_metrics * bytes_per_metric,
            ..OutputCapabilities::default()
        }
    }

    /// The births and sequence numbers of two such nodes would make the host request rebirths forever.
    fn list_exclusive_resources(&self) -> Vec<String> {
        let NodeId {
            group_id,
            edge_node_id,
        } = &self.node_id;
        let endpoints = self.dialers.iter().map(|it| it.connection.get_endpoint());
        endpoints
            .map(|endpoint| format!("the edge node `{group_id}/{edge_node_id}` on {endpoint}; set another `edge_node_id`"))
            .collect()
    }

    /// Shows the DDATA as JSON with metric names, because aliases and `seq` depend on the session.
    fn prepare_message(&self, record: Record) -> Result<WireMessage, InvalidRecordError> {
        let sample = Sample::parse(&record).map_err(InvalidRecordError::new)?;
        let mut metrics = Vec::new();
        sample
            .visit_values(|name, value| {
                let mut metric = json!({"name": name, "value": value.to_json()});
                if let Some(time_ms) = sample.own_time_ms {
                    metric["timestamp"] = time_ms.into();
                }
                metrics.push(metric);
                Ok(())
            })
            .map_err(InvalidRecordError::new)?;
        let message_type = match sample.content {
            sample::Content::Readings(_) => "DDATA",
            sample::Content::Status { is_online: true } => "DBIRTH",
            sample::Content::Status { is_online: false } => "DDEATH",
        };
        let device_id = topic::sanitize_id(&sample.device_name);
        let topic = self.node_id.format_device_topic(message_type, &device_id);
        Ok(Message::new(topic, json!({"metrics": metrics}).to_string()).into())
    }

    fn get_session_claim(&self) -> Option<&dyn SessionClaim> {
        Some(self.claim.as_ref()?)
    }

    fn run(&self, context: OutputContext) -> RunFuture<'_> {
        /// Returns the state also when the engine cancels the run after a timeout.
        struct StateGuard<'a>(NodeState, &'a Mutex<NodeState>);

        impl Drop for StateGuard<'_> {
            fn drop(&mut self) {
                *self.1.lock() = std::mem::take(&mut self.0);
            }
        }

        Box::pin(async move {
            let mut guard = StateGuard(std::mem::take(&mut self.state.lock()), &self.state);
            self.run_session(&mut guard.0, &context).await
        })
    }

    fn describe_timeout(&self, _: &str, timeout: Duration, _: bool) -> ConnectorError {
        let timeout = ConfigDuration(timeout);
        ConnectorError::unreachable(format!("the broker did not answer within {timeout}"))
    }

    fn test_connection<'a>(&'a self, gateway_context: &'a GatewayContext) -> RunFuture<'a> {
        Box::pin(async move {
            for dialer in &self.dialers {
                let options = self.identity.build_connect_options(gateway_context);
                dialer.test_connection(options).await?;
            }
            Ok(())
        })
    }
}
