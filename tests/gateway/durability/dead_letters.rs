//! Dead letters are kept while there is disk space. After that, those of a route are dropped and
//! counted, and an output waits.

use super::connect_device;
use super::delivery_tracker::build_payload;
use crate::support::{
    Disk, Gateway, MessageLog, Mosquitto, generate_payloads, reserve_port, wait_until,
};

/// `[routes.failing]` fails on every event on `data`, and its events would have reached `cloud`
/// through a chained route. The state output rejects the events on `state`, which are not UTF-8.
fn build_config(port: u16, broker: &Mosquitto) -> String {
    format!(
        r#"
        [inputs.local]
        type = "mqtt-listener"
        listen = "127.0.0.1:{port}"

        [outputs.cloud]
        type = "mqtt"
        url = "{}"
        gap_topic = "site/gap"

        [outputs.latest]
        type = "state"

        [routes.failing]
        from = ["local"]
        match = "data"
        when = "msg.data.missing > 0"

        [routes.chained]
        from = ["failing"]
        to = ["cloud"]

        [routes.state]
        from = ["local"]
        match = "state"
        to = ["latest"]
        "#,
        broker.url()
    )
}

fn sum_gap_counts(gaps: &MessageLog, reason: &str) -> u64 {
    let gaps = gaps
        .to_vec()
        .into_iter()
        .map(|message| message.parse_json());
    let counts_by_id: std::collections::HashMap<_, _> = gaps
        .filter(|gap| gap["reason"] == reason)
        .map(|gap| (gap["id"].to_string(), gap["count"].as_u64().unwrap()))
        .collect();
    counts_by_id.values().sum()
}

#[test]
fn all_123456_events_on_which_a_route_fails_are_kept() {
    let (broker, port) = (Mosquitto::start(), reserve_port());
    let mut gateway = Gateway::start_connected(&build_config(port, &broker));
    let acknowledged = connect_device(port).publish_all("data", generate_payloads(0..123_456));
    assert_eq!(acknowledged, 123_456);
    assert_eq!(gateway.get_counter("/dead_letters"), 123_456);
    assert_eq!(gateway.get_counter("/dead_letters_dropped"), 0);

    gateway.kill();
    gateway.launch();
    assert_eq!(gateway.get_counter("/dead_letters"), 123_456);
    let page = gateway
        .call_api("GET", "/api/v1/dead-letters?limit=1", "")
        .parse_json();
    assert_eq!(page["items"][0]["payload"], r#"{"n":0}"#);
}

#[test]
fn dead_letters_that_do_not_fit_on_the_disk_are_counted_exported_and_reported_in_a_gap() {
    const EVENT_COUNT: u64 = 20_000;
    let Some(disk) = Disk::new(16) else { return };
    let (broker, port) = (Mosquitto::start(), reserve_port());
    let gaps = broker.subscribe("site/gap");
    let mut gateway = Gateway::prepare_in(&disk.path(), &build_config(port, &broker));
    gateway.launch();
    let acknowledged =
        connect_device(port).publish_all("data", (0..EVENT_COUNT).map(build_payload));
    assert_eq!(acknowledged, EVENT_COUNT);

    let dropped_count = EVENT_COUNT - gateway.get_counter("/dead_letters");
    assert!(dropped_count > 0);
    assert_eq!(gateway.get_counter("/dead_letters_dropped"), dropped_count);
    assert!(gateway.get_counter("/dead_letter_bytes") > 2 << 20);
    assert_eq!(gateway.get_counter("/outputs/cloud/dropped"), dropped_count);
    assert_eq!(gateway.get_counter("/outputs/latest/dropped"), 0);
    let metrics = gateway.call_api("GET", "/metrics", "").body;
    let expected_line = format!("\ntagferry_dead_letters_dropped_total {dropped_count}\n");
    assert!(metrics.contains(&expected_line), "{metrics}");
    gateway.wait_for_alarm("dead_letters", "dropping", true);
    wait_until("the gap events", || {
        sum_gap_counts(&gaps, "dead_letters_full") == dropped_count
    });
    assert!(!gateway.read_log().contains("cannot write"));
}

#[test]
fn an_output_pauses_while_the_dead_letter_queue_is_full_and_then_resumes() {
    const EVENT_COUNT: u64 = 1900;
    let (broker, port) = (Mosquitto::start(), reserve_port());
    let config = build_config(port, &broker).replace(
        r#"type = "state""#,
        "type = 'state'\nqueue.max_size = '16MiB'",
    );
    let gateway = Gateway::start_connected(&format!("gateway.queue_size = '256KiB'\n{config}"));
    let payloads = (0..EVENT_COUNT).map(|n| [vec![0xff], build_payload(n)].concat());
    let acknowledged = connect_device(port).publish_all("state", payloads);
    assert_eq!(acknowledged, EVENT_COUNT);
    gateway.wait_for_alarm("outputs.latest", "dead_letters_full", true);
    gateway.wait_for_status("", |status| {
        let queued_count = status["outputs"]["latest"]["queued"].as_u64().unwrap();
        queued_count > 0 && queued_count + status["dead_letters"].as_u64().unwrap() == EVENT_COUNT
    });

    let mut letter_count = 0;
    wait_until("a dead letter for every event", || {
        let response = gateway.call_api("POST", "/api/v1/dead-letters/drop", r#"{"all":true}"#);
        letter_count += response.parse_json()["dropped"].as_u64().unwrap();
        letter_count == EVENT_COUNT
    });
    gateway.wait_for_alarm("outputs.latest", "dead_letters_full", false);
    assert_eq!(gateway.get_counter("/outputs/latest/queued"), 0);
    assert_eq!(gateway.get_counter("/dead_letters_dropped"), 0);
}
