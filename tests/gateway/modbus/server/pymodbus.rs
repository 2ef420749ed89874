//! A pymodbus client reads from and writes to a pymodbus slave, through the gateway.

use std::process::Command;

use super::format_config;
use crate::modbus::pymodbus::{ORDERS, spawn_pymodbus};
use crate::support::{Gateway, ModbusClient, reserve_port, wait_until};

const DEVICE: &str = r#"
    devices.plc.interval = "100ms"
    devices.plc.points = [
      { name = "f32", table = "input", address = 0, type = "f32" },
      { name = "i32", table = "input", address = 2, type = "i32" },
      { name = "f64", table = "input", address = 4, type = "f64" },
      { name = "door", table = "discrete", address = 1 },
      { name = "lamp", table = "coil", address = 3, write = true },
      { name = "horn", table = "coil", address = 4, write = true },
      { name = "start", address = 0, type = "bool", bit = 1, write = true },
      { name = "limit", address = 1, write = { max = 100 } },
      { name = "speed", address = 2, type = "i16", scale = 0.1, write = true },
      { name = "total", address = 4, type = "u64", order = "CDAB", write = true },
      { name = "label", address = 8, type = "string", registers = 4, write = true },
    ]"#;

const OTHER_POINTS: &str = r#"
    { source = "bus/plc/door", table = "discrete", address = 9 },
    { source = "bus/plc/lamp", table = "coil", address = 0, write = true },
    { source = "bus/plc/horn", table = "coil", address = 1, write = true },
    { source = "bus/plc/speed", address = 0, type = "f32", write = true },
    { source = "bus/plc/total", address = 2, type = "u64", write = true },
    { source = "bus/plc/label", address = 6, type = "string", registers = 4, write = true },
    { source = "bus/plc/limit", address = 10, write = true },
    { source = "bus/plc/start", address = 11, bit = 3, write = true },
    { source = "bus/plc/limit", address = 12 },"#;

#[test]
fn pymodbus_reads_every_table_and_order_and_writes_with_every_function() {
    let (directory, slave_port, port) =
        (tempfile::tempdir().unwrap(), reserve_port(), reserve_port());
    let mut slave = spawn_pymodbus("tcp", &slave_port.to_string(), directory.path());
    slave.wait_for_port(slave_port);
    let input_points = ORDERS.iter().zip((0..).step_by(10)).flat_map(|(order, base)| {
        [("f32", "f32", 0, 1), ("i32", "i32", 2, 1), ("f64", "f64", 4, 1), ("f32", "i16", 8, 10)].map(|(name, point_type, offset, divisor)| {
            let address = base + offset;
            format!("{{ source = 'bus/plc/{name}', table = 'input', address = {address}, type = '{point_type}', order = '{order}', divisor = {divisor} }},\n")
        })
    });
    let points = format!(
        "points = [{}{OTHER_POINTS}]",
        input_points.collect::<String>()
    );
    let url = format!("tcp://127.0.0.1:{slave_port}");
    let _gateway = Gateway::start_connected(&format_config(&url, DEVICE, port, &points));
    let mut client = ModbusClient::connect(port);
    wait_until("the first poll", || client.read_registers(4, 0, 2).is_ok());

    let output = Command::new("/usr/bin/python3")
        .args(["-c", include_str!("pymodbus_client.py"), &port.to_string()])
        .output()
        .unwrap();
    assert!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );

    // The slave has each value in the source's own encoding.
    let mut slave_client = ModbusClient::connect(slave_port);
    assert_eq!(
        slave_client.exchange_hex("03 0000 000C"),
        "0318 00F2 002A FFBC 0000 FFFE FFFF FFFF FFFF 7075 6D70 2037 0000".replace(' ', "")
    );
    assert_eq!(slave_client.exchange_hex("01 0000 0008"), "010118");
}
