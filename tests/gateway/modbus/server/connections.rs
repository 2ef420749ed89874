//! Malformed requests, the allow list, the limits on connections, and the status.

use std::io::Write;
use std::net::TcpListener;
use std::time::Duration;

use super::{Fixture, assert_responses, format_config, wait_for_response};
use crate::support::{Gateway, ModbusClient, reserve_port, wait_until};

const DEVICE: &str = "devices.plc.points = [{ name = 'level', address = 7 }]";
const POINTS: &str = "points = [{ source = 'bus/plc/level', address = 0 }, { source = 'bus/plc/level', address = 124 }]";

#[track_caller]
fn wait_for_level(client: &mut ModbusClient) {
    wait_for_response(client, "03 0000 0001", "03 02 0007");
}

#[test]
fn a_malformed_request_gets_an_exception_and_an_invalid_header_closes_the_connection() {
    let fixture = Fixture::start(DEVICE, POINTS);
    let client = &mut fixture.connect();
    assert_responses(
        client,
        &[
            ("0F 0000 0100 01 FF", "8F 03"),
            ("10 0000 8001 02 0000", "90 03"),
            ("10 0000 0000 00", "90 03"),
            ("05 0000 1234", "85 03"),
            ("03 0000 0000", "83 03"),
            ("03 0000 007E", "83 03"),
            ("01 0000 07D1", "81 03"),
            ("03 0000", "83 03"),
            ("03", "83 03"),
            ("17 0000 0001 0000 8001 02 0000", "97 01"),
            ("2B 0E 01 00", "AB 01"),
        ],
    );
    // An RTU frame, another protocol id, and lengths that are too short and too long.
    for frame in [
        "010300000001840A",
        "000100010006010300000001",
        "00010000000101",
        "00010000FFFF01",
    ] {
        let mut other = fixture.connect();
        other
            .socket
            .write_all(&hex::decode(frame).unwrap())
            .unwrap();
        other.wait_until_closed();
    }
    fixture
        .gateway
        .wait_for_error("/servers/hmi", "not RTU over TCP");
    assert_eq!(
        fixture.gateway.get_counter("/servers/hmi/failed_requests"),
        11
    );
    wait_for_level(client);
    assert_eq!(fixture.gateway.get_counter("/servers/hmi/restarts"), 0);
}

#[test]
fn only_an_allowed_address_is_served() {
    let fixture = Fixture::start(
        DEVICE,
        &format!("allow = ['192.0.2.0/24', '127.0.0.2']\n{POINTS}"),
    );
    fixture.connect().wait_until_closed();
    fixture
        .gateway
        .wait_for_error("/servers/hmi", "127.0.0.1, which is not in `allow`");
    fixture.apply_config(DEVICE, &format!("allow = ['127.0.0.0/8']\n{POINTS}"));
    fixture.gateway.wait_until_connected();
    wait_for_level(&mut fixture.connect());
    let metrics = fixture.gateway.call_api("GET", "/metrics", "").body;
    assert!(
        metrics.contains("tagferry_server_refused_connections_total{server=\"hmi\"} 1\n"),
        "{metrics}"
    );
}

#[test]
fn at_the_limit_a_new_client_replaces_the_one_that_is_idle_longest() {
    let fixture = Fixture::start(DEVICE, &format!("max_clients = 2\n{POINTS}"));
    let (mut active, mut abandoned) = (fixture.connect(), fixture.connect());
    wait_for_level(&mut abandoned);
    wait_for_level(&mut active);
    let mut reconnected = fixture.connect();
    wait_for_level(&mut reconnected);
    abandoned.wait_until_closed();
    wait_for_level(&mut active);
    assert_eq!(
        fixture
            .gateway
            .get_counter("/servers/hmi/evicted_connections"),
        1
    );
    assert_eq!(fixture.gateway.get_counter("/servers/hmi/clients"), 2);
    drop(reconnected);
    fixture.gateway.wait_for_value("/servers/hmi/clients", 1);
}

#[test]
fn a_connection_without_a_complete_request_is_closed() {
    let fixture = Fixture::start(DEVICE, &format!("idle_timeout = '300ms'\n{POINTS}"));
    let (mut silent, mut incomplete) = (fixture.connect(), fixture.connect());
    incomplete.socket.write_all(&[0, 1, 0, 0, 0, 6, 1]).unwrap();
    silent.wait_until_closed();
    incomplete.wait_until_closed();
    fixture.gateway.wait_for_value("/servers/hmi/clients", 0);
}

#[test]
fn a_client_that_reads_no_response_blocks_neither_other_clients_nor_a_stop() {
    let mut fixture = Fixture::start(DEVICE, POINTS);
    let (mut stalled, mut other) = (fixture.connect(), fixture.connect());
    wait_for_level(&mut other);
    let requests = ModbusClient::encode_frame(1, &[3, 0, 0, 0, 125]).repeat(10_000);
    stalled
        .socket
        .set_write_timeout(Some(Duration::from_millis(200)))
        .unwrap();
    wait_until("full socket buffers", || {
        stalled.socket.write_all(&requests).is_err()
    });
    wait_for_level(&mut other);
    assert_eq!(fixture.gateway.get_counter("/servers/hmi/clients"), 2);
    fixture.gateway.stop();
    other.wait_until_closed();
}

#[test]
fn a_port_in_use_raises_an_alarm_until_it_is_free() {
    let port = reserve_port();
    let occupant = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let url = format!("tcp://127.0.0.1:{}", reserve_port());
    let keys = format!("reconnect_delay = '50ms'\nmax_reconnect_delay = '200ms'\n{POINTS}");
    let gateway = Gateway::start(&format_config(&url, DEVICE, port, &keys));
    gateway.wait_for_alarm("servers.hmi", "disconnected", true);
    let output = gateway.build_command(&["status"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(
        text.contains("SERVER") && text.contains("cannot listen on"),
        "{text}"
    );
    drop(occupant);
    gateway.wait_for_alarm("servers.hmi", "disconnected", false);
    // The source is unreachable.
    assert_responses(
        &mut ModbusClient::connect(port),
        &[("03 0000 0001", "83 0B")],
    );
}
