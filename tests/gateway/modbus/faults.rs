//! Tests with slaves whose replies are late, missing or corrupt, or that are busy or unreachable.

use std::io::Write;
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use super::Fixture;
use super::mock_slave::{Action, Framing, MockSlave, Request};
use crate::support::{Proxy, reserve_port, wait_for, wait_until};

/// A device with two reads whose replies have the same function code and length.
const METER_CONFIG: &str = r#"
timeout = "300ms"
[inputs.bus.devices.meter]
interval = "50ms"
points = [{ name = "a", address = 100 }, { name = "b", address = 200 }]
"#;

fn get_expected_values() -> Value {
    json!({ "a": 100, "b": 200 })
}

/// Applies the fault to the third request, which reads `a`.
fn assert_one_bad_poll(framing: Framing, action: fn() -> Action, reason: &str) {
    let slave = MockSlave::start(framing, move |request| {
        if request.index == 2 {
            action()
        } else {
            Action::Reply
        }
    });
    let fixture = Fixture::start(&slave.url(), METER_CONFIG);
    let events = fixture.wait_for_events("meter", |events| events.len() > 5);
    assert_eq!(events[1]["bad"], json!({ "a": reason, "b": reason }));
    assert_eq!(events[1]["values"], json!({}));
    assert!(
        events[2..]
            .iter()
            .all(|event| event["values"] == get_expected_values()),
        "{events:?}"
    );
    assert_eq!(slave.connection_times().len(), 1);
}

#[test]
fn a_late_reply_is_discarded_and_the_next_poll_succeeds() {
    assert_one_bad_poll(Framing::Tcp, || Action::DelayReply, "timeout");
    assert_one_bad_poll(Framing::Rtu, || Action::DelayReply, "timeout");
}

#[test]
fn a_truncated_reply_fails_one_poll() {
    let truncated = || Action::ModifyReply(|_, reply| reply[..reply.len() - 1].to_vec());
    assert_one_bad_poll(Framing::Tcp, truncated, "garbled");
    assert_one_bad_poll(Framing::Rtu, truncated, "garbled");
}

#[test]
fn a_flipped_bit_or_noise_fails_one_poll() {
    let flipped = || {
        Action::ModifyReply(|_, mut reply| {
            reply[4] ^= 1;
            reply
        })
    };
    assert_one_bad_poll(Framing::Rtu, flipped, "garbled");
    assert_one_bad_poll(
        Framing::Tcp,
        || Action::ModifyReply(|_, _| vec![0x55; 9000]),
        "garbled",
    );
}

#[test]
fn an_offline_unit_is_probed_with_backoff_and_does_not_affect_other_units() {
    let slave = MockSlave::start(Framing::Tcp, |request| {
        if request.unit == 2 {
            Action::DropReply
        } else {
            Action::Reply
        }
    });
    let fixture = Fixture::start(
        &slave.url(),
        r#"
        timeout = "200ms"
        max_probe_interval = "2s"
        devices.one = { unit = 1, profile = "m" }
        devices.two = { unit = 2, profile = "m" }
        devices.three = { unit = 3, profile = "m" }
        [profiles.m]
        interval = "20ms"
        points = [{ name = "a", address = 100 }, { name = "b", address = 200 }]
        "#,
    );
    assert_eq!(
        fixture.wait_for_first_event("two")["bad"],
        json!({ "a": "timeout", "b": "timeout" })
    );
    let offline = fixture.wait_for_first_event("two.status");
    assert_eq!(offline["online"], false);
    assert!(offline["reason"].as_str().unwrap().contains("no reply"));
    let probes = slave
        .wait_for_requests(100)
        .iter()
        .filter(|request| request.unit == 2)
        .count();
    assert!(
        probes <= 10,
        "{probes} of 100 requests went to the offline unit"
    );
    let status = fixture.gateway.get_status();
    assert!(
        status["alarms"]
            .to_string()
            .contains("`two` (unit 2) is offline")
    );
    let bus = &status["inputs"]["bus"];
    assert!(bus["connected"] == true && bus["devices"]["two"]["online"] == false);
    assert!(
        bus["skipped_polls"].as_u64() > Some(0) && bus["devices"]["one"]["round_trip_ms"].is_f64()
    );
    assert_eq!(
        fixture.wait_for_first_event("three")["values"],
        get_expected_values()
    );

    slave.set_script(|_| Action::Reply);
    assert_eq!(
        fixture
            .wait_for_latest_value("two.status", "/online", true)
            .len(),
        2
    );
    fixture.wait_for_latest_value("two", "/values", get_expected_values());
    fixture.gateway.wait_for_value("/alarms", json!([]));
    assert_eq!(slave.connection_times().len(), 1);
}

