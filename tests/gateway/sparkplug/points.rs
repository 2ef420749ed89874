//! Devices of a point input: the catalog, quality, health and writes.

use serde_json::{Value, json};

use super::host::{Host, find_metric, send_command};
use crate::modbus::mock_slave::{Framing, MockSlave};
use crate::support::{Gateway, Mosquitto, MqttClient, Proxy, reserve_port, wait_until};

const DCMD_TOPIC: &str = "spBv1.0/plant/DCMD/gw/pump";

fn format_input(name: &str, port: u16) -> String {
    format!(
        r#"
        [inputs.{name}]
        type = "modbus"
        url = "tcp://127.0.0.1:{port}"
        reconnect_delay = "50ms"
        max_reconnect_delay = "100ms"
        devices.pump.interval = "100ms"
        devices.pump.points = [
          {{ name = "flow", address = 0, type = "f32", units = "m³/h" }},
          {{ name = "speed", address = 2, type = "i16", write = {{ min = -100, max = 100 }} }},
          {{ name = "level", address = 3, invalid = [0xffff] }},
          {{ name = "reset", address = 9, poll = false, write = {{}} }},
        ]
        "#
    )
}

fn format_config(inputs: &str, route: &str, broker: &Mosquitto, settings: &str) -> String {
    format!(
        "[gateway]\nid = 'gw'\npoll_commit_delay = '50ms'\n{inputs}\n\
         [routes.all]\nto = ['scada']\n{route}\n\
         [outputs.scada]\ntype = 'sparkplug'\nurl = '{}'\ngroup_id = 'plant'\n{settings}",
        broker.url()
    )
}

fn start_slave() -> MockSlave {
    let slave = MockSlave::start_without_faults(Framing::Tcp);
    slave.set_registers(0, &[0x4366, 0x3333, (-3i16).cast_unsigned(), 7]);
    slave
}

fn start_gateway(slave_port: u16, broker: &Mosquitto, settings: &str) -> Gateway {
    let input = format_input("bus", slave_port);
    Gateway::start_connected(&format_config(&input, "from = ['bus']", broker, settings))
}

#[test]
fn a_device_has_its_catalog_in_its_birth_and_reports_quality_and_health() {
    let (broker, slave) = (Mosquitto::start(), start_slave());
    let (host, bus) = (Host::start(broker.port, None), Proxy::start(slave.port));
    let gateway = start_gateway(bus.port, &broker, "headers = false");
    let birth = host.wait_for_messages("DBIRTH", 1).remove(0);
    let describe = |name| {
        let metric = find_metric(&birth, name);
        json!([metric["type"], metric["value"], metric["properties"]])
    };
    assert_eq!(birth["device"], "pump");
    let flow_properties = json!({"engUnit": "m³/h", "readOnly": true});
    assert_eq!(
        describe("flow"),
        json!(["FLOAT", f64::from(230.2f32), flow_properties])
    );
    assert_eq!(describe("speed"), json!(["INT64", -3, {"readOnly": true}]));
    assert_eq!(
        describe("reset")[2],
        json!({"Quality": 500, "readOnly": true})
    );

    slave.set_registers(3, &[0xffff]);
    let bad = host.wait_for_update("level", |it| it["value"].is_null());
    assert_eq!(bad["properties"], json!({"Quality": 0}));
    slave.set_registers(3, &[8]);
    let recovered = host.wait_for_update("level", |it| it["value"] == 8);
    assert_eq!(recovered["properties"], json!({"Quality": 192}));

    bus.refuse_connections();
    host.wait_for_messages("DDEATH", 1);
    slave.set_registers(3, &[9]);
    bus.restore();
    host.wait_for_update("level", |it| it["value"] == 9);
    let births = host.list_messages("DBIRTH");
    assert_eq!(births.len(), 2);
    assert_eq!(find_metric(&births[1], "level")["value"], 9);
    assert_eq!(host.list_messages("NBIRTH").len(), 1);

    let input = format_input("bus", bus.port).replace("m³/h", "l/s");
    gateway.write_config(&format_config(
        &input,
        "from = ['bus']",
        &broker,
        "headers = false",
    ));
    gateway.process().send_signal(rustix::process::Signal::HUP);
    wait_until("a birth with the new unit", || {
        let birth = host.list_messages("DBIRTH").pop().unwrap();
        find_metric(&birth, "flow")["properties"]["engUnit"] == "l/s"
    });
    assert_eq!(gateway.get_counter("/dead_letters"), 0);
}

