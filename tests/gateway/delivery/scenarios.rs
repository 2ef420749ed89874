//! Specific server and network behaviours that could lose or stall a backlog.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use rumqttc::v5::mqttbytes::QoS;
use rumqttc::v5::mqttbytes::v5::{Publish, PublishProperties};

use super::{assert_drained, create_events};
use crate::mqtt::fault_proxy::{self, CONNECT, PUBLISH, start_fault_proxy};
use crate::support::{
    Action, Destination, Gateway, Mosquitto, MqttClient, NatsServer, Protocol, RateLimiter,
    SlowLink, generate_payloads,
};
use crate::uplink::{launch_gateway, prepare_gateway};

const LONG_ROUND_TRIP: Duration = Duration::from_millis(600);

fn start_gateway(protocol: Protocol, port: u16, settings: &str) -> (Gateway, MqttClient) {
    launch_gateway(prepare_gateway(&format!(
        "{}\n{settings}",
        protocol.format_output(port)
    )))
}

/// Starts a gateway with the default `reconnect_delay` and `max_reconnect_delay`.
fn start_with_default_delays(protocol: Protocol, port: u16) -> (Gateway, MqttClient) {
    let prepared = prepare_gateway(&protocol.format_output(port));
    let config = std::fs::read_to_string(prepared.0.config_path()).unwrap();
    let lines = config
        .lines()
        .filter(|line| !line.contains("reconnect_delay"));
    prepared.0.write_config(&Vec::from_iter(lines).join("\n"));
    launch_gateway(prepared)
}

#[test]
fn a_webhook_that_responds_400_to_8000_events_keeps_them_queued() {
    let is_rejecting = Arc::new(AtomicBool::new(true));
    let flag = is_rejecting.clone();
    let destination = Destination::start(Protocol::Http, move |_| match flag.load(SeqCst) {
        true => Action::Reject,
        false => Action::Accept,
    });
    let (gateway, mut device) = start_gateway(Protocol::Http, destination.port, "");
    assert_eq!(
        device.publish_all("events/a", create_events(0..8000, 8000)),
        8000
    );
    gateway.wait_for_alarm("outputs.cloud", "refused", true);
    assert_eq!(gateway.get_counter("/outputs/cloud/queued"), 8000);
    assert!(gateway.get_counter("/outputs/cloud/bytes_sent") < 4 << 20);
    is_rejecting.store(false, SeqCst);
    assert_drained(&gateway, &destination, 8000, 0);
}

#[test]
fn a_broker_that_disconnects_past_one_message_in_six_seconds_causes_no_dead_letter() {
    let mut limiter = RateLimiter::with_token_bucket(1.0 / 6.0, 10.0);
    let destination = Destination::start(Protocol::Mqtt5, move |_| match limiter.try_acquire() {
        true => Action::Accept,
        false => Action::Disconnect,
    });
    let (gateway, mut device) = start_with_default_delays(Protocol::Mqtt5, destination.port);
    let started_at = Instant::now();
    device.publish_all("events/a", create_events(0..500, 10));
    destination.accepted.wait_for_count(13);
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
    assert!(destination.get_connection_count() <= 2 + started_at.elapsed().as_secs());
}

#[test]
fn qos_2_on_3_1_1_loses_nothing_to_a_stock_mosquitto() {
    for settings in ["qos = 2", "qos = 2\nmax_in_flight = 100"] {
        let broker = Mosquitto::start_with_config("allow_anonymous true\nmax_queued_messages 1000");
        let received = broker.subscribe("t");
        let (gateway, mut device) = start_gateway(Protocol::Mqtt3, broker.port, settings);
        device.publish_all("t", generate_payloads(0..600));
        gateway.wait_for_value("/outputs/cloud/delivered", 600);
        assert!(received.wait_for_sequence(599).into_iter().eq(0..600));
    }
}