#[test]
fn timeouts_cause_a_reconnect_but_gateway_exceptions_do_not() {
    let slave = MockSlave::start(Framing::Tcp, |_| Action::Exception(0x0b));
    let fixture = Fixture::start(&slave.url(), METER_CONFIG);
    assert_eq!(
        fixture.wait_for_first_event("meter.status")["online"],
        false
    );
    assert_eq!(
        fixture.wait_for_first_event("meter")["bad"]["b"],
        "exception_0b"
    );
    assert_eq!(slave.wait_for_requests(1)[0].connection_index, 0);

    slave.set_script(|request| {
        if request.connection_index == 0 {
            Action::DropReply
        } else {
            Action::Reply
        }
    });
    fixture.wait_for_latest_value("meter", "/values", get_expected_values());
}

#[test]
fn an_unreachable_bus_makes_its_devices_offline_and_their_points_bad() {
    let link = Proxy::start(MockSlave::start_without_faults(Framing::Tcp).port);
    let fixture = Fixture::start(&format!("tcp://127.0.0.1:{}", link.port), METER_CONFIG);
    assert_eq!(
        fixture.wait_for_first_event("meter")["values"],
        get_expected_values()
    );
    link.refuse_connections();
    let event = fixture
        .wait_for_latest_value("meter", "/bad/a", "unreachable")
        .pop()
        .unwrap();
    assert_eq!(event["values"], json!({}));
    fixture
        .gateway
        .wait_for_status("/inputs/bus/restarts", |count| count.as_u64() > Some(2));
    link.restore();
    let changes = fixture.wait_for_events("meter.status", |events| events.len() == 3);
    assert!(
        changes
            .iter()
            .map(|event| &event["online"])
            .eq(&[true, false, true])
    );
}

#[test]
fn a_device_that_disconnects_after_each_reply_loses_no_poll() {
    let slave = MockSlave::start(Framing::Tcp, |_| Action::ReplyAndClose);
    let fixture = Fixture::start(&slave.url(), METER_CONFIG);
    let events = fixture.wait_for_events("meter", |events| events.len() > 5);
    assert!(
        events
            .iter()
            .all(|event| event["values"] == get_expected_values()),
        "{events:?}"
    );
    assert_eq!(fixture.gateway.get_counter("/inputs/bus/restarts"), 0);
}

#[test]
fn pause_after_connect_applies_to_every_connection() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    let keys = format!(
        "pause_after_connect = '600ms'\nclose_when_idle = true\n{}",
        METER_CONFIG.replace("50ms", "700ms")
    );
    let _fixture = Fixture::start(&slave.url(), &keys);
    wait_until("a third connection", || slave.connection_times().len() > 2);
    let (requests, opened) = (slave.requests(), slave.connection_times());
    assert!(requests.iter().any(|request| request.connection_index == 1));
    // The threshold is half the pause, since the slave records a connection slightly after it is
    // established.
    let is_early = |request: &Request| {
        request.received_at - opened[request.connection_index] < Duration::from_millis(300)
    };
    assert!(!requests.iter().any(is_early));
}

#[test]
fn pauses_apply_between_requests_and_on_unit_change() {
    let slave = MockSlave::start_without_faults(Framing::Rtu);
    let keys = format!(
        "pause_between_requests = '20ms'\npause_on_unit_change = '80ms'\n{METER_CONFIG}
        [inputs.bus.devices.other]\nunit = 2\ninterval = '50ms'\npoints = [{{ name = 'c', address = 1 }}]"
    );
    let _fixture = Fixture::start(&slave.url(), &keys);
    let requests = slave.wait_for_requests(9);
    assert!(
        requests
            .iter()
            .any(|request| request.unit != requests[0].unit)
    );
    for pair in requests.windows(2) {
        let min_gap_ms = if pair[0].unit == pair[1].unit { 20 } else { 80 };
        assert!(pair[1].received_at - pair[0].received_at >= Duration::from_millis(min_gap_ms));
    }
}