#[test]
fn devices_with_one_name_stay_apart_and_aggregates_replace_their_points() {
    let (broker, slave) = (Mosquitto::start(), start_slave());
    let host = Host::start(broker.port, None);
    let inputs = format_input("east", slave.port) + &format_input("west", slave.port);
    let route = "from = ['east', 'west']\naggregate = { window = '500ms', points.level = ['avg'] }";
    let _gateway = Gateway::start_connected(&format_config(&inputs, route, &broker, ""));
    let births = host.wait_for_messages("DBIRTH", 2);
    for id in ["east:pump", "west:pump"] {
        let birth = births.iter().find(|it| it["device"] == id).unwrap();
        assert_eq!(find_metric(birth, "level_avg")["type"], "DOUBLE");
        assert_eq!(find_metric(birth, "level"), Value::Null);
    }
    host.wait_for_update("level_avg", |it| it["value"] == 7.0);
}

fn build_write(name: &str, value: i64) -> Value {
    json!({"metrics": [{"name": name, "long_value": value.cast_unsigned()}]})
}

#[test]
fn a_command_writes_only_if_it_is_current_and_within_the_limits() {
    let (broker, slave) = (Mosquitto::start(), start_slave());
    let host = Host::start(broker.port, None);
    send_command(broker.port, DCMD_TOPIC, &build_write("speed", 1), true);
    let gateway = start_gateway(slave.port, &broker, "allow_writes = true");
    let speed = find_metric(&host.wait_for_messages("DBIRTH", 1)[0], "speed");
    assert_eq!(speed["properties"]["readOnly"], false);

    let mut stale = build_write("speed", 2);
    stale["timestamp"] = json!(speed["timestamp"].as_u64().unwrap() - 60_000);
    let null = json!({"metrics": [{"name": "speed", "is_null": true}]});
    for (command, expected_error) in [
        (build_write("speed", 101), "may not be above 100"),
        (build_write("level", 1), "level"),
        (build_write("sped", 1), "no metric `sped`"),
        (stale, "expired"),
        (null, "is null"),
    ] {
        send_command(broker.port, DCMD_TOPIC, &command, false);
        gateway.wait_for_error("/outputs/scada", expected_error);
    }
    assert!(slave.list_write_pdus().is_empty());

    let by_alias = json!({"alias": speed["alias"], "datatype": 2, "int_value": 65_486});
    send_command(
        broker.port,
        DCMD_TOPIC,
        &json!({"metrics": [by_alias]}),
        false,
    );
    host.wait_for_update("speed", |it| it["value"] == -50);
    let by_path = build_write("pump/speed", -60);
    send_command(broker.port, "spBv1.0/plant/NCMD/gw", &by_path, false);
    host.wait_for_update("speed", |it| it["value"] == -60);
    assert_eq!(slave.list_write_pdus().len(), 2);
}

#[test]
fn a_command_is_refused_by_default() {
    let (broker, slave) = (Mosquitto::start(), start_slave());
    let host = Host::start(broker.port, None);
    let gateway = start_gateway(slave.port, &broker, "");
    host.wait_for_messages("DBIRTH", 1);
    send_command(broker.port, DCMD_TOPIC, &build_write("speed", 1), false);
    gateway.wait_for_error("/outputs/scada", "`allow_writes` is false");
    assert!(slave.list_write_pdus().is_empty());
}

