//! Commands that expire while they wait for the disk or the bus.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use chrono::Utc;
use serde_json::{Value, json};

use super::Fixture;
use super::mock_slave::{Action, Framing, MockSlave, Request};
use crate::support::wait_until;

const PLC_CONFIG: &str = r#"
[inputs.bus.devices.plc]
interval = "50ms"
points = [
  { name = "speed", address = 1, write = true },
  { name = "flag", address = 2, type = "bool", bit = 0, write = { read_modify_write = true }, poll = false },
]
[gateway]
rtc = true
"#;

fn make_command(id: &str, set: Value, lifetime: Duration) -> Value {
    let expires = (Utc::now() + lifetime).to_rfc3339();
    json!({ "id": id, "device": "plc", "set": set, "expires": expires })
}

/// Restarts the gateway so that every sync blocks while the returned file exists.
fn restart_with_stallable_disk(fixture: &mut Fixture) -> PathBuf {
    let library = fixture.gateway.directory().join("stall_sync.so");
    let stall_file = fixture.gateway.directory().join("stall");
    let source = concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/tests/gateway/modbus/stall_sync.c"
    );
    let mut compiler = Command::new("cc");
    compiler
        .args(["-shared", "-fPIC", source, "-o"])
        .arg(&library);
    assert!(compiler.status().unwrap().success());
    fixture.gateway.stop();
    fixture.gateway.env = vec![
        ("LD_PRELOAD".into(), library.into()),
        ("STALL_FILE".into(), stall_file.clone().into()),
    ];
    fixture.gateway.launch();
    fixture.gateway.wait_until_connected();
    stall_file
}

#[track_caller]
fn assert_expired(reply: &Value) {
    assert_eq!(reply["status"], "refused", "{reply}");
    assert!(
        reply["error"].as_str().unwrap().contains("expired"),
        "{reply}"
    );
}

#[test]
fn while_syncs_stall_a_command_is_refused_and_polls_and_watchdog_writes_continue() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    let watchdog = "{ name = 'run', address = 0, write = { repeat = '50ms', fallback = 0 } },";
    let mut fixture = Fixture::start(
        &slave.url(),
        &PLC_CONFIG.replace("points = [", &format!("points = [{watchdog}")),
    );
    let stall_file = restart_with_stallable_disk(&mut fixture);
    assert_eq!(fixture.write_points(json!({ "run": 1 })), "ok");
    let journal = fixture
        .gateway
        .get_data_dir()
        .join("kv/commands-bus/log-0.a");
    fs::write(&stall_file, "").unwrap();

    let set = json!({ "speed": 5, "run": 2 });
    let command = make_command("late", set.clone(), Duration::from_secs(3));
    thread::scope(|scope| {
        let reply = scope.spawn(|| {
            fixture
                .nats
                .client()
                .request("command", command.to_string())
        });
        wait_until("the id to be appended", || {
            String::from_utf8_lossy(&fs::read(&journal).unwrap()).contains("late")
        });
        let requests = slave.wait_for_requests(20);
        let watchdog_count = requests
            .iter()
            .filter(|request| request.pdu == [6, 0, 0, 0, 1])
            .count();
        let poll_count = requests
            .iter()
            .filter(|request| !request.is_write())
            .count();
        assert!(watchdog_count >= 3 && poll_count >= 3, "{requests:?}");
        assert_expired(&reply.join().unwrap().parse_json());
    });
    // The refusal does not end the watchdog's commanded value.
    assert!(
        slave
            .wait_for_requests(10)
            .iter()
            .any(|request| request.pdu == [6, 0, 0, 0, 1])
    );

    // The id of a refused command stays free.
    fs::remove_file(&stall_file).unwrap();
    let retry = fixture.send_command(make_command("late", set, Duration::from_secs(60)));
    assert_eq!(retry["status"], "ok", "{retry}");
    let is_speed_write = |request: &Request| request.is_write() && request.address() == 1;
    assert_eq!(
        slave.requests().into_iter().filter(is_speed_write).count(),
        1
    );
}

#[test]
fn a_command_that_expires_while_the_device_is_busy_is_not_retried() {
    let slave = MockSlave::start(Framing::Tcp, |request| match request.is_write() {
        true => Action::Exception(6),
        false => Action::Reply,
    });
    let fixture = Fixture::start(
        &slave.url(),
        &format!("busy_retries = 1\nbusy_delay = '3s'\n{PLC_CONFIG}"),
    );
    fixture.gateway.wait_until_connected();
    assert_expired(&fixture.send_command(make_command(
        "c",
        json!({ "speed": 5 }),
        Duration::from_secs(3),
    )));
    assert_eq!(slave.list_write_pdus().len(), 1);
}

#[test]
fn a_command_that_expires_between_its_read_and_its_write_is_refused() {
    let slave = MockSlave::start(Framing::Tcp, |request| {
        if request.address() == 2 {
            thread::sleep(Duration::from_secs(2));
        }
        Action::Reply
    });
    let fixture = Fixture::start(&slave.url(), &format!("timeout = '30s'\n{PLC_CONFIG}"));
    fixture.gateway.wait_until_connected();
    assert_expired(&fixture.send_command(make_command(
        "c",
        json!({ "flag": true }),
        Duration::from_secs(2),
    )));
    assert_eq!(slave.list_write_pdus(), [""; 0]);
}

#[test]
fn a_started_sequence_completes_and_its_expired_duplicate_gets_the_stored_result() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    let fixture = Fixture::start(&slave.url(), PLC_CONFIG);
    fixture.gateway.wait_until_connected();
    let pulse = json!([{ "speed": 1 }, { "speed": 0 }]);
    let mut command = make_command("pulse", pulse, Duration::from_secs(3));
    command["pause"] = "3s".into();
    assert_eq!(fixture.send_command(&command)["status"], "ok");
    assert_eq!(fixture.send_command(&command)["status"], "ok");
    assert_eq!(slave.list_write_pdus(), ["0600010001", "0600010000"]);
}
