//! The NATS connectors against real servers.

mod authentication;
mod bucket;
mod cluster;
mod connections;
mod consuming;
mod ordering;
mod publishing;
mod recovery;
mod resuming;
mod subscribing;

use std::ops::Range;

use serde_json::{Value, json};

use crate::support::{
    Gateway, MessageLog, NatsClient, NatsServer, Proxy, generate_payloads, wait_until,
};

const INPUT: &str = "/inputs/source";
const OUTPUT: &str = "/outputs/sink";
const FAST_RECONNECT: &str = "reconnect_delay = '50ms'\nmax_reconnect_delay = '200ms'";

/// Returns a config that relays from the input `source` to the output `sink`, with the subject
/// prefix `out.`.
fn format_relay_config(source_port: u16, input: &str, sink_port: u16, output: &str) -> String {
    format!(
        r#"
        [inputs.source]
        type = "nats"
        servers = ["127.0.0.1:{source_port}"]
        topic_prefix = "out"
        {FAST_RECONNECT}
        {input}

        [outputs.sink]
        type = "nats"
        servers = ["127.0.0.1:{sink_port}"]
        {FAST_RECONNECT}
        {output}

        [routes.all]
        from = ["source"]
        to = ["sink"]
        "#
    )
}

/// One server with the stream `IN` on `in.>` and the stream `OUT` on `out.>`. `received` collects
/// the messages of `OUT`.
struct StreamFixture {
    server: NatsServer,
    admin: NatsClient,
    received: MessageLog,
}

impl StreamFixture {
    fn start() -> Self {
        Self::with_server(NatsServer::start())
    }

    fn with_server(server: NatsServer) -> Self {
        let mut admin = server.client();
        admin.create_stream("IN", &["in.>"]);
        admin.create_stream("OUT", &["out.>"]);
        let received = admin.collect_stream("OUT");
        Self {
            server,
            admin,
            received,
        }
    }

    /// As `start`, with the given retention policy on `IN`.
    fn with_retention(retention: &str) -> Self {
        let mut streams = Self::start();
        streams.recreate_input_stream(retention);
        streams
    }

    fn recreate_input_stream(&mut self, retention: &str) {
        self.admin
            .call_jetstream_api("STREAM.DELETE.IN", Value::Null);
        let config = json!({ "name": "IN", "subjects": ["in.>"], "retention": retention });
        self.admin.call_jetstream_api("STREAM.CREATE.IN", config);
    }

    /// Starts a gateway whose input connects through the returned proxy.
    fn start_proxied_gateway(&self, input: &str) -> (Gateway, Proxy) {
        let proxy = Proxy::start(self.server.port);
        let config = format_relay_config(proxy.port, input, self.server.port, "");
        (Gateway::start_connected(&config), proxy)
    }

    fn list_consumers(&mut self) -> Vec<Value> {
        let list = self
            .admin
            .call_jetstream_api("CONSUMER.LIST.IN", Value::Null);
        serde_json::from_value(list["consumers"].clone()).unwrap()
    }

    fn delete_consumers(&mut self) {
        for consumer in self.list_consumers() {
            let name = consumer["name"].as_str().unwrap();
            self.admin
                .call_jetstream_api(&format!("CONSUMER.DELETE.IN.{name}"), Value::Null);
        }
    }

    /// Waits until every message of the only consumer is acknowledged.
    fn wait_until_acknowledged(&mut self) {
        wait_until("acknowledgements", || {
            matches!(&self.list_consumers()[..], [consumer]
                if consumer["num_ack_pending"] == 0 && consumer["num_pending"] == 0)
        });
    }

    fn format_config(&self, input: &str) -> String {
        format_relay_config(self.server.port, input, self.server.port, "")
    }

    fn start_gateway(&self, input: &str) -> Gateway {
        Gateway::start_connected(&self.format_config(input))
    }

    /// Publishes the numbered messages, and returns once the stream has stored them.
    fn store_messages(&mut self, numbers: Range<u64>) {
        let last = numbers.end - 1;
        self.admin
            .publish_all("in.a", generate_payloads(numbers.start..last));
        let last = json!({ "n": last }).to_string();
        assert!(self.admin.request("in.a", last).parse_json()["seq"].is_u64());
    }

    fn create_consumer(&mut self, name: &str, mut config: Value) {
        config["durable_name"] = name.into();
        let body = json!({ "stream_name": "IN", "config": config });
        self.admin
            .call_jetstream_api(&format!("CONSUMER.DURABLE.CREATE.IN.{name}"), body);
    }

    fn fetch_consumer_info(&mut self, name: &str) -> Value {
        self.admin
            .call_jetstream_api(&format!("CONSUMER.INFO.IN.{name}"), Value::Null)
    }
}

/// Asserts that exactly `numbers` were received, in order and once each.
#[track_caller]
fn assert_received_in_order(received: &MessageLog, numbers: Range<u64>) {
    let expected = Vec::from_iter(numbers);
    let actual: Vec<_> = received
        .wait_for_count(expected.len())
        .iter()
        .map(|it| it.parse_number())
        .collect();
    let mismatch_index = actual.iter().zip(&expected).position(|(a, b)| a != b);
    assert_eq!(mismatch_index.map(|index| (index, actual[index])), None);
    assert_eq!(actual.len(), expected.len());
}

/// Returns a numbered, incompressible payload of about `byte_count` bytes.
fn create_padded_payload(n: u64, byte_count: usize) -> Vec<u8> {
    let mut random = fastrand::Rng::with_seed(n);
    let pad: String = (0..byte_count.min(200_000))
        .map(|_| random.alphanumeric())
        .collect();
    let pad = &pad.repeat(byte_count.div_ceil(pad.len()))[..byte_count];
    format!(r#"{{"n":{n},"pad":"{pad}"}}"#).into_bytes()
}
