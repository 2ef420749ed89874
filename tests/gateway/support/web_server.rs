//! A mock HTTP server that shares no code with the gateway's HTTP client.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::thread;

use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::{MessageLog, ReceivedMessage};

/// For a larger body, the server responds 413 and closes the connection without reading the body,
/// as nginx does.
pub(crate) const MAX_BODY_BYTES: usize = 500_000;

pub(crate) struct WebServer {
    pub port: u16,
    /// `topic` is the request line, and header names are in lower case.
    pub requests: MessageLog,
    connection_count: Arc<AtomicU64>,
}

/// Formats an HTTP response. `head` is the status, followed by any extra header lines.
pub(crate) fn format_response(head: &str, body: &str) -> String {
    format!(
        "HTTP/1.1 {head}\r\nContent-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub(crate) fn respond_ok(_: &ReceivedMessage) -> String {
    format_response("200 OK", "thanks")
}

impl WebServer {
    /// Starts a server whose `handler` returns the raw response to each request.
    pub(crate) fn start(
        handler: impl Fn(&ReceivedMessage) -> String + Send + Sync + 'static,
    ) -> Self {
        Self::start_with_tls(None, handler)
    }

    pub(crate) fn start_with_tls(
        tls: Option<ServerConfig>,
        handler: impl Fn(&ReceivedMessage) -> String + Send + Sync + 'static,
    ) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = Self {
            port: listener.local_addr().unwrap().port(),
            requests: MessageLog::default(),
            connection_count: Arc::default(),
        };
        let shared = Arc::new((handler, server.requests.clone()));
        let (tls, connection_count) = (tls.map(Arc::new), server.connection_count.clone());
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                connection_count.fetch_add(1, SeqCst);
                let (tls, shared) = (tls.clone(), shared.clone());
                thread::spawn(
                    move || match tls.map(|tls| ServerConnection::new(tls).unwrap()) {
                        Some(tls) => {
                            serve_connection(StreamOwned::new(tls, socket), &shared.0, &shared.1)
                        }
                        None => serve_connection(socket, &shared.0, &shared.1),
                    },
                );
            }
        });
        server
    }

    pub(crate) fn get_connection_count(&self) -> u64 {
        self.connection_count.load(SeqCst)
    }
}

fn serve_connection(
    stream: impl Read + Write,
    handler: &impl Fn(&ReceivedMessage) -> String,
    requests: &MessageLog,
) -> io::Result<()> {
    let mut stream = BufReader::new(stream);
    loop {
        let mut head = stream
            .by_ref()
            .lines()
            .map_while(Result::ok)
            .take_while(|line| !line.is_empty());
        let mut request = ReceivedMessage {
            topic: head.next().ok_or(io::ErrorKind::UnexpectedEof)?,
            ..ReceivedMessage::default()
        };
        for line in head {
            let (name, value) = line.split_once(':').unwrap();
            request
                .headers
                .push((name.to_lowercase(), value.trim().to_owned()));
        }
        let length = request
            .get_header("content-length")
            .map_or(0, |text| text.parse().unwrap());
        if length > MAX_BODY_BYTES {
            return stream
                .get_mut()
                .write_all(format_response("413 Too Large", "").as_bytes());
        }
        request.payload = vec![0; length];
        stream.read_exact(&mut request.payload)?;
        let response = handler(&request);
        requests.push(request);
        stream.get_mut().write_all(response.as_bytes())?;
    }
}
