//! The accept loop, and the request loop of each connection.

use std::cell::RefCell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use futures_util::StreamExt;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::codec::FramedRead;

use super::ModbusServer;
use super::clients::{Activity, Client, ClientTable};
use super::frame::{MAX_FRAME_BYTES, RequestFrame, create_frame_decoder};
use super::service::Service;
use super::write::Writer;
use crate::connector::{ConnectorError, ServerContext};
use crate::model::WriteOrigin;
use crate::net::{ACCEPT_RETRY_DELAY, bind_socket};
use crate::util::clock;

const LISTEN_BACKLOG: u32 = 256;
/// Limits the kernel's buffers for a client that does not read its responses.
const SOCKET_BUFFER_BYTES: u32 = 16 * 1024;

/// The state of one run.
struct ListenerState {
    server: ModbusServer,
    context: ServerContext,
    /// Replaced at each config change.
    service: RefCell<Rc<Service>>,
    clients: RefCell<ClientTable>,
}

pub(super) async fn accept_connections(
    server: &ModbusServer,
    context: ServerContext,
) -> Result<(), ConnectorError> {
    let listener = open_listener(server.address)?;
    let mut snapshots = context.gateway_context.config_snapshot.subscribe();
    let service = Service::new(server.map.clone(), &snapshots.borrow_and_update().points);
    let state = Rc::new(ListenerState {
        server: server.clone(),
        context,
        service: RefCell::new(Rc::new(service)),
        clients: RefCell::default(),
    });
    let ServerContext { reporter, stop, .. } = &state.context;
    state.report_client_count();
    reporter.set_connected();
    let mut tasks = JoinSet::new();
    let accepting = async {
        loop {
            tokio::select! {
                biased;
                Ok(()) = snapshots.changed() => {
                    let service = Service::new(server.map.clone(), &snapshots.borrow_and_update().points);
                    state.service.replace(Rc::new(service));
                }
                Some(_) = tasks.join_next() => {}
                accepted = listener.accept() => match accepted {
                    Ok((stream, address)) => {
                        if let Some(client) = state.admit_client(address) {
                            tasks.spawn_local(handle_connection(state.clone(), stream, client));
                        }
                    }
                    Err(error) => {
                        reporter.report_error(format!("cannot accept a client: {error}"));
                        tokio::time::sleep(ACCEPT_RETRY_DELAY).await;
                    }
                },
            }
            // A flood of connections must not starve the clients' tasks.
            tokio::task::yield_now().await;
        }
    };
    stop.run_until_cancelled(reporter.wait_with_heartbeat(accepting))
        .await;
    drop(listener);
    // A write that is in progress still gets its response.
    while tasks.join_next().await.is_some() {}
    Ok(())
}

fn open_listener(address: SocketAddr) -> Result<TcpListener, ConnectorError> {
    let listener = bind_socket(address).and_then(|socket| {
        socket.set_send_buffer_size(SOCKET_BUFFER_BYTES)?;
        socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES)?;
        socket.listen(LISTEN_BACKLOG)
    });
    listener.map_err(|error| {
        let hint = match error.kind() {
            io::ErrorKind::PermissionDenied => "a port below 1024 needs CAP_NET_BIND_SERVICE",
            _ => "check `listen`",
        };
        ConnectorError::local(format!("cannot listen on {address}: {error}; {hint}"))
    })
}

async fn handle_connection(state: Rc<ListenerState>, stream: TcpStream, client: Rc<Client>) {
    let serving = state.serve_requests(stream, &client);
    if let Some(Err(error)) = client.eviction.run_until_cancelled(serving).await {
        tracing::debug!(client = %client.address, %error, "closed a connection");
        if error.kind() == io::ErrorKind::InvalidData {
            state.context.reporter.report_error(format!(
                "closed the connection from {}, which sent an invalid MBAP header; set the client \
                 to Modbus TCP, not RTU over TCP",
                client.address.ip()
            ));
        }
    }
    state.clients.borrow_mut().remove_client(&client);
    state.report_client_count();
}

impl ListenerState {
    /// Returns `None` if `address` is not allowed.
    fn admit_client(&self, address: SocketAddr) -> Option<Rc<Client>> {
        let ServerContext {
            reporter, counters, ..
        } = &self.context;
        let (host, networks) = (address.ip().to_canonical(), &self.server.allowed_networks);
        if !networks.is_empty() && !networks.iter().any(|network| network.contains(host)) {
            counters.refused_connection_count.fetch_add(1, Relaxed);
            reporter.report_error(format!(
                "refused a connection from {host}, which is not in `allow`"
            ));
            return None;
        }
        let (address, max_clients) = ((host, address.port()).into(), self.server.max_clients);
        let (client, evicted) = self.clients.borrow_mut().add_client(address, max_clients);
        if let Some(evicted) = evicted {
            counters.evicted_connection_count.fetch_add(1, Relaxed);
            reporter.report_error(format!(
                "closed a connection from {} to admit {host}, because `max_clients` is {max_clients}",
                evicted.address.ip()
            ));
        }
        self.report_client_count();
        Some(client)
    }

    fn report_client_count(&self) {
        let client_count = Some(self.clients.borrow().len());
        let reporter = &self.context.reporter;
        reporter.update_details(|details| details.client_count = client_count);
    }

    /// Answers one request at a time, in order.
    async fn serve_requests(&self, mut stream: TcpStream, client: &Client) -> io::Result<()> {
        stream.set_nodelay(true)?;
        let (reader, mut sender) = stream.split();
        let writer = Writer {
            gateway_context: &self.context.gateway_context,
            origin: WriteOrigin::new(self.server.path.to_string()).with_address(client.address),
        };
        let mut frames = FramedRead::with_capacity(reader, create_frame_decoder(), MAX_FRAME_BYTES);
        let (stop, idle_timeout) = (&self.context.stop, self.server.idle_timeout);
        while let Some(frame) = stop
            .run_until_cancelled(timeout(idle_timeout, frames.next()))
            .await
            && let Some(frame) = frame?
        {
            client.activity.set(Activity::Busy);
            let response = self
                .answer_request(&RequestFrame::new(frame?)?, client, &writer)
                .await;
            client.activity.set(Activity::Idle(Instant::now()));
            tokio::select! {
                biased;
                result = timeout(idle_timeout, sender.write_all(&response)) => result??,
                () = stop.cancelled() => break,
            }
            // A client that pipelines requests must not delay the others.
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    async fn answer_request(
        &self,
        frame: &RequestFrame,
        client: &Client,
        writer: &Writer<'_>,
    ) -> Vec<u8> {
        let ServerContext {
            reporter, counters, ..
        } = &self.context;
        let service = self.service.borrow().clone();
        let result = async {
            service
                .execute_request(frame.parse_request()?, writer)
                .await
        }
        .await;
        counters.request_count.fetch_add(1, Relaxed);
        reporter.record_activity(clock::now());
        frame.encode_response(result.map_err(|error| {
            let code = error.to_exception_code();
            counters.failed_request_count.fetch_add(1, Relaxed);
            reporter.report_error(format!(
                "function {} from {} got exception {:02X}: {error}",
                frame.function_code(),
                client.address.ip(),
                u8::from(code),
            ));
            code
        }))
    }
}
