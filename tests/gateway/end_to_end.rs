//! End-to-end delivery from Modbus, MQTT and NATS inputs to MQTT and NATS outputs, with no loss of
//! acknowledged events.

use std::time::Duration;

use tagferry::connectors::modbus::simulator;
use tokio::net::TcpListener;

use crate::support::{
    Gateway, MessageLog, Mosquitto, MqttClient, NatsServer, Proxy, ReceivedMessage,
    generate_payloads, reserve_port, wait_until,
};

/// An MQTT broker and a NATS server, each behind a fault-injecting proxy.
struct Uplinks {
    broker: Mosquitto,
    nats_server: NatsServer,
    proxies: [Proxy; 2],
    /// The messages received by Mosquitto and by the JetStream stream.
    received: [MessageLog; 2],
}

impl Uplinks {
    fn start() -> Self {
        let (broker, nats_server) = (Mosquitto::start(), NatsServer::start());
        nats_server.client().create_stream("events", &["site.>"]);
        Self {
            proxies: [Proxy::start(broker.port), Proxy::start(nats_server.port)],
            received: [
                broker.subscribe("site/#"),
                nats_server.client().collect_stream("events"),
            ],
            broker,
            nats_server,
        }
    }

    /// Starts a gateway with one input, `source`, routed to both servers.
    fn start_gateway(&self, source: &str) -> Gateway {
        let [cloud, nats_server] = self.proxies.each_ref().map(|proxy| proxy.port);
        Gateway::start_connected(&format!(
            r#"
            [inputs.source]
            topic_prefix = "site"
            reconnect_delay = "50ms"
            {source}

            [outputs.cloud]
            type = "mqtt"
            url = "mqtt://127.0.0.1:{cloud}"
            reconnect_delay = "50ms"
            max_reconnect_delay = "200ms"

            [outputs.hub]
            type = "nats"
            servers = ["127.0.0.1:{nats_server}"]
            reconnect_delay = "50ms"
            max_reconnect_delay = "200ms"

            [routes.all]
            from = ["source"]
            to = ["cloud", "hub"]
            "#
        ))
    }

    fn start_listener_gateway(&self) -> (Gateway, u16) {
        let port = reserve_port();
        (
            self.start_gateway(&format!(
                "type = 'mqtt-listener'\nlisten = '127.0.0.1:{port}'"
            )),
            port,
        )
    }

    #[track_caller]
    fn assert_payloads_received(&self, payloads: &[Vec<u8>]) {
        for (message_log, topic) in self.received.iter().zip(["site/data", "site.data"]) {
            let messages = message_log.wait_for_count(payloads.len());
            assert!(messages.iter().all(|message| message.topic == topic));
            assert!(
                messages.iter().map(|message| &message.payload).eq(payloads),
                "the payloads on {topic} differ from those published"
            );
        }
    }

    #[track_caller]
    fn assert_sequence_received(&self, end: u64) {
        for message_log in &self.received {
            assert_eq!(
                message_log.wait_for_sequence(end - 1),
                Vec::from_iter(0..end)
            );
        }
    }
}

/// Returns text, JSON with irregular whitespace, an empty payload, every byte value, and random
/// payloads of up to 300 kB.
fn generate_edge_case_payloads() -> Vec<Vec<u8>> {
    let mut random = fastrand::Rng::with_seed(7);
    let mut generate_random_bytes = |length| {
        std::iter::repeat_with(|| random.u8(..))
            .take(length)
            .collect::<Vec<_>>()
    };
    let mut payloads = vec![
        b"plain text\r\nPING\r\n".to_vec(),
        b"{ \"b\" : 1.0,\n \"a\": 18446744073709551616 }".to_vec(),
        Vec::new(),
        (0..=255).collect(),
        generate_random_bytes(300_000),
    ];
    payloads.extend((0..500).map(generate_random_bytes));
    payloads
}

#[test]
fn listener_events_reach_mosquitto_and_jetstream_in_order_byte_for_byte() {
    let uplinks = Uplinks::start();
    let (gateway, port) = uplinks.start_listener_gateway();
    let payloads = generate_edge_case_payloads();
    MqttClient::connect(port).publish_all("data", payloads.clone());
    uplinks.assert_payloads_received(&payloads);
    for output in ["cloud", "hub"] {
        gateway.wait_for_value(&format!("/outputs/{output}/delivered"), payloads.len());
        gateway.wait_for_value(&format!("/outputs/{output}/queued"), 0);
    }
    assert_eq!(
        gateway.get_counter("/inputs/source/received"),
        payloads.len() as u64
    );
}

#[test]
fn mqtt_events_reach_mosquitto_and_jetstream_in_order_byte_for_byte() {
    let (uplinks, source) = (Uplinks::start(), Mosquitto::start());
    let _gateway = uplinks.start_gateway(&format!(
        "type = 'mqtt'\nurl = '{}'\ntopics = ['#']",
        source.url()
    ));
    source
        .connect_client()
        .publish_all("data", generate_edge_case_payloads());
    uplinks.assert_payloads_received(&generate_edge_case_payloads());
}