#[test]
fn busy_exceptions_and_timeouts_are_retried() {
    let slave = MockSlave::start(Framing::Rtu, |request| match request.index {
        0 | 1 => Action::Exception(6),
        3 => Action::DropReply,
        _ => Action::Reply,
    });
    let fixture = Fixture::start(&slave.url(), &format!("retries = 1\n{METER_CONFIG}"));
    assert_eq!(
        fixture.wait_for_first_event("meter")["values"],
        get_expected_values()
    );
}

#[test]
fn a_read_that_always_times_out_does_not_block_other_reads() {
    let slave = MockSlave::start(Framing::Tcp, |request| {
        if request.contains_address(100) {
            Action::DropReply
        } else {
            Action::Reply
        }
    });
    let fixture = Fixture::start(&slave.url(), METER_CONFIG);
    let events = fixture.wait_for_events("meter", |events| events.len() > 3);
    assert_eq!(
        (&events[3]["values"], &events[3]["bad"]),
        (&json!({ "b": 200 }), &json!({ "a": "timeout" }))
    );
    assert_eq!(fixture.wait_for_first_event("meter.status")["online"], true);
}

#[test]
fn an_illegal_address_is_isolated_and_other_reads_stay_merged() {
    let reject_address = |request: &Request| {
        if request.contains_address(17) {
            Action::Exception(2)
        } else {
            Action::Reply
        }
    };
    let slave = MockSlave::start(Framing::Tcp, reject_address);
    let points: String = (0..60)
        .map(|n| format!("{{ name = 'p{n}', address = {n} }},"))
        .collect();
    let fixture = Fixture::start(
        &slave.url(),
        &format!("devices.meter = {{ interval = '20ms', points = [{points}] }}"),
    );
    let event = fixture.wait_for_first_event("meter");
    assert_eq!(event["bad"], json!({ "p17": "exception_02" }));
    assert!((0..60).all(|n| n == 17 || event["values"][format!("p{n}")] == n));
    for request in slave.wait_for_requests(10) {
        assert!([(0, 17), (17, 1), (18, 42)].contains(&(request.address(), request.count())));
    }

    slave.set_script(|_| Action::Reply);
    fixture.wait_for_latest_value("meter", "/values/p17", 17);
    wait_until("one read again", || {
        slave.wait_for_requests(1)[0].count() == 60
    });
}

#[test]
fn dial_in_accepts_reconnects_and_ignores_wrong_greetings() {
    let (slave, port) = (
        MockSlave::start_without_faults(Framing::Rtu),
        reserve_port(),
    );
    let keys = format!("dial_in = {{ greeting = 'SITE7' }}\n{METER_CONFIG}");
    let fixture = Fixture::start(&format!("rtu+tcp://127.0.0.1:{port}"), &keys);
    let connect = |greeting: &str| {
        let mut socket = wait_for("the listener", || {
            TcpStream::connect(("127.0.0.1", port)).ok()
        });
        socket.write_all(greeting.as_bytes()).unwrap();
        slave.attach_socket(socket);
    };
    ["", "SITE8", "SITE7"].into_iter().for_each(connect);
    fixture.wait_for_latest_value("meter", "/values", get_expected_values());

    // The old connection stays open, as after the loss of a cellular link.
    slave.set_script(|request| {
        if request.connection_index == 2 {
            Action::DropReply
        } else {
            Action::Reply
        }
    });
    slave.set_registers(100, &[1]);
    connect("SITE7");
    fixture.wait_for_latest_value("meter", "/values/a", 1);
    assert!(
        slave
            .requests()
            .iter()
            .all(|request| request.connection_index >= 2)
    );
}

#[test]
fn a_failed_block_is_bad_in_the_live_values_before_its_poll_ends() {
    const DEVICE_FAILURE: u8 = 4;
    // In the second poll `a` fails, and the read of `b` outlasts the test.
    let slave = MockSlave::start(Framing::Tcp, |request| match request.index {
        0 | 1 => Action::Reply,
        2 => Action::Exception(DEVICE_FAILURE),
        _ => Action::DropReply,
    });
    let fixture = Fixture::start(&slave.url(), &METER_CONFIG.replace("300ms", "60s"));
    let points = wait_for("a bad live value", || {
        let response = fixture
            .gateway
            .call_api("GET", "/api/v1/modbus/bus/values", "");
        Some(response.parse_json()["points"].take()).filter(|points| points[0]["bad"].is_string())
    });
    assert_eq!(points[0]["value"], Value::Null);
    assert_eq!(points[1]["value"], 200);
}
