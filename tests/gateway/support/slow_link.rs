//! A TCP proxy with the latency, the upload rate and the resets of a cellular link.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::mpsc::sync_channel;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use super::reserve_port;

const PACKET_BYTES: usize = 1400;
const MAX_DELAYED_PACKETS: usize = 4096;

#[derive(Debug, Clone, Copy)]
pub(crate) struct SlowLink {
    /// Upload rate, shared by all connections.
    pub bytes_per_second: f64,
    /// Round-trip time. Opening a connection takes one round trip.
    pub round_trip: Duration,
    /// At each multiple of this interval, every connection is closed and data in flight is lost.
    pub reset_interval: Option<Duration>,
}

impl SlowLink {
    /// Starts the proxy and returns its port.
    pub(crate) fn start(self, server_port: u16) -> u16 {
        let port = reserve_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let started_at = Instant::now();
        let idle_at = Arc::new(Mutex::new(started_at));
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let reset_at = self.reset_interval.map(|interval| {
                    let reset_count = started_at.elapsed().div_duration_f64(interval) as u32;
                    started_at + interval * (reset_count + 1)
                });
                let idle_at = idle_at.clone();
                thread::spawn(move || {
                    self.relay_connection(&client, server_port, reset_at, &idle_at)
                });
            }
        });
        port
    }

    fn relay_connection(
        self,
        client: &TcpStream,
        server_port: u16,
        reset_at: Option<Instant>,
        idle_at: &Mutex<Instant>,
    ) {
        thread::sleep(self.round_trip);
        let Ok(server) = &TcpStream::connect(("127.0.0.1", server_port)) else {
            return;
        };
        thread::scope(|scope| {
            scope.spawn(|| self.forward_packets(client, server, reset_at, Some(idle_at)));
            scope.spawn(|| self.forward_packets(server, client, reset_at, None));
            if let Some(reset_at) = reset_at {
                sleep_until(reset_at);
                let _ = (
                    client.shutdown(Shutdown::Both),
                    server.shutdown(Shutdown::Both),
                );
            }
        });
    }

    /// `idle_at` is when the link finishes sending its queued data. `None` disables the rate limit.
    fn forward_packets(
        self,
        mut source: &TcpStream,
        mut sink: &TcpStream,
        reset_at: Option<Instant>,
        idle_at: Option<&Mutex<Instant>>,
    ) {
        let _ = sink.set_nodelay(true);
        let (sender, receiver) = sync_channel::<(Instant, Vec<u8>)>(MAX_DELAYED_PACKETS);
        thread::scope(|scope| {
            scope.spawn(move || {
                for (arrives_at, packet) in receiver {
                    sleep_until(arrives_at);
                    if sink.write_all(&packet).is_err() {
                        break;
                    }
                }
                let _ = sink.shutdown(Shutdown::Both);
            });
            let mut packet = [0; PACKET_BYTES];
            while let Ok(count @ 1..) = source.read(&mut packet)
                && reset_at.is_none_or(|at| Instant::now() < at)
            {
                let sent_at = idle_at.map_or_else(Instant::now, |idle_at| {
                    self.reserve_bandwidth(idle_at, count)
                });
                let delayed = (sent_at + self.round_trip / 2, packet[..count].to_vec());
                if sender.send(delayed).is_err() {
                    break;
                }
            }
            drop(sender);
        });
    }

    /// Waits until the link is idle, and returns the time at which `bytes` will have been sent.
    fn reserve_bandwidth(self, idle_at: &Mutex<Instant>, bytes: usize) -> Instant {
        let mut idle_at = idle_at.lock().unwrap();
        let start = Instant::now().max(*idle_at);
        let end = start + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        *idle_at = end;
        drop(idle_at);
        sleep_until(start);
        end
    }
}

fn sleep_until(time: Instant) {
    thread::sleep(time.saturating_duration_since(Instant::now()));
}
