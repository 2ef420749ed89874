//! Tests of the `dial_in.allow` address list.

use std::io::Read;
use std::net::TcpStream;

use super::Fixture;
use super::mock_slave::{Framing, MockSlave};
use crate::support::{TEST_TIMEOUT, reserve_port, wait_for};

#[test]
fn only_a_connection_from_an_allowed_address_is_polled() {
    let start_and_connect = |allowed: &str| {
        let port = reserve_port();
        let keys = format!(
            "dial_in.allow = ['{allowed}']\n\
             devices.meter = {{ interval = '50ms', points = [{{ name = 'a', address = 7 }}] }}"
        );
        let fixture = Fixture::start(&format!("rtu+tcp://127.0.0.1:{port}"), &keys);
        let connect = || TcpStream::connect(("127.0.0.1", port)).ok();
        (fixture, wait_for("the listener", connect))
    };
    let (_fixture, mut rejected_socket) = start_and_connect("127.0.0.2");
    rejected_socket
        .set_read_timeout(Some(TEST_TIMEOUT))
        .unwrap();
    assert_eq!(rejected_socket.read(&mut [0]).unwrap(), 0);

    let (fixture, converter) = start_and_connect("127.0.0.1");
    MockSlave::start_without_faults(Framing::Rtu).attach_socket(converter);
    fixture.wait_for_latest_value("meter", "/values/a", 7);
}
