//! Blocks, conversions, and the exceptions for values that are not good and current.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use super::{Fixture, assert_responses, format_config, wait_for_response};
use crate::modbus::mock_slave::{Action, Framing, MockSlave};
use crate::support::{Gateway, ModbusClient, reserve_port, start_register_server, wait_until};

#[test]
fn a_block_may_span_gaps_and_may_not_split_a_value_or_leave_the_map() {
    // Each of the slave's registers holds its own address.
    let fixture = Fixture::start(
        r#"devices.plc.points = [
          { name = "one", address = 1 },
          { name = "mode", address = 2, labels = { 2 = "auto" } },
          { name = "on", address = 3, type = "bool" },
          { name = "large", address = 300 },
        ]"#,
        r#"points = [
          { source = "bus/plc/large", address = 10, type = "f32" },
          { source = "bus/plc/mode", address = 14 },
          { source = "bus/plc/mode", address = 15, labels = { 7 = "auto" } },
          { source = "bus/plc/mode", address = 16, type = "string", registers = 3 },
          { source = "bus/plc/on", address = 19, bit = 15 },
          { source = "bus/plc/mode", address = 19, bit = 4, bits = 4 },
          { source = "bus/plc/one", table = "coil", address = 18 },
          { source = "bus/plc/on", table = "input", address = 65534, type = "i32", order = "CDAB" },
        ]"#,
    );
    let client = &mut fixture.connect();
    wait_for_response(
        client,
        "03 000A 000A",
        "03 14 4396 0000 0000 0000 0002 0007 6175 746F 0000 8020",
    );
    assert_responses(
        client,
        &[
            ("03 000C 0003", "03 06 0000 0000 0002"),
            ("01 0010 0010", "01 02 0400"),
            ("04 FFFE 0002", "04 04 0001 0000"),
            // Only a gap, an empty table, and beyond either end of the map.
            ("03 000C 0002", "83 02"),
            ("02 0000 0001", "82 02"),
            ("03 0009 0003", "83 02"),
            ("03 0013 0002", "83 02"),
            ("01 0010 0011", "81 02"),
            ("04 FFFE 0003", "84 02"),
            // Part of a value.
            ("03 000A 0001", "83 02"),
            ("03 000B 0004", "83 02"),
            ("03 000E 0003", "83 02"),
        ],
    );
    fixture.gateway.wait_for_error(
        "/servers/hmi",
        "part of `bus/plc/mode`, at addresses 16 to 18",
    );
}

#[test]
fn a_value_that_is_not_good_and_current_is_an_exception() {
    let fixture = Fixture::start(
        r#"
        timeout = "200ms"
        devices.plc = { interval = "50ms", points = [{ name = "level", address = 7, type = "i16", invalid = [0x8000] }] }
        devices.slow = { unit = 2, interval = "1h", points = [{ name = "level", address = 9 }] }
        devices.off = { unit = 3, enabled = false, points = [{ name = "level", address = 9 }] }
        "#,
        r#"points = [
          { source = "bus/plc/level", address = 0, scale = 0.1 },
          { source = "bus/plc/level", table = "coil", address = 0 },
          { source = "bus/slow/level", address = 1, max_age = "1ms" },
          { source = "bus/slow/level", address = 2 },
          { source = "bus/off/level", address = 3 },
        ]"#,
    );
    let client = &mut fixture.connect();
    wait_for_response(client, "03 0002 0001", "03 02 0009");
    wait_for_response(client, "03 0001 0001", "83 0B");
    assert_responses(client, &[("03 0002 0002", "83 0A")]);
    // Above and below the range of the type, and the sentinel.
    for word in [6554, 0xffff, 0x8000] {
        fixture.slave.set_registers(7, &[6553]);
        wait_for_response(client, "03 0000 0001", "03 02 FFFA");
        assert_responses(client, &[("01 0000 0001", "81 04")]);
        fixture.slave.set_registers(7, &[word]);
        wait_for_response(client, "03 0000 0001", "83 04");
    }
    fixture.slave.set_registers(7, &[1]);
    wait_for_response(client, "03 0000 0001", "03 02 000A");
    fixture.slave.set_script(|_| Action::DropReply);
    wait_for_response(client, "03 0000 0001", "83 0B");
    fixture.slave.set_script(|_| Action::Reply);
    wait_for_response(client, "03 0000 0001", "03 02 000A");
}

#[test]
fn a_point_that_has_not_been_read_is_an_exception() {
    let (slave, port) = (
        MockSlave::start(Framing::Tcp, |_| Action::DropReply),
        reserve_port(),
    );
    let device = "timeout = '30s'\ndevices.plc.points = [{ name = 'level', address = 7 }]";
    let points = "points = [{ source = 'bus/plc/level', address = 0 }]";
    let gateway = Gateway::start(&format_config(&slave.url(), device, port, points));
    gateway.wait_for_value("/servers/hmi/connected", true);
    assert_responses(
        &mut ModbusClient::connect(port),
        &[("03 0000 0001", "83 0B")],
    );
}

#[test]
fn the_points_of_a_device_come_from_one_poll() {
    let poll_count = AtomicU16::new(0);
    let slave_port = start_register_server(move |_, address| {
        Some(poll_count.fetch_add((address == 119).into(), Relaxed))
    });
    let format_points = |key: &str| {
        let points =
            (0..60).map(|n| format!("{{ {key}p{n}', address = {}, type = 'u32' }},", 2 * n));
        format!("points = [{}]", points.collect::<String>())
    };
    let (url, port) = (format!("tcp://127.0.0.1:{slave_port}"), reserve_port());
    let device = format!(
        "[inputs.bus.devices.plc]\ninterval = '10ms'\n{}",
        format_points("name = '")
    );
    let _gateway = Gateway::start_connected(&format_config(
        &url,
        &device,
        port,
        &format_points("source = 'bus/plc/"),
    ));
    let (mut client, mut polls) = (ModbusClient::connect(port), BTreeSet::new());
    wait_until("100 polls", || {
        let blocks = (0..200).filter_map(|_| client.read_registers(3, 0, 120).ok());
        for words in blocks {
            assert_eq!(words, [words[0]; 120]);
            polls.insert(words[0]);
        }
        polls.len() >= 100
    });
}

#[test]
fn a_connection_follows_a_change_of_its_source() {
    let server_keys = "points = [{ source = 'bus/plc/level', address = 0 }]";
    let fixture = Fixture::start(
        "devices.plc.points = [{ name = 'level', address = 7 }]",
        server_keys,
    );
    let client = &mut fixture.connect();
    wait_for_response(client, "03 0000 0001", "03 02 0007");
    let points =
        "devices.plc.points = [{ name = 'new', address = 8 }, { name = 'level', address = 9 }]";
    fixture.apply_config(&format!("enabled = false\n{points}"), server_keys);
    assert_responses(client, &[("03 0000 0001", "83 0A")]);
    fixture.apply_config(points, server_keys);
    wait_for_response(client, "03 0000 0001", "03 02 0009");
}
