//! A TCP proxy that injects network faults.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use super::reserve_port;

pub(crate) struct Proxy {
    pub port: u16,
    shared: Arc<Shared>,
}

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    bytes_to_server: AtomicU64,
    connection_count: AtomicU64,
    is_upload_throttled: AtomicBool,
    /// Bytes per second from the server to the client; 0 is unlimited.
    download_rate: AtomicU64,
    bytes_to_client: AtomicU64,
    is_closed: AtomicBool,
}

#[derive(Default)]
struct State {
    is_refusing: bool,
    is_discarding: bool,
    connections: Vec<Arc<Connection>>,
}

/// Once a direction has discarded bytes it discards all later ones, because a TCP stream cannot
/// have gaps.
struct Connection {
    sockets: [TcpStream; 2],
    is_discarding: [AtomicBool; 2],
}

const CLIENT: usize = 0;
const SERVER: usize = 1;

impl Proxy {
    pub(crate) fn start(server_port: u16) -> Self {
        let port = reserve_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let shared = Arc::new(Shared::default());
        let acceptor_state = shared.clone();
        thread::spawn(move || {
            let clients = listener.incoming().flatten();
            for client in clients.take_while(|_| !acceptor_state.is_closed.load(SeqCst)) {
                acceptor_state.accept_connection(client, server_port);
            }
        });
        Self { port, shared }
    }

    /// Closes every open connection.
    pub(crate) fn reset_connections(&self) {
        for connection in self.shared.state.lock().unwrap().connections.drain(..) {
            for socket in &connection.sockets {
                let _ = socket.shutdown(Shutdown::Both);
            }
        }
    }

    /// Closes every open connection, and closes new ones on accept until `restore`.
    pub(crate) fn refuse_connections(&self) {
        self.shared.state.lock().unwrap().is_refusing = true;
        self.reset_connections();
    }

    /// Discards all traffic without sending a FIN. Only connections opened after `restore` work.
    pub(crate) fn discard_traffic(&self) {
        self.shared.state.lock().unwrap().is_discarding = true;
        self.discard_traffic_to(CLIENT);
        self.discard_traffic_to(SERVER);
    }

    /// Discards server-to-client traffic on the open connections.
    pub(crate) fn discard_responses(&self) {
        self.discard_traffic_to(CLIENT);
    }

    /// Discards client-to-server traffic on the open connections.
    pub(crate) fn discard_requests(&self) {
        self.discard_traffic_to(SERVER);
    }

    /// Limits client-to-server traffic to 32 KiB/s until `restore`.
    pub(crate) fn throttle_upload(&self) {
        self.shared.is_upload_throttled.store(true, SeqCst);
    }

    /// Limits each connection to `bytes_per_second` from the server; 0 removes the limit.
    pub(crate) fn limit_download_rate(&self, bytes_per_second: u64) {
        self.shared.download_rate.store(bytes_per_second, SeqCst);
    }

    pub(crate) fn count_bytes_to_client(&self) -> u64 {
        self.shared.bytes_to_client.load(SeqCst)
    }

    pub(crate) fn restore(&self) {
        self.shared.is_upload_throttled.store(false, SeqCst);
        let mut state = self.shared.state.lock().unwrap();
        (state.is_refusing, state.is_discarding) = (false, false);
    }

    /// Returns the number of bytes read from clients, including discarded bytes.
    pub(crate) fn count_bytes_to_server(&self) -> u64 {
        self.shared.bytes_to_server.load(SeqCst)
    }

    /// Returns the number of connection attempts.
    pub(crate) fn count_connections(&self) -> u64 {
        self.shared.connection_count.load(SeqCst)
    }

    fn discard_traffic_to(&self, sink_index: usize) {
        for connection in &self.shared.state.lock().unwrap().connections {
            connection.is_discarding[sink_index].store(true, SeqCst);
        }
    }
}

impl Shared {
    fn accept_connection(self: &Arc<Self>, client: TcpStream, server_port: u16) {
        self.connection_count.fetch_add(1, SeqCst);
        let mut state = self.state.lock().unwrap();
        if state.is_refusing {
            return;
        }
        let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) else {
            return;
        };
        let connection = Arc::new(Connection {
            sockets: [client, server],
            is_discarding: [state.is_discarding.into(), state.is_discarding.into()],
        });
        state.connections.retain(|open| Arc::strong_count(open) > 1);
        state.connections.push(connection.clone());
        for sink_index in [CLIENT, SERVER] {
            let (shared, connection) = (self.clone(), connection.clone());
            thread::spawn(move || shared.forward_bytes(&connection, sink_index));
        }
    }

    fn forward_bytes(&self, connection: &Connection, sink_index: usize) {
        let (mut source, mut sink) = (
            &connection.sockets[1 - sink_index],
            &connection.sockets[sink_index],
        );
        let is_discarding = || connection.is_discarding[sink_index].load(SeqCst);
        let _ = sink.set_nodelay(true);
        let mut chunk = [0; 16 * 1024];
        while let Ok(count @ 1..) = source.read(&mut chunk) {
            if sink_index == SERVER {
                self.bytes_to_server.fetch_add(count as u64, SeqCst);
                if self.is_upload_throttled.load(SeqCst) {
                    thread::sleep(std::time::Duration::from_millis(500));
                }
            }
            if sink_index == CLIENT {
                self.bytes_to_client.fetch_add(count as u64, SeqCst);
                let rate = self.download_rate.load(SeqCst);
                if let Some(micros) = (count as u64 * 1_000_000).checked_div(rate) {
                    thread::sleep(std::time::Duration::from_micros(micros));
                }
            }
            if !is_discarding() && sink.write_all(&chunk[..count]).is_err() {
                break;
            }
        }
        if !is_discarding() {
            let _ = sink.shutdown(Shutdown::Both);
        }
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.is_closed.store(true, SeqCst);
        self.refuse_connections();
        // Wakes the accepting thread.
        let _ = TcpStream::connect(("127.0.0.1", self.port));
    }
}
