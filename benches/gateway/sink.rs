//! A mock MQTT broker that acknowledges events and records their arrival. A real broker would be
//! the bottleneck, and would hide the differences between edges.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Instant;

use crate::payloads::parse_seq;
use crate::support::TEST_TIMEOUT;

#[derive(Default)]
struct SinkState {
    /// The first arrival time of each event, indexed by sequence number.
    arrival_times: Vec<Option<Instant>>,
    distinct_count: u64,
    unnumbered_payloads: Vec<Vec<u8>>,
    received_bytes: u64,
    connected_at: Option<Instant>,
}

#[derive(Clone, Default)]
pub(crate) struct Sink(Arc<(Mutex<SinkState>, Condvar)>);

impl Sink {
    pub(crate) fn listen(port: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let sink = Self::default();
        let weak = Arc::downgrade(&sink.0);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let Some(sink) = weak.upgrade().map(Self) else {
                    return;
                };
                thread::spawn(move || sink.serve_connection(socket));
            }
        });
        sink
    }

    /// Waits for the first connection and returns its time.
    pub(crate) fn wait_for_connection(&self) -> Instant {
        self.wait_for_state(|state| state.connected_at)
    }

    /// Waits until every event with a sequence number below `count` has arrived.
    pub(crate) fn wait_for_all(&self, count: u64) {
        self.wait_for_all_except(0, count);
    }

    pub(crate) fn wait_for_all_except(&self, dropped_count: u64, count: u64) {
        self.wait_for_state(|state| (state.distinct_count + dropped_count >= count).then_some(()));
        assert_eq!(self.0.0.lock().unwrap().arrival_times.len() as u64, count);
    }

    pub(crate) fn wait_for_arrival(&self, seq: u64) -> Instant {
        self.wait_for_state(|state| *state.arrival_times.get(seq as usize)?)
    }

    /// Removes and returns the payloads that have no sequence number.
    pub(crate) fn take_unnumbered_payloads(&self) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.0.0.lock().unwrap().unnumbered_payloads)
    }

    /// Total bytes received, including MQTT framing.
    pub(crate) fn received_bytes(&self) -> u64 {
        self.0.0.lock().unwrap().received_bytes
    }

    fn wait_for_state<T>(&self, condition: impl Fn(&SinkState) -> Option<T>) -> T {
        let (state, condvar) = &*self.0;
        let mut state = state.lock().unwrap();
        let mut progress = (state.distinct_count, Instant::now());
        loop {
            if let Some(value) = condition(&state) {
                return value;
            }
            // A ping also notifies the condition variable, but must not reset the timeout.
            if state.distinct_count > progress.0 {
                progress = (state.distinct_count, Instant::now());
            }
            let (count, last_progress_at) = progress;
            assert!(
                last_progress_at.elapsed() < TEST_TIMEOUT,
                "timed out after receiving {count} events"
            );
            (state, _) = condvar.wait_timeout(state, TEST_TIMEOUT).unwrap();
        }
    }

    fn serve_connection(&self, mut socket: TcpStream) {
        socket.set_nodelay(true).unwrap();
        let (mut buffer, mut filled) = (vec![0; 4 << 20], 0);
        let mut session = Session::default();
        while let Ok(count @ 1..) = socket.read(&mut buffer[filled..]) {
            filled += count;
            let (mut state, now) = (self.0.0.lock().unwrap(), Instant::now());
            state.received_bytes += count as u64;
            let mut rest = &buffer[..filled];
            while let Some((body, remainder)) = rest.get(1..).and_then(split_length_prefixed) {
                session.handle_packet(rest[0], body, &mut state, now);
                rest = remainder;
            }
            drop(state);
            self.0.1.notify_all();
            let unread = filled - rest.len()..filled;
            filled = unread.len();
            buffer.copy_within(unread, 0);
            if socket.write_all(&session.write_buffer).is_err() {
                return;
            }
            session.write_buffer.clear();
        }
    }
}

#[derive(Default)]
struct Session {
    is_v5: bool,
    write_buffer: Vec<u8>,
}

impl Session {
    fn handle_packet(&mut self, header: u8, body: &[u8], state: &mut SinkState, now: Instant) {
        match header {
            0x10 => {
                self.is_v5 = body[6] == 5;
                let connack: &[u8] = if self.is_v5 {
                    &[0x20, 3, 0, 0, 0]
                } else {
                    &[0x20, 2, 0, 0]
                };
                self.write_buffer.extend(connack);
                state.connected_at.get_or_insert(now);
            }
            0x32 | 0x33 | 0x3a | 0x3b => {
                let topic_end = 2 + usize::from(u16::from_be_bytes([body[0], body[1]]));
                let (id, rest) = body[topic_end..].split_at(2);
                self.write_buffer.extend([0x40, 2, id[0], id[1]]);
                let payload = if self.is_v5 {
                    split_length_prefixed(rest).unwrap().1
                } else {
                    rest
                };
                state.record_arrival(payload, now);
            }
            0xa2 => self.write_buffer.extend([0xb0, 2, body[0], body[1]]),
            0xc0 => self.write_buffer.extend([0xd0, 0]),
            _ => {}
        }
    }
}

impl SinkState {
    fn record_arrival(&mut self, payload: &[u8], now: Instant) {
        let Some(seq) = parse_seq(payload).map(|seq| seq as usize) else {
            return self.unnumbered_payloads.push(payload.to_vec());
        };
        if self.arrival_times.len() <= seq {
            self.arrival_times.resize(seq + 1, None);
        }
        self.distinct_count += u64::from(self.arrival_times[seq].is_none());
        self.arrival_times[seq].get_or_insert(now);
    }
}

/// Splits `bytes` into a field prefixed by its length, as an MQTT variable byte integer, and the
/// remainder.
fn split_length_prefixed(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let width = bytes.iter().position(|byte| byte & 0x80 == 0)? + 1;
    let length = bytes[..width]
        .iter()
        .rev()
        .fold(0, |length, byte| length << 7 | usize::from(byte & 0x7f));
    bytes[width..].split_at_checked(length)
}
