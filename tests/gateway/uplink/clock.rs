//! Tests of a gateway that boots with an unsynchronized clock, and of steps of a synchronized
//! clock.

use chrono::{DateTime, Utc};
use serde_json::Value;
use tagferry::store::kv::{KvStore, Limits};

use crate::support::{
    Gateway, Mosquitto, MqttClient, Proxy, generate_payloads, reserve_port, start_meter, wait_until,
};

/// An offset so large that the gateway treats its clock as unsynchronized, even if the host's
/// kernel is synchronized.
const UNSYNCHRONIZED_OFFSET: &str = "-15y";

/// Starts a gateway that polls a meter and forwards to the broker on `port`, with `max_age` set.
fn start_with_unsynchronized_clock(port: u16) -> Gateway {
    let mut gateway = Gateway::prepare(&format!(
        r#"
        [gateway]
        rtc = false

        [outputs.cloud]
        type = "mqtt"
        url = "mqtt://127.0.0.1:{port}"
        reconnect_delay = "20ms"
        max_reconnect_delay = "100ms"
        queue = {{ max_age = "1h" }}

        [routes.all]
        from = ["bus"]
        to = ["cloud"]

        {}
        "#,
        start_meter()
    ));
    gateway.enable_fake_clock(UNSYNCHRONIZED_OFFSET);
    gateway.launch();
    gateway.wait_for_value("/gateway/clock_sure", false);
    gateway
}

fn parse_sample_time(sample: &Value) -> DateTime<Utc> {
    sample["time"].as_str().unwrap().parse().unwrap()
}

#[test]
fn samples_taken_before_the_clock_was_set_are_corrected_and_do_not_expire() {
    let broker = Mosquitto::start();
    let (received, proxy) = (broker.subscribe("bus/#"), Proxy::start(broker.port));
    proxy.refuse_connections();
    let boot_time = Utc::now();
    let gateway = start_with_unsynchronized_clock(proxy.port);
    gateway.wait_for_status("/outputs/cloud/queued", |queued| queued.as_u64() >= Some(5));
    let sync_time = Utc::now();
    gateway.set_clock("+0");
    gateway.wait_for_value("/gateway/clock_sure", true);
    proxy.restore();

    let messages = &received.wait_for_count(5)[..5];
    for message in messages {
        let sample = message.parse_json();
        assert!(
            (boot_time..sync_time).contains(&parse_sample_time(&sample)),
            "{sample}"
        );
        assert!(!format!("{sample}{:?}", message.headers).contains("unsure"));
    }
    assert!(
        parse_sample_time(&messages[0].parse_json()) < parse_sample_time(&messages[4].parse_json())
    );
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), 0);
}

#[test]
fn samples_sent_before_the_clock_is_set_are_marked() {
    let broker = Mosquitto::start();
    let received = broker.subscribe("bus/#");
    let _gateway = start_with_unsynchronized_clock(broker.port);
    let message = received.wait_for_count(1).remove(0);
    assert_eq!(message.parse_json()["time_unsure"], true);
    assert_eq!(message.get_header("x-tagferry-time-unsure"), Some("true"));
}

/// Starts a gateway with a synchronized clock, and queues 500 events for the broker on `port`,
/// which must be unreachable. Also adds `letter_count` dead letters.
fn queue_events(port: u16, max_age: &str, letter_count: u64) -> Gateway {
    let listener_port = reserve_port();
    let mut gateway = Gateway::prepare(&format!(
        r#"
        gateway.rtc = true
        inputs.local = {{ type = "mqtt-listener", listen = "127.0.0.1:{listener_port}" }}
        routes.all = {{ from = ["local"], match = "data", to = ["cloud"] }}
        routes.failing = {{ from = ["local"], match = "bad", when = "msg.data.m > 0", to = ["cloud"] }}

        [outputs.cloud]
        type = "mqtt"
        url = "mqtt://127.0.0.1:{port}"
        reconnect_delay = "20ms"
        max_reconnect_delay = "100ms"
        queue = {{ max_age = "{max_age}" }}
        "#
    ));
    gateway.enable_fake_clock("+0");
    gateway.launch();
    gateway.wait_for_value("/inputs/local/connected", true);
    let mut client = MqttClient::connect(listener_port);
    client.publish_all("data", generate_payloads(0..500));
    client.publish_all("bad", generate_payloads(0..letter_count));
    gateway
}

fn wait_for_saved_steps(gateway: &Gateway, step_count: usize) {
    wait_until("the clock's steps to be saved", || {
        let store = KvStore::new_read_only(&gateway.get_data_dir());
        let saved = store
            .get_namespace("clock", Limits::SINGLE_VALUE)
            .get("steps");
        let count_steps = |json| String::from_utf8(json).unwrap().matches("size_ms").count();
        saved.is_ok_and(|json| json.map(count_steps) == Some(step_count))
    });
}

/// `correct_clock` receives a running gateway with a backlog, and must leave it running.
fn assert_nothing_expires(letter_count: u64, correct_clock: fn(&mut Gateway)) {
    let broker = Mosquitto::start();
    let (received, proxy) = (broker.subscribe("data"), Proxy::start(broker.port));
    proxy.refuse_connections();
    let mut gateway = queue_events(proxy.port, "7d", letter_count);
    correct_clock(&mut gateway);
    proxy.restore();
    gateway.wait_for_value("/outputs/cloud/queued", 0);
    assert_eq!(gateway.get_counter("/outputs/cloud/delivered"), 500);
    assert_eq!(received.wait_for_sequence(499), Vec::from_iter(0..500));
}

#[test]
fn a_forward_step_expires_nothing() {
    assert_nothing_expires(0, |gateway| gateway.set_clock("+30d"));
}

#[test]
fn a_forward_step_expires_nothing_after_a_restart() {
    assert_nothing_expires(0, |gateway| {
        gateway.set_clock("+30d");
        wait_for_saved_steps(gateway, 1);
        gateway.kill();
        gateway.launch();
    });
}

#[test]
fn a_forward_step_while_the_gateway_is_stopped_expires_nothing() {
    assert_nothing_expires(0, |gateway| {
        wait_for_saved_steps(gateway, 0);
        gateway.stop();
        gateway.set_clock("+30d");
        gateway.launch();
    });
}

#[test]
fn a_forward_step_expires_nothing_during_an_offline_retry() {
    // The retry of this many letters lasts long enough for the store to apply `max_age`.
    assert_nothing_expires(20_000, |gateway| {
        gateway.set_clock("+30d");
        wait_for_saved_steps(gateway, 1);
        gateway.stop();
        let mut retry = gateway.build_command(&["queue", "retry"]);
        let output = retry.envs(gateway.env.clone()).output().unwrap();
        let text = String::from_utf8(output.stdout).unwrap();
        assert!(text.ends_with("retried 0, failed 20000\n"), "{text}");
        gateway.launch();
    });
}

#[test]
fn events_still_expire_on_time_after_a_step_in_either_direction() {
    for offset in ["+30d", "-30d"] {
        let gateway = queue_events(reserve_port(), "3s", 0);
        gateway.set_clock(offset);
        gateway.wait_for_value("/outputs/cloud/dropped_by_reason/expired", 500);
    }
}