#[test]
fn nats_events_reach_mosquitto_and_jetstream_in_order_byte_for_byte() {
    let (uplinks, source) = (Uplinks::start(), NatsServer::start());
    let _gateway = uplinks.start_gateway(&format!(
        "type = 'nats'\nservers = ['{}']\nsubjects = ['*']",
        source.url()
    ));
    source
        .client()
        .publish_all("data", generate_edge_case_payloads());
    uplinks.assert_payloads_received(&generate_edge_case_payloads());
}

#[test]
fn modbus_polls_reach_mosquitto_and_jetstream_in_order_byte_for_byte() {
    let uplinks = Uplinks::start();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let meter = runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let input = simulator::format_input_config(
        "source",
        meter.local_addr().unwrap(),
        Duration::from_millis(20),
    );
    runtime.spawn(simulator::serve_meter(meter));
    let _gateway = uplinks.start_gateway(input.trim_start_matches("[inputs.source]"));

    let [mqtt_polls, nats_polls] = uplinks.received.each_ref().map(|message_log| {
        let is_poll = |message: &ReceivedMessage| message.topic.ends_with("meter");
        message_log.wait_for_match(|message| {
            is_poll(message) && message.parse_json()["values"]["counter"] == 20
        });
        message_log
            .to_vec()
            .into_iter()
            .filter(is_poll)
            .take(20)
            .collect::<Vec<_>>()
    });
    for (counter, (mqtt, nats)) in (1..).zip(mqtt_polls.iter().zip(&nats_polls)) {
        assert_eq!(
            (&*mqtt.topic, &*nats.topic),
            ("site/source/meter", "site.source.meter")
        );
        assert_eq!(mqtt.payload, nats.payload);
        assert_eq!(mqtt.parse_json()["values"]["counter"], counter);
    }
}

#[test]
fn a_backlog_survives_a_kill_while_the_uplink_is_down() {
    let uplinks = Uplinks::start();
    let (mut gateway, port) = uplinks.start_listener_gateway();
    uplinks.proxies.iter().for_each(Proxy::refuse_connections);
    assert_eq!(
        MqttClient::connect(port).publish_all("data", generate_payloads(0..5000)),
        5000
    );
    gateway.wait_for_alarm("outputs.cloud", "disconnected", true);

    gateway.kill();
    gateway.launch();
    assert_eq!(gateway.get_counter("/outputs/cloud/queued"), 5000);
    uplinks.proxies.iter().for_each(Proxy::restore);
    uplinks.assert_sequence_received(5000);
    gateway.wait_for_alarm("outputs.cloud", "disconnected", false);
}

#[test]
fn events_sent_on_a_half_open_connection_arrive_after_a_kill() {
    let uplinks = Uplinks::start();
    let (mut gateway, port) = uplinks.start_listener_gateway();
    let mut device = MqttClient::connect(port);
    device.publish_all("data", generate_payloads(0..100));
    uplinks.assert_sequence_received(100);

    uplinks.proxies.iter().for_each(Proxy::discard_traffic);
    let initial_bytes = uplinks.proxies.each_ref().map(Proxy::count_bytes_to_server);
    assert_eq!(
        device.publish_all("data", generate_payloads(100..2000)),
        1900
    );
    wait_until("the proxies to discard events", || {
        uplinks
            .proxies
            .iter()
            .zip(initial_bytes)
            .all(|(proxy, initial_bytes)| proxy.count_bytes_to_server() > initial_bytes + 100)
    });

    gateway.kill();
    uplinks.proxies.iter().for_each(Proxy::restore);
    gateway.launch();
    uplinks.assert_sequence_received(2000);
    assert_eq!(
        uplinks.received[1].to_vec().len(),
        2000,
        "JetStream must deduplicate resent messages by id"
    );
}

#[test]
fn after_a_clean_stop_nothing_is_sent_twice() {
    let uplinks = Uplinks::start();
    let (mut gateway, port) = uplinks.start_listener_gateway();
    // The stream deduplicates resent messages, so this subscribes to the subject directly.
    let published = uplinks.nats_server.client().subscribe("site.>");
    for round in 0..3 {
        MqttClient::connect(port)
            .publish_all("data", generate_payloads(round * 2000..(round + 1) * 2000));
        gateway.stop();
        gateway.launch();
        gateway.wait_until_connected();
    }
    MqttClient::connect(port).publish_all("data", generate_payloads(6000..6001));
    for message_log in [&uplinks.received[0], &published] {
        message_log.wait_for_sequence(6000);
        assert!(
            message_log
                .to_vec()
                .iter()
                .map(ReceivedMessage::parse_number)
                .eq(0..6001)
        );
    }
}