#[test]
fn an_invalid_topic_is_a_dead_letter_at_a_broker_that_allows_one_connect_a_second() {
    let broker = Mosquitto::start();
    let mut limiter = RateLimiter::with_token_bucket(1.0, 1.0);
    let port = start_fault_proxy(broker.port, move |frame| {
        let is_refused = (frame.has_type(CONNECT) && !limiter.try_acquire())
            || (frame.has_type(PUBLISH) && frame.topic() == b"invalid");
        match is_refused {
            true => fault_proxy::Action::Disconnect,
            false => fault_proxy::Action::Forward,
        }
    });
    let received = broker.subscribe("t");
    let (gateway, mut device) = start_with_default_delays(Protocol::Mqtt5, port);
    device.publish_all("t", generate_payloads(0..5));
    device.publish("invalid", "1");
    device.publish_all("t", generate_payloads(5..10));
    gateway.wait_for_value("/dead_letters", 1);
    assert!(received.wait_for_sequence(9).into_iter().eq(0..10));
}

/// Publishes `invalid_publish` after 5 of 25 events on `zigbee/plug`, to a stream on `zigbee.*`.
fn assert_stream_rejects_only(invalid_publish: Publish) {
    let server = NatsServer::start();
    server.client().create_stream("OUT", &["zigbee.*"]);
    let stored = server.client().collect_stream("OUT");
    let prepared = prepare_gateway(&Protocol::JetStream.format_output(server.port));
    let config = std::fs::read_to_string(prepared.0.config_path()).unwrap();
    let route = "[routes.all]\npass_headers = ['Nats-Rollup']";
    prepared
        .0
        .write_config(&config.replace("[routes.all]", route));
    let (gateway, mut device) = launch_gateway(prepared);
    device.publish_all("zigbee/plug", generate_payloads(0..5));
    device.send_all([invalid_publish]);
    device.publish_all("zigbee/plug", generate_payloads(5..25));
    gateway.wait_for_value("/dead_letters", 1);
    assert!(stored.wait_for_sequence(24).into_iter().eq(0..25));
    gateway.wait_for_value("/outputs/cloud/queued", 0);
}

#[test]
fn a_subject_with_no_stream_does_not_block_other_subjects() {
    assert_stream_rejects_only(Publish::new(
        "zigbee/Air PM2.5",
        QoS::AtLeastOnce,
        "1",
        None,
    ));
}

/// The conformance suite covers error 10168, which only nats-server 2.12 and later return.
#[test]
fn a_header_that_jetstream_rejects_does_not_block_other_events() {
    let properties = PublishProperties {
        user_properties: vec![("Nats-Rollup".into(), "all".into())],
        ..PublishProperties::default()
    };
    assert_stream_rejects_only(Publish::new(
        "zigbee/plug",
        QoS::AtLeastOnce,
        "1",
        Some(properties),
    ));
}

/// One round trip for each subject would not fit between two resets.
#[test]
fn a_hundred_subjects_drain_over_a_link_that_resets() {
    let destination = Destination::start(Protocol::JetStream, |_| Action::Accept);
    let link = SlowLink {
        bytes_per_second: 20_000.0,
        round_trip: LONG_ROUND_TRIP,
        reset_interval: Some(Duration::from_secs(10)),
    };
    let (gateway, mut device) =
        start_gateway(Protocol::JetStream, link.start(destination.port), "");
    let events = create_events(0..500, 100).enumerate();
    device.send_all(events.map(|(n, payload)| {
        Publish::new(
            format!("events/{}", n % 100),
            QoS::AtLeastOnce,
            payload,
            None,
        )
    }));
    assert!(assert_drained(&gateway, &destination, 500, 0).is_sorted());
}

/// Waits until a backlog of several full batches has begun to drain, under default timeouts.
fn assert_progress(protocol: Protocol, settings: &str, bytes_per_second: f64) {
    let destination = Destination::start(protocol, |_| Action::Accept);
    let link = SlowLink {
        bytes_per_second,
        round_trip: LONG_ROUND_TRIP,
        reset_interval: None,
    };
    let (gateway, mut device) = start_gateway(protocol, link.start(destination.port), settings);
    device.publish_all("events/a", create_events(0..3000, 150));
    gateway.wait_for_status("/outputs/cloud/delivered", |count| {
        count.as_u64() > Some(120)
    });
    assert_eq!(gateway.get_counter("/outputs/cloud/failures"), 0);
}

