//! Tests of the OPC UA input against asyncua and node-opcua.

mod bad_input;
mod clock;
mod commissioning;
mod recovery;
mod security;
pub(crate) mod server;
mod values;

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::support::{Gateway, MessageLog, NatsServer, wait_for};

const PLAIN: &str = "security_policy = 'none'\n";
/// A device with the counter, of which the server reports every change, and a constant.
const COUNTER_DEVICE: &str = "
    [inputs.line.devices.press]
    interval = '100ms'
    sampling_interval = '0s'
    points = [
      { name = 'Counter', node = 'nsu=urn:press;s=Counter' },
      { name = 'Force', node = 'nsu=urn:press;s=Force' },
      { name = 'Recipe', node = 'nsu=urn:press;s=Recipe', write = {}, report = 'on_change' },
    ]";

/// A gateway whose input `line` publishes to NATS and takes commands from it.
struct Fixture {
    gateway: Gateway,
    events: MessageLog,
    nats: NatsServer,
}

impl Fixture {
    /// `keys` is TOML that follows the input's `url`, and may include further sections.
    fn start(port: u16, keys: &str) -> Self {
        let nats = NatsServer::start();
        let (events, server) = (nats.client().subscribe("line.>"), nats.url());
        let gateway = Gateway::start(&format!(
            r#"
            inputs.requests = {{ type = "nats", servers = ["{server}"], subjects = ["command"] }}
            outputs.hub = {{ type = "nats", servers = ["{server}"], jetstream = false }}
            routes.up = {{ from = ["line"], to = ["hub"] }}
            routes.down = {{ from = ["requests"], to = ["line"] }}

            [inputs.line]
            type = "opcua"
            reconnect_delay = "50ms"
            max_reconnect_delay = "200ms"
            url = "opc.tcp://127.0.0.1:{port}"
            {keys}
            "#
        ));
        gateway.wait_for_value("/inputs/requests/connected", true);
        Self {
            gateway,
            events,
            nats,
        }
    }

    fn list_events(&self, subject: &str) -> Vec<Value> {
        let (subject, events) = (format!("line.{subject}"), self.events.to_vec());
        let matching = events.iter().filter(|event| event.topic == subject);
        matching.map(|event| event.parse_json()).collect()
    }

    /// The values at `pointer`, such as `/values/Force`, of the events on `line.SUBJECT`.
    fn list_values(&self, subject: &str, pointer: &str) -> Vec<Value> {
        let events = self.list_events(subject);
        let values = events.iter().filter_map(|event| event.pointer(pointer));
        values.cloned().collect()
    }

    /// Returns the first event on `line.SUBJECT` that has `expected` at `pointer`.
    #[track_caller]
    fn wait_for_event(&self, subject: &str, pointer: &str, expected: impl Into<Value>) -> Value {
        let expected = expected.into();
        wait_for(&format!("{expected} at {pointer} on {subject}"), || {
            let mut events = self.list_events(subject).into_iter();
            events.find(|event| event.pointer(pointer) == Some(&expected))
        })
    }

    fn list_counts(&self) -> BTreeSet<u64> {
        let values = self.list_values("press", "/values/Counter");
        values.iter().map(|value| value.as_u64().unwrap()).collect()
    }

    /// Waits for `count` further values of the counter.
    #[track_caller]
    fn wait_for_counts(&self, count: usize) {
        let expected_count = self.list_counts().len() + count;
        wait_for("the counter", || {
            (self.list_counts().len() >= expected_count).then_some(())
        });
    }

    /// The values of the counter, between its first and its last, that no event has.
    fn list_missing_counts(&self) -> Vec<u64> {
        let counts = self.list_counts();
        let range = *counts.first().unwrap()..*counts.last().unwrap();
        range.filter(|count| !counts.contains(count)).collect()
    }

    fn list_gaps(&self) -> Vec<Value> {
        let mut events = self.list_events("press.status");
        events.retain(|event| event["gap"] == true);
        events
    }

    #[track_caller]
    fn assert_no_loss(&self) {
        assert_eq!(self.list_missing_counts(), [0; 0]);
        assert_eq!(self.list_gaps(), [Value::Null; 0]);
    }

    /// Sends a write command with a random id to the device `press`, and returns the reply.
    #[track_caller]
    fn write_points(&self, values: Value) -> Value {
        self.gateway.wait_for_value("/inputs/line/connected", true);
        let id = fastrand::Rng::new().u64(..).to_string();
        let command = json!({ "id": id, "device": "press", "set": values });
        let mut client = self.nats.client();
        client.request("command", command.to_string()).parse_json()
    }
}