#[test]
fn a_clean_stop_at_a_full_queue_makes_no_duplicates() {
    let (source, uplink) = (Mosquitto::start(), Mosquitto::start());
    let (received, proxy) = (uplink.subscribe("data"), Proxy::start(uplink.port));
    proxy.refuse_connections();
    let mut gateway = Gateway::start(&format!(
        r#"
        inputs.plant = {{ type = "mqtt", url = "{}", topics = ["data"] }}
        outputs.cloud = {{ type = "mqtt", url = "mqtt://127.0.0.1:{}", queue.max_size = "64KiB" }}
        routes.all = {{ from = ["plant"], to = ["cloud"] }}
        "#,
        source.url(),
        proxy.port,
    ));
    gateway.wait_for_value("/inputs/plant/connected", true);
    let mut random = fastrand::Rng::with_seed(3);
    let format_random_payload = |n| {
        format!(
            r#"{{"n":{n},"x":"{}"}}"#,
            String::from_iter((0..1000).map(|_| random.alphanumeric()))
        )
    };
    source.connect_client().publish_all(
        "data",
        (0..1000).map(format_random_payload).map(String::into_bytes),
    );
    gateway.wait_for_alarm("outputs.cloud", "queue_full", true);
    gateway.stop();
    proxy.restore();
    gateway.launch();
    received.wait_for_sequence(999);
    assert!(
        received
            .to_vec()
            .iter()
            .map(ReceivedMessage::parse_number)
            .eq(0..1000)
    );
}

#[test]
fn a_message_larger_than_its_stream_does_not_block_the_next() {
    let uplinks = Uplinks::start();
    let stream_config = serde_json::json!({ "name": "events", "subjects": ["site.>"], "max_bytes": 100_000, "discard": "new" });
    uplinks
        .nats_server
        .client()
        .call_jetstream_api("STREAM.UPDATE.events", stream_config);
    let (gateway, port) = uplinks.start_listener_gateway();
    MqttClient::connect(port).publish_all("data", [vec![b'x'; 200_000], b"small".to_vec()]);
    assert_eq!(uplinks.received[1].wait_for_count(1)[0].to_text(), "small");
    gateway.wait_for_value("/dead_letters", 1);
}

#[test]
fn an_oversize_message_is_counted_and_does_not_block_the_next() {
    let uplinks = Uplinks::start();
    let (gateway, port) = uplinks.start_listener_gateway();
    let gaps = uplinks.broker.subscribe("tagferry/+/gap");
    let payloads = [vec![b'x'; (1 << 20) + 1], b"small".to_vec()];
    let mut device = MqttClient::connect(port);
    let accepted = payloads
        .clone()
        .map(|payload| device.publish_all("data", [payload]));
    assert_eq!(accepted, [0, 1]);
    uplinks.assert_payloads_received(&payloads[1..]);
    assert_eq!(gateway.get_counter("/inputs/source/dropped"), 1);
    assert_eq!(gateway.get_counter("/inputs/source/restarts"), 0);
    gateway.wait_for_error("/inputs/source", "over the limit");
    gateway.wait_for_value("/dead_letters", 1);
    assert_eq!(gaps.wait_for_count(1)[0].parse_json()["reason"], "oversize");
}

#[test]
fn the_gateway_starts_and_stops_with_unreachable_servers() {
    let closed_port = reserve_port();
    let mut gateway = Gateway::start(&format!(
        r#"
        inputs.plant = {{ type = "nats", servers = ["127.0.0.1:{closed_port}"], subjects = ["a"] }}
        outputs.cloud = {{ type = "mqtt", url = "mqtt://127.0.0.1:{closed_port}" }}
        routes.all = {{ from = ["plant"], to = ["cloud"] }}
        "#
    ));
    gateway.wait_for_error("/outputs/cloud", &closed_port.to_string());
    gateway.wait_for_error("/inputs/plant", &closed_port.to_string());
    assert_eq!(gateway.send_request("GET", "/healthz", &[], "").status, 200);
    assert_eq!(
        gateway
            .send_request("GET", "/api/v1/status", &[], "")
            .status,
        401
    );
    gateway.stop();
}

#[test]
fn alarms_are_events_that_a_route_can_send_upstream() {
    let (broker, source) = (Mosquitto::start(), Mosquitto::start());
    let (alarms, proxy) = (
        broker.subscribe("tagferry/pump-7/alarm"),
        Proxy::start(source.port),
    );
    let _gateway = Gateway::start_connected(&format!(
        r#"
        gateway.id = "pump-7"
        inputs.plant = {{ type = "mqtt", url = "mqtt://127.0.0.1:{}", topics = ["a"], reconnect_delay = "50ms" }}
        outputs.cloud = {{ type = "mqtt", url = "{}" }}
        routes.all = {{ from = ["plant", "gateway.alarms"], to = ["cloud"] }}
        "#,
        proxy.port,
        broker.url(),
    ));
    let wait_for_alarm_event = |state: &str| {
        alarms.wait_for_match(|message| {
            let alarm = message.parse_json();
            alarm["source"] == "inputs.plant"
                && alarm["alarm"] == "disconnected"
                && alarm["state"] == state
        })
    };
    proxy.refuse_connections();
    wait_for_alarm_event("raised");
    proxy.restore();
    wait_for_alarm_event("cleared");
}
