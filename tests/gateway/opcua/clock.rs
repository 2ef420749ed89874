//! A server whose clock is wrong.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::{Value, json};

use super::server::{Server, Stack};
use super::{COUNTER_DEVICE, Fixture, PLAIN};
use crate::support::wait_for;

const ALARM_SOURCE: &str = "inputs.line.clock/offset";

/// `keys` belong to the input. The gateway's clock counts as synchronized on any machine.
fn start_gateway(server: &Server, keys: &str) -> Fixture {
    let keys = format!("{PLAIN}{keys}\n{COUNTER_DEVICE}\n[gateway]\nrtc = true");
    let fixture = Fixture::start(server.port, &keys);
    fixture.wait_for_counts(20);
    fixture
}

fn parse_time(event: &Value) -> DateTime<Utc> {
    event["time"].as_str().unwrap().parse().unwrap()
}

/// Asserts that every event with the counter has a time within 10 minutes of `expected`.
#[track_caller]
fn assert_counter_times(fixture: &Fixture, expected: DateTime<Utc>) {
    let events = fixture.list_events("press");
    for event in events.iter().filter(|it| it["values"]["Counter"].is_u64()) {
        let error = (parse_time(event) - expected).abs();
        assert!(error < TimeDelta::minutes(10), "{event}");
    }
}

#[test]
fn timestamps_are_corrected_under_an_alarm_until_the_server_clock_is_set() {
    let mut server = Server::start_with(Stack::Asyncua, &json!({ "clock_offset": "-3h" }));
    let fixture = start_gateway(&server, "");
    assert_counter_times(&fixture, Utc::now());
    let gateway = &fixture.gateway;
    gateway.wait_for_alarm(ALARM_SOURCE, "trouble", true);
    let alarms = gateway.get_status()["alarms"].to_string();
    assert!(alarms.contains("behind the gateway's"), "{alarms}");

    server.restart(&json!({}));
    fixture.wait_for_event("press", "/time", "2024-05-06T07:08:09.123Z");
    gateway.wait_for_alarm(ALARM_SOURCE, "trouble", false);
}

#[test]
fn timestamps_are_kept_within_max_clock_offset() {
    let server = Server::start_with(Stack::Asyncua, &json!({ "clock_offset": "+3h" }));
    let fixture = start_gateway(&server, "max_clock_offset = '4h'");
    assert_counter_times(&fixture, Utc::now() + TimeDelta::hours(3));
}

#[test]
fn an_unchanged_point_is_repeated_after_a_correction_moves_the_times_back() {
    let server = Server::start(Stack::Asyncua);
    let device = "devices.mirror = { interval = '100ms', points = [{ name = 'Recipe', node = 'ns=2;s=Recipe' }] }";
    let mut fixture = start_gateway(&server, device);
    fixture.gateway.enable_fake_clock("+0");
    fixture.gateway.kill();
    fixture.gateway.launch();
    fixture.gateway.wait_until_connected();
    let reply = fixture.write_points(json!({ "Recipe": "written" }));
    assert_eq!(reply["status"], "ok");
    fixture.wait_for_event("mirror", "/values/Recipe", "written");

    fixture.gateway.set_clock("-3h");
    let max_time = Utc::now() - TimeDelta::hours(2);
    wait_for("a repeat with a corrected time", || {
        let mut events = fixture.list_events("mirror").into_iter();
        events.find(|it| it["values"]["Recipe"] == "written" && parse_time(it) < max_time)
    });
}
