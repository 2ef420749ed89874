//! Writes pass to their sources, and the response is their result.

use std::sync::mpsc;

use serde_json::{Value, json};

use super::{Fixture, assert_responses, wait_for_response};
use crate::modbus::audit::wait_for_records;
use crate::modbus::mock_slave::Action;

/// Each device is polled once.
const DEVICES: &str = r#"
    devices.a = { unit = 1, interval = "1h", points = [
      { name = "speed", address = 1, write = { min = 0, max = 100 } },
      { name = "reset", address = 3, poll = false, write = true },
      { name = "start", table = "coil", address = 4, write = true },
      { name = "stop", table = "coil", address = 5, write = true },
    ] }
    devices.b = { unit = 2, interval = "1h", points = [{ name = "speed", address = 2, write = { max = 100 } }] }"#;

const POINTS: &str = r#"points = [
    { source = "bus/a/speed", address = 0, type = "f32", write = true },
    { source = "bus/b/speed", address = 2, write = true },
    { source = "bus/b/speed", address = 3 },
    { source = "bus/a/reset", address = 4, write = true },
    { source = "bus/a/start", address = 6, bit = 0, write = true },
    { source = "bus/a/stop", address = 6, bit = 1 },
]"#;

fn start_fixture(timeout: &str) -> Fixture {
    let fixture = Fixture::start(&format!("timeout = '{timeout}'\n{DEVICES}"), POINTS);
    wait_for_response(
        &mut fixture.connect(),
        "03 0000 0003",
        "03 06 3F80 0000 0002",
    );
    fixture
}

#[test]
fn an_invalid_write_reaches_no_device() {
    let fixture = start_fixture("30s");
    assert_responses(
        &mut fixture.connect(),
        &[
            // Read-only, unmapped, and part of a value.
            ("06 0003 0001", "86 02"),
            ("10 0002 0002 04 0001 0001", "90 02"),
            ("06 0006 0001", "86 02"),
            ("16 0006 FFFD 0002", "96 02"),
            ("16 0006 FFFA 0001", "96 02"),
            ("10 0004 0002 04 0001 0001", "90 02"),
            ("10 0004 0003 06 0001 0001 0001", "90 02"),
            ("05 0000 FF00", "85 02"),
            ("06 0000 4248", "86 02"),
            ("10 0001 0002 04 0000 0001", "90 02"),
            ("16 0002 FF00 0001", "96 02"),
            // 101, NaN, and a valid value followed by one above the other device's limit.
            ("10 0000 0002 04 42CA 0000", "90 03"),
            ("10 0000 0002 04 7FC0 0000", "90 03"),
            ("10 0000 0003 06 4248 0000 0065", "90 03"),
        ],
    );
    assert_eq!(fixture.slave.list_write_pdus(), [""; 0]);
}

#[test]
fn a_refused_write_has_an_audit_record_for_each_point_that_it_covers() {
    let fixture = start_fixture("30s");
    let cases = [
        // A read-only point between two writable ones.
        ("10 0002 0003 06 0005 0006 0007", "90 02"),
        // An unmapped address, part of a value, and an invalid mask.
        ("10 0004 0002 04 0008 0001", "90 02"),
        ("06 0000 4248", "86 02"),
        ("16 0006 FFFA 0001", "96 02"),
        // NaN, and a value that is not written because the other device's is above its limit.
        ("10 0000 0002 04 7FC0 0000", "90 03"),
        ("10 0000 0003 06 4248 0000 0065", "90 03"),
    ];
    assert_responses(&mut fixture.connect(), &cases);
    let records = wait_for_records(&fixture.gateway, 9);
    assert!(records.iter().all(|it| it["result"] == "refused"));
    let summarize = |it: &Value| json!([it["point"], it["requested"].as_f64()]).to_string();
    let mut summary = Vec::from_iter(records.iter().map(summarize));
    summary.sort();
    let expected = [
        r#"["bus/a/reset",7.0]"#,
        r#"["bus/a/reset",8.0]"#,
        r#"["bus/a/speed",50.0]"#,
        r#"["bus/a/speed",null]"#,
        r#"["bus/a/speed",null]"#,
        r#"["bus/a/start",null]"#,
        r#"["bus/b/speed",101.0]"#,
        r#"["bus/b/speed",5.0]"#,
        r#"["bus/b/speed",6.0]"#,
    ];
    assert_eq!(summary, expected);
}

#[test]
fn a_confirmed_write_is_served_as_the_device_stores_it_until_the_next_poll() {
    let fixture = start_fixture("30s");
    assert_responses(
        &mut fixture.connect(),
        &[
            // The source is an integer, so 50.25 is stored as 50.
            ("10 0000 0003 06 4249 0000 0007", "10 0000 0003"),
            ("03 0000 0004", "03 08 4248 0000 0007 0007"),
            ("16 0006 FFFE 0001", "16 0006 FFFE 0001"),
            ("03 0006 0001", "03 02 0003"),
            ("06 0004 0001", "06 0004 0001"),
            ("03 0004 0001", "83 02"),
        ],
    );
    assert_eq!(
        fixture.slave.list_write_pdus(),
        ["0600010032", "0600020007", "050004FF00", "0600030001"]
    );
}

#[test]
fn a_poll_replaces_a_written_value_that_the_device_did_not_keep() {
    let fixture = Fixture::start(
        "devices.a = { interval = '50ms', points = [{ name = 'speed', address = 1, write = true }] }",
        "points = [{ source = 'bus/a/speed', address = 0, write = true }]",
    );
    fixture
        .slave
        .set_script(|request| match request.is_write() {
            true => Action::AcknowledgeOnly,
            false => Action::Reply,
        });
    let client = &mut fixture.connect();
    wait_for_response(client, "03 0000 0001", "03 02 0001");
    assert_responses(client, &[("06 0000 0009", "06 0000 0009")]);
    wait_for_response(client, "03 0000 0001", "03 02 0001");
}

#[test]
fn a_rejected_or_unconfirmed_write_is_an_exception() {
    let fixture = start_fixture("1s");
    let client = &mut fixture.connect();
    fixture.slave.set_script(|_| Action::Exception(4));
    assert_responses(
        client,
        &[("06 0002 0009", "86 04"), ("03 0002 0001", "03 02 0002")],
    );
    fixture.slave.set_script(|_| Action::DropReply);
    assert_responses(client, &[("06 0002 0009", "86 0B")]);
    fixture
        .gateway
        .wait_for_error("/servers/hmi", "writing to `bus/b`");
}

#[test]
fn a_pending_write_does_not_delay_another_client() {
    let fixture = start_fixture("30s");
    let ((arrival_sender, arrival), (release, release_receiver)) =
        (mpsc::sync_channel(1), mpsc::sync_channel(1));
    fixture.slave.set_script(move |request| {
        if request.is_write() {
            arrival_sender.send(()).unwrap();
            release_receiver.recv().unwrap()
        }
        Action::Reply
    });
    let (mut writer, request) = (fixture.connect(), [6, 0, 2, 0, 9]);
    writer.send_request(&request);
    arrival.recv().unwrap();
    assert_responses(&mut fixture.connect(), &[("03 0002 0001", "03 02 0002")]);
    release.send(()).unwrap();
    assert_eq!(writer.receive_response(), request);
}
