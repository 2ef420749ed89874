//! Tests of batches, `rate_limit`, `max_age`, `live_first` and gap events.

mod clock;
mod loops;

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use crate::support::web_server::{WebServer, format_response, respond_ok};
use crate::support::{
    Gateway, Mosquitto, MqttClient, NatsServer, Proxy, ReceivedMessage, generate_payloads,
    reserve_port, wait_for,
};
use crate::webhook::start_webhook_gateway;

/// Prepares a gateway that forwards to the output `cloud`, without starting it. Also returns its
/// listener's port.
pub(crate) fn prepare_gateway(output: &str) -> (Gateway, u16) {
    let port = reserve_port();
    let gateway = Gateway::prepare(&format!(
        r#"
        [gateway]
        id = "gw"

        [inputs.local]
        type = "mqtt-listener"
        listen = "127.0.0.1:{port}"

        [routes.all]
        from = ["local"]
        to = ["cloud"]

        [outputs.cloud]
        reconnect_delay = "20ms"
        max_reconnect_delay = "100ms"
        {output}
        "#
    ));
    (gateway, port)
}

pub(crate) fn launch_gateway((mut gateway, port): (Gateway, u16)) -> (Gateway, MqttClient) {
    gateway.launch();
    gateway.wait_for_value("/inputs/local/connected", true);
    (gateway, MqttClient::connect(port))
}

fn start_gateway(output: &str) -> (Gateway, MqttClient) {
    let (gateway, device) = launch_gateway(prepare_gateway(output));
    gateway.wait_until_connected();
    (gateway, device)
}

fn start_with_mqtt_output(port: u16, settings: &str) -> (Gateway, MqttClient) {
    start_gateway(&format!(
        "type = 'mqtt'\nurl = 'mqtt://127.0.0.1:{port}'\n{settings}"
    ))
}

fn disconnect_output(proxy: &Proxy, gateway: &Gateway) {
    proxy.refuse_connections();
    gateway.wait_for_value("/outputs/cloud/connected", false);
}

fn parse_batch_lines(batches: &[ReceivedMessage]) -> Vec<Value> {
    let text: String = batches.iter().map(ReceivedMessage::to_text).collect();
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

fn list_numbers(batches: &[ReceivedMessage]) -> Vec<u64> {
    let events = parse_batch_lines(batches).into_iter();
    events
        .map(|event| event["data"]["n"].as_u64().unwrap())
        .collect()
}

#[test]
fn a_compressed_batch_is_read_by_standard_tools() {
    let broker = Mosquitto::start();
    for tool in ["zstd", "gzip"] {
        let batches = broker.subscribe("tagferry/gw/batch");
        let settings =
            format!("batch = {{ compression = '{tool}', max_events = 3, max_wait = '1h' }}");
        let (gateway, mut device) = start_with_mqtt_output(broker.port, &settings);
        device.publish_all(
            "a/b",
            [&b"{\"n\":7}"[..], b"two\nlines", b"\xff\0"].map(Vec::from),
        );
        let batch = batches.wait_for_count(1).remove(0);
        assert_eq!(batch.get_header("Content-Encoding"), Some(tool));

        fs::write(gateway.directory().join("batch"), &batch.payload).unwrap();
        let filter =
            r#"[.topic, .headers["x-tagferry-connector"][0], .data.n // .text // .base64]"#;
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("{tool} -d <batch | jq -c '{filter}'")]);
        let stdout = shell
            .current_dir(gateway.directory())
            .output()
            .unwrap()
            .stdout;
        let payloads = [
            "7",
            r#""two\nlines""#,
            &format!("{:?}", BASE64_STANDARD.encode(b"\xff\0")),
        ];
        let expected = payloads.map(|payload| format!("[\"a/b\",\"local\",{payload}]\n"));
        assert_eq!(String::from_utf8(stdout).unwrap(), expected.concat());
    }
}

