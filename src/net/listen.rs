//! Listening sockets.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::net::TcpSocket;

/// Without free file descriptors, `accept` fails immediately, so retries need a delay.
pub(crate) const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
#[error(
    r#"`{text}` is not an IP address and a port, such as "127.0.0.1:{port}" or "0.0.0.0:{port}""#
)]
pub(crate) struct InvalidListenAddress {
    text: String,
    port: u16,
}

/// `example_port` appears only in the error message.
pub(crate) fn parse_listen_address(
    text: &str,
    example_port: u16,
) -> Result<SocketAddr, InvalidListenAddress> {
    let text = text.trim();
    match text.strip_prefix("localhost:") {
        Some(port) => port
            .parse()
            .ok()
            .map(|port| (Ipv4Addr::LOCALHOST, port).into()),
        None => text.parse().ok(),
    }
    .ok_or_else(|| InvalidListenAddress {
        text: text.into(),
        port: example_port,
    })
}

pub(crate) fn bind_socket(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()
    } else {
        TcpSocket::new_v6()
    }?;
    socket.set_reuseaddr(true)?;
    // Accepted sockets inherit this. It detects a dead client whose protocol has no keep-alive.
    socket.set_keepalive(true)?;
    socket.bind(address)?;
    Ok(socket)
}
