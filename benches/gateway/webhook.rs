//! Throughput of the HTTP output to a server that only records sequence numbers.

use std::collections::HashSet;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread;

use crate::connectors::publish_readings;
use crate::edges::{Measurement, start_listener_gateway};
use crate::payloads::parse_seq;
use crate::report::Report;
use crate::support::{TEST_TIMEOUT, reserve_port};

pub(crate) fn measure_http_output(report: &mut Report) {
    measure_posts(20_000, "").add_to_report(report, "Listener to HTTP, one event per request");
    // The last batch is partial, and would wait for the default `max_wait` of 1 s.
    measure_posts(300_000, "batch.max_wait = '50ms'")
        .add_to_report(report, "Listener to HTTP, batched");
}

fn measure_posts(event_count: u64, output_keys: &str) -> Measurement {
    let server_port = reserve_port();
    let listener = TcpListener::bind(("127.0.0.1", server_port)).unwrap();
    let (seq_sender, seq_receiver) = sync_channel(event_count as usize);
    thread::spawn(move || {
        for socket in listener.incoming().flatten() {
            serve_connection(socket, &seq_sender);
        }
    });
    let (gateway, port) = start_listener_gateway(&format!(
        "[outputs.hook]\ntype = 'http'\nurl = 'http://127.0.0.1:{server_port}/events'\n{output_keys}\n\
         [routes.all]\nfrom = ['local']\nto = ['hook']"
    ));
    let mut missing: HashSet<_> = (0..event_count).collect();
    Measurement::measure(gateway.process(), event_count, || {
        publish_readings(port, event_count);
        while !missing.is_empty() {
            for seq in seq_receiver.recv_timeout(TEST_TIMEOUT).unwrap() {
                missing.remove(&seq);
            }
        }
    })
}

/// Serves requests until the gateway closes the connection.
fn serve_connection(socket: TcpStream, seq_sender: &SyncSender<Vec<u64>>) -> Option<()> {
    socket.set_nodelay(true).unwrap();
    let mut reader = BufReader::new(&socket);
    loop {
        let mut body = vec![0; read_content_length(&mut reader)?];
        reader.read_exact(&mut body).ok()?;
        (&socket)
            .write_all(b"HTTP/1.1 204 No Content\r\n\r\n")
            .ok()?;
        let seqs = str::from_utf8(&body).unwrap().lines().filter_map(|line| {
            let event = line
                .rsplit_once(r#""data":"#)
                .map_or(line, |(_, data)| data);
            parse_seq(event.as_bytes())
        });
        seq_sender.send(seqs.collect()).ok()?;
    }
}

/// Reads the request line and headers, and returns the `Content-Length`.
fn read_content_length(reader: &mut impl BufRead) -> Option<usize> {
    let mut length = 0;
    for line in reader.lines() {
        let line = line.ok()?.to_ascii_lowercase();
        if line.is_empty() {
            return Some(length);
        }
        if let Some(value) = line.strip_prefix("content-length:") {
            length = value.trim().parse().unwrap();
        }
    }
    None
}
