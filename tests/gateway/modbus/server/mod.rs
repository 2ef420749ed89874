//! Tests of the Modbus TCP server.

mod config;
mod connections;
mod pymodbus;
mod reads;
mod writes;

use super::mock_slave::{Framing, MockSlave};
use crate::support::{Gateway, ModbusClient, reserve_port, wait_until};

/// A gateway with the input `bus`, which polls a mock slave, and the server `hmi`.
struct Fixture {
    gateway: Gateway,
    slave: MockSlave,
    port: u16,
}

impl Fixture {
    /// `input_keys` and `server_keys` are TOML for the two sections.
    fn start(input_keys: &str, server_keys: &str) -> Self {
        let (slave, port) = (
            MockSlave::start_without_faults(Framing::Tcp),
            reserve_port(),
        );
        let gateway =
            Gateway::start_connected(&format_config(&slave.url(), input_keys, port, server_keys));
        Self {
            gateway,
            slave,
            port,
        }
    }

    fn connect(&self) -> ModbusClient {
        ModbusClient::connect(self.port)
    }

    fn apply_config(&self, input_keys: &str, server_keys: &str) {
        let config = format_config(&self.slave.url(), input_keys, self.port, server_keys);
        self.gateway.write_config(&config);
        let response = self.gateway.call_api("POST", "/api/v1/config/reload", "");
        assert_eq!(response.status, 200, "{}", response.body);
    }
}

fn format_config(url: &str, input_keys: &str, port: u16, server_keys: &str) -> String {
    format!(
        "[inputs.bus]\ntype = 'modbus'\nurl = '{url}'\nreconnect_delay = '50ms'\n{input_keys}\n\
         [servers.hmi]\ntype = 'modbus'\nlisten = '127.0.0.1:{port}'\n{server_keys}\n"
    )
}

/// Repeats `request` until its response is `expected`. Both are PDUs in hex.
#[track_caller]
fn wait_for_response(client: &mut ModbusClient, request: &str, expected: &str) {
    wait_until(&format!("{expected} in response to {request}"), || {
        client.exchange_hex(request) == expected.replace(' ', "")
    });
}

#[track_caller]
fn assert_responses(client: &mut ModbusClient, cases: &[(&str, &str)]) {
    for (request, expected) in cases {
        assert_eq!(
            client.exchange_hex(request),
            expected.replace(' ', ""),
            "{request}"
        );
    }
}