#[test]
fn a_half_full_batch_is_sent_when_the_gateway_stops() {
    let broker = Mosquitto::start();
    let batches = broker.subscribe("up");
    let settings = "batch = { topic = 'up', max_events = 4, max_wait = '1h' }";
    let (mut gateway, mut device) = start_with_mqtt_output(broker.port, settings);
    device.publish_all("a", generate_payloads(0..6));
    gateway.wait_for_value("/outputs/cloud/delivered", 4);
    gateway.stop();
    assert!(
        list_numbers(&batches.wait_for_count(2))
            .into_iter()
            .eq(0..6)
    );
}

#[test]
fn jetstream_does_not_deduplicate_a_resent_batch_with_more_events() {
    let server = NatsServer::start();
    server.client().create_stream("up", &["tagferry.>"]);
    let (stored, proxy) = (
        server.client().collect_stream("up"),
        Proxy::start(server.port),
    );
    let output = format!(
        "type = 'nats'\nservers = ['127.0.0.1:{}']\nbatch = {{}}",
        proxy.port
    );
    let (gateway, mut device) = start_gateway(&output);
    proxy.discard_responses();
    device.publish_all("a", generate_payloads(0..3));
    stored.wait_for_count(1);
    disconnect_output(&proxy, &gateway);
    device.publish_all("a", generate_payloads(3..9));
    proxy.restore();
    stored.wait_for_match(|batch| batch.to_text().contains(r#"{"n":8}"#));

    let mut seen = std::collections::HashSet::new();
    let mut events = parse_batch_lines(&stored.to_vec());
    events.retain(|event| seen.insert(event["id"].clone()));
    assert!(
        events
            .iter()
            .map(|event| event["data"]["n"].as_u64().unwrap())
            .eq(0..9)
    );
}

#[test]
fn only_the_rejected_event_of_a_batch_becomes_a_dead_letter() {
    let is_invalid = |request: &ReceivedMessage| request.to_text().contains(r#"{"n":13}"#);
    let server = WebServer::start(move |request| match is_invalid(request) {
        true => format_response("400 Bad Request", ""),
        false => respond_ok(request),
    });
    let (gateway, mut device) = start_webhook_gateway(server.port, "batch.max_events = 20");
    device.publish_all("a", generate_payloads(0..40));
    gateway.wait_for_value("/outputs/cloud/delivered", 39);
    gateway.wait_for_value("/dead_letters", 1);
    let mut accepted_requests = server.requests.to_vec();
    accepted_requests.retain(|request| !is_invalid(request));
    assert!(
        list_numbers(&accepted_requests)
            .into_iter()
            .eq((0..40).filter(|n| *n != 13))
    );
    assert_eq!(
        accepted_requests[0].get_header("content-type"),
        Some("application/x-ndjson")
    );
}

#[test]
fn the_rate_limit_is_enforced_and_sent_bytes_are_counted() {
    let broker = Mosquitto::start();
    let received = broker.subscribe("a");
    let (gateway, mut device) =
        start_with_mqtt_output(broker.port, "rate_limit = 10000\nheaders = false");
    let start = Instant::now();
    device.publish_all("a", vec![vec![b'x'; 999]; 23]);
    assert!(received.wait_for_count(23)[0].headers.is_empty());
    assert!(start.elapsed() >= Duration::from_secs(2));
    assert_eq!(gateway.get_counter("/outputs/cloud/bytes_sent"), 23_000);
}

#[test]
fn live_first_sends_a_new_event_before_the_backlog_and_drains_both() {
    let broker = Mosquitto::start();
    let (received, proxy) = (broker.subscribe("a"), Proxy::start(broker.port));
    let settings = "queue.live_first = true\nheaders = false";
    let (mut gateway, mut device) =
        start_with_mqtt_output(proxy.port, &format!("{settings}\nrate_limit = 1000"));
    disconnect_output(&proxy, &gateway);
    device.publish_all("a", generate_payloads(0..20_000));
    proxy.restore();
    received.wait_for_count(1);
    device.publish_all("a", generate_payloads(20_000..20_001));
    assert!(received.wait_for_sequence(20_000).len() < 10_000);

    gateway.stop();
    let config = fs::read_to_string(gateway.config_path()).unwrap();
    gateway.write_config(&config.replace("rate_limit = 1000", ""));
    gateway.launch();
    gateway.wait_for_value("/outputs/cloud/queued", 0);
    wait_for("the whole backlog", || {
        let seen: std::collections::HashSet<_> = received
            .to_vec()
            .iter()
            .map(ReceivedMessage::parse_number)
            .collect();
        (seen.len() == 20_001).then_some(())
    });
}

/// Sums the `count` of the gap events in `messages`, and asserts that each has `reason`.
fn count_reported_drops(messages: &[ReceivedMessage], reason: &str) -> u64 {
    let gaps = messages
        .iter()
        .filter(|message| message.topic == "tagferry/gw/gap");
    let counts = gaps.map(ReceivedMessage::parse_json).map(|gap| {
        assert_eq!(
            (&gap["reason"], &gap["output"]),
            (&reason.into(), &"cloud".into())
        );
        assert!(gap["from"].as_str().unwrap() <= gap["to"].as_str().unwrap());
        gap["count"].as_u64().unwrap()
    });
    counts.sum()
}

#[test]
fn events_past_max_age_are_dropped_counted_and_reported() {
    let broker = Mosquitto::start();
    let (received, proxy) = (broker.subscribe("#"), Proxy::start(broker.port));
    let (gateway, mut device) = start_with_mqtt_output(proxy.port, "queue.max_age = '2s'");
    disconnect_output(&proxy, &gateway);
    device.publish_all("old", generate_payloads(0..5));
    // Waits for `max_age` to elapse; there is no condition to poll.
    std::thread::sleep(Duration::from_millis(2100));
    proxy.restore();
    gateway.wait_until_connected();
    device.publish("new", "1");
    received.wait_for_match(|message| message.topic == "new");
    wait_for("the gap event", || {
        (count_reported_drops(&received.to_vec(), "expired") == 5).then_some(())
    });
    assert!(
        received
            .to_vec()
            .iter()
            .all(|message| message.topic != "old")
    );
    assert_eq!(
        gateway.get_counter("/outputs/cloud/dropped_by_reason/expired"),
        5
    );
}

#[test]
fn overwritten_events_are_reported_before_the_backlog_after_a_restart() {
    let broker = Mosquitto::start();
    let (received, proxy) = (broker.subscribe("#"), Proxy::start(broker.port));
    let settings = "queue = { max_size = '4MiB', when_full = 'drop-oldest' }";
    let (mut gateway, mut device) = start_with_mqtt_output(proxy.port, settings);
    disconnect_output(&proxy, &gateway);
    let mut random = fastrand::Rng::with_seed(1);
    let random_payloads = (0..800).map(|_| (0..10_000).map(|_| random.u8(..)).collect());
    assert_eq!(device.publish_all("noise", random_payloads), 800);
    device.publish("last", "1");
    gateway.stop();
    proxy.restore();
    gateway.launch();

    received.wait_for_match(|message| message.topic == "last");
    let messages = received.to_vec();
    assert_eq!(messages[0].topic, "tagferry/gw/gap");
    let delivered_count = messages
        .iter()
        .filter(|message| message.topic == "noise")
        .count() as u64;
    wait_for("the gap events", || {
        (count_reported_drops(&received.to_vec(), "overwritten") == 800 - delivered_count)
            .then_some(())
    });
}

#[test]
fn a_gap_event_with_no_stream_does_not_block_the_queue() {
    let server = NatsServer::start();
    server.client().create_stream("up", &["a"]);
    let stored = server.client().collect_stream("up");
    let (gateway, mut device) =
        start_gateway(&format!("type = 'nats'\nservers = ['{}']", server.url()));
    device.publish_all("oversize", [vec![b'x'; 2 << 20]]);
    wait_for("the log line for the rejected gap event", || {
        gateway
            .read_log()
            .contains("a gap event was refused")
            .then_some(())
    });
    device.publish("a", "next");
    assert_eq!(stored.wait_for_count(1)[0].to_text(), "next");
    assert_eq!(gateway.get_counter("/outputs/cloud/restarts"), 0);
}