#[test]
fn core_nats_makes_progress_at_6500_bytes_a_second() {
    assert_progress(Protocol::CoreNats, "", 6500.0);
}

#[test]
fn jetstream_batches_make_progress_at_3200_bytes_a_second() {
    assert_progress(Protocol::JetStream, "batch = {}", 3200.0);
}

#[test]
fn webhook_batches_make_progress_at_2500_bytes_a_second() {
    assert_progress(Protocol::Http, "batch = {}", 2500.0);
}

/// The client library closes a connection that receives nothing for three `keep_alive` intervals.
#[test]
fn a_nats_message_may_take_longer_to_upload_than_the_keep_alive_allows() {
    let destination = Destination::start(Protocol::JetStream, |_| Action::Accept);
    let link = SlowLink {
        bytes_per_second: 20_000.0,
        round_trip: Duration::from_millis(10),
        reset_interval: None,
    };
    let port = link.start(destination.port);
    let (gateway, mut device) = start_gateway(Protocol::JetStream, port, "keep_alive = '300ms'");
    device.publish_all("events/a", create_events(0..2, 50_000));
    assert_drained(&gateway, &destination, 2, 0);
}

#[test]
fn a_subject_at_its_message_limit_does_not_block_other_subjects() {
    let server = NatsServer::start();
    let stream = serde_json::json!({
        "name": "OUT", "subjects": ["a.*"], "max_msgs_per_subject": 1,
        "discard": "new", "discard_new_per_subject": true,
    });
    server
        .client()
        .call_jetstream_api("STREAM.CREATE.OUT", stream);
    let (gateway, mut device) = start_gateway(Protocol::JetStream, server.port, "");
    for topic in ["a/x", "a/x", "a/1", "a/2", "a/3"] {
        device.publish(topic, "1");
    }
    gateway.wait_for_value("/outputs/cloud/delivered", 4);
    gateway.wait_for_value("/dead_letters", 1);
}

#[test]
fn a_temporarily_deleted_stream_causes_no_dead_letter_while_another_accepts() {
    let server = NatsServer::start();
    let mut admin = server.client();
    admin.create_stream("A", &["a"]);
    admin.create_stream("B", &["b"]);
    let (gateway, mut device) = start_gateway(Protocol::JetStream, server.port, "");
    device.publish("b", "1");
    gateway.wait_for_value("/outputs/cloud/delivered", 1);
    admin.call_jetstream_api("STREAM.DELETE.B", serde_json::Value::Null);
    // Deliveries between the first failures would start pacing, and 40 paced attempts can take
    // longer than the minute for which a stream may be missing.
    device.publish("b", "1");
    gateway.wait_for_status("/outputs/cloud/failures", |count| count.as_u64() >= Some(2));
    for topic in ["a", "b"].into_iter().cycle().take(19) {
        device.publish(topic, "1");
    }
    gateway.wait_for_status("/outputs/cloud/failures", |count| count.as_u64() > Some(40));
    admin.create_stream("B", &["b"]);
    gateway.wait_for_value("/outputs/cloud/delivered", 21);
}

#[test]
fn dropping_a_blocked_queue_clears_its_alarm() {
    let destination = Destination::start(Protocol::Http, |_| Action::Reject);
    let prepared = prepare_gateway(&Protocol::Http.format_output(destination.port));
    let config = std::fs::read_to_string(prepared.0.config_path()).unwrap();
    let config = config
        .replace("\"20ms\"", "'1h'")
        .replace("\"100ms\"", "'1h'");
    prepared.0.write_config(&config);
    let (gateway, mut device) = launch_gateway(prepared);
    device.publish("events/a", "1");
    gateway.wait_for_alarm("outputs.cloud", "refused", true);
    let mut command = gateway.build_command(&["queue", "drop", "cloud", "--yes"]);
    assert!(command.output().unwrap().status.success());
    gateway.wait_for_alarm("outputs.cloud", "refused", false);
}