#[test]
fn an_alias_of_a_device_that_is_not_born_is_refused() {
    let (broker, slave) = (Mosquitto::start(), start_slave());
    let (host, bus) = (Host::start(broker.port, None), Proxy::start(slave.port));
    let gateway = start_gateway(bus.port, &broker, "allow_writes = true");
    let speed = find_metric(&host.wait_for_messages("DBIRTH", 1)[0], "speed");
    bus.refuse_connections();
    host.wait_for_messages("DDEATH", 1);
    let command = json!({"metrics": [{"alias": speed["alias"], "long_value": 1}]});
    send_command(broker.port, DCMD_TOPIC, &command, false);
    gateway.wait_for_error("/outputs/scada", "no metric with the alias");
}

#[test]
fn a_refused_command_has_an_audit_record_for_each_of_its_points() {
    let (broker, slave) = (Mosquitto::start(), start_slave());
    let host = Host::start(broker.port, None);
    let gateway = start_gateway(slave.port, &broker, "allow_writes = true");
    host.wait_for_messages("DBIRTH", 1);
    let command = json!({"metrics": [
        {"name": "sped", "long_value": 1},
        {"name": "speed", "is_null": true},
        {"name": "reset", "long_value": 1},
    ]});
    send_command(broker.port, DCMD_TOPIC, &command, false);
    let records = crate::modbus::audit::wait_for_records(&gateway, 2);
    let summary = records
        .iter()
        .map(|it| json!([it["point"], it["requested"], it["result"]]));
    assert_eq!(
        Value::from_iter(summary),
        json!([
            ["bus/pump/speed", null, "refused"],
            ["bus/pump/reset", 1, "refused"]
        ])
    );
    assert!(slave.list_write_pdus().is_empty());
}

#[test]
fn plain_json_is_not_merged_into_a_local_device_with_the_name_of_its_topic() {
    let (broker, slave, port) = (Mosquitto::start(), start_slave(), reserve_port());
    let host = Host::start(broker.port, None);
    let inputs = format_input("bus", slave.port)
        + &format!("[inputs.local]\ntype = 'mqtt-listener'\nlisten = '127.0.0.1:{port}'");
    let route = "from = ['bus', 'local']";
    let gateway = Gateway::start_connected(&format_config(&inputs, route, &broker, ""));
    gateway.wait_for_value("/inputs/local/connected", true);
    MqttClient::connect(port).publish("pump", r#"{"level":99}"#);
    host.wait_for_update("level", |it| it["value"] == 99.0);
    host.wait_for_update("level", |it| it["value"] == 7.0);
    for message in host.list_messages("DDATA") {
        let is_received = find_metric(&message, "level")["value"] == 99.0;
        assert_eq!(
            message["device"],
            if is_received { "local:pump" } else { "pump" }
        );
    }
}

#[test]
fn unchanged_points_are_born_with_their_values_after_the_output_is_reconfigured() {
    let (broker, slave) = (Mosquitto::start(), start_slave());
    let host = Host::start(broker.port, None);
    let input = format_input("bus", slave.port) + "devices.pump.report = 'on_change'";
    let format_with_group = |group| {
        format_config(&input, "from = ['bus']", &broker, "replay_window = '0s'")
            .replace("plant", group)
    };
    let gateway = Gateway::start_connected(&format_with_group("plant"));
    host.wait_for_update("level", |it| it["value"] == 7);
    gateway.wait_for_value("/outputs/scada/queued", 0);
    gateway.write_config(&format_with_group("site"));
    gateway.process().send_signal(rustix::process::Signal::HUP);
    let birth = host.wait_for_messages("DBIRTH", 2).remove(1);
    assert_eq!(birth["topic"], "spBv1.0/site/DBIRTH/gw/pump");
    assert_eq!(find_metric(&birth, "level")["value"], 7);
    assert_eq!(find_metric(&birth, "speed")["value"], -3);
}
