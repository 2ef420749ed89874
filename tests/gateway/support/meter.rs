//! The simulated Modbus meter.

use std::time::Duration;

use tagferry::connectors::modbus::simulator;

use super::reserve_port;

/// Starts a simulator that runs until the test process exits. Returns the config of an input `bus`
/// that polls it.
pub(crate) fn start_meter() -> String {
    let address = ([127, 0, 0, 1], reserve_port()).into();
    let socket = std::net::TcpListener::bind(address).unwrap();
    socket.set_nonblocking(true).unwrap();
    std::thread::spawn(move || {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build();
        let server_future =
            async { simulator::serve_meter(tokio::net::TcpListener::from_std(socket)?).await };
        runtime.unwrap().block_on(server_future)
    });
    simulator::format_input_config("bus", address, Duration::from_millis(50))
}
