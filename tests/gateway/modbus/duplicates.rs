//! Commands that reuse an id.

use std::fs;

use serde_json::{Value, json};

use super::Fixture;
use super::mock_slave::{Framing, MockSlave};

const PLC_CONFIG: &str =
    r#"devices.plc.points = [{ name = "limit", address = 1, divisor = 10, write = true }]"#;

/// The journal that version 0.1.0 writes for the command `old`, answered `ok`, and for the
/// command `cut`, which a crash interrupted.
const FORMAT_1_JOURNAL: &str = include_str!("format-1.commands");

fn send_limit(fixture: &Fixture, id: &str, limit: Value) -> Value {
    fixture.send_command(json!({ "id": id, "device": "plc", "set": { "limit": limit } }))
}

fn restart_gateway(fixture: &mut Fixture) {
    fixture.gateway.kill();
    fixture.gateway.launch();
    fixture.gateway.wait_until_connected();
}

#[test]
fn a_different_command_with_a_used_id_is_refused_also_after_a_restart() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    let mut fixture = Fixture::start(&slave.url(), PLC_CONFIG);
    assert_eq!(send_limit(&fixture, "a", json!(4.5))["status"], "ok");
    assert_eq!(send_limit(&fixture, "b", json!(3))["status"], "ok");
    for _ in 0..2 {
        let reply = send_limit(&fixture, "a", json!(7));
        assert_eq!(reply["status"], "refused", "{reply}");
        assert!(reply["error"].as_str().unwrap().contains("use a new id"));

        // Key order, number format and `expires` do not make a command different.
        let retry =
            r#"{"set":{"limit":45e-1},"expires":"2099-01-01T00:00:00Z","device":"plc","id":"a"}"#;
        assert_eq!(fixture.send_command(retry)["status"], "ok");
        assert_eq!(send_limit(&fixture, "b", json!(3.0))["status"], "ok");
        restart_gateway(&mut fixture);
    }
    assert_eq!(slave.list_write_pdus(), ["060001002D", "060001001E"]);
}

#[test]
fn ids_in_a_format_1_journal_keep_their_results() {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    let mut fixture = Fixture::start(&slave.url(), PLC_CONFIG);
    fixture.gateway.kill();
    let directory = fixture.gateway.get_data_dir().join("modbus");
    fs::create_dir_all(&directory).unwrap();
    for name in ["bus.commands", "bus.commands.spare"] {
        fs::write(directory.join(name), FORMAT_1_JOURNAL).unwrap();
    }
    restart_gateway(&mut fixture);
    let statuses =
        ["old", "cut", "new"].map(|id| send_limit(&fixture, id, json!(1))["status"].take());
    assert_eq!(statuses, ["ok", "unknown", "ok"]);
    assert_eq!(slave.list_write_pdus(), ["060001000A"]);
    assert!(!fixture.gateway.read_log().contains("is damaged"));
}
