//! A proxy that inspects and alters MQTT packets, to simulate other brokers in front of Mosquitto.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

pub(crate) use crate::support::frames::Frame;
use crate::support::frames::read_mqtt_frame;
use crate::support::reserve_port;

pub(crate) const CONNECT: u8 = 1;
pub(crate) const PUBLISH: u8 = 3;
pub(crate) const PUBACK: u8 = 4;
pub(crate) const SUBACK: u8 = 9;

pub(crate) enum Action {
    Forward,
    Discard,
    Disconnect,
    /// Sends these bytes to the packet's sender instead of forwarding the packet.
    Respond(Vec<u8>),
}

impl Frame {
    pub(crate) fn has_type(&self, packet_type: u8) -> bool {
        self.head[0] >> 4 == packet_type
    }

    /// Returns the topic of a PUBLISH packet.
    pub(crate) fn topic(&self) -> &[u8] {
        &self.body[2..2 + usize::from(self.body[1])]
    }

    /// Returns an action that responds to this PUBLISH with a PUBACK that has the code `reason`.
    pub(crate) fn build_rejection(&self, reason: u8) -> Action {
        let id = &self.body[2 + self.topic().len()..];
        Action::Respond(vec![0x40, 3, id[0], id[1], reason])
    }
}

type Rule = Mutex<dyn FnMut(&mut Frame) -> Action + Send>;

/// Starts a proxy that applies `rule` to each packet in both directions, and returns its port.
pub(crate) fn start_fault_proxy(
    broker_port: u16,
    rule: impl FnMut(&mut Frame) -> Action + Send + 'static,
) -> u16 {
    let port = reserve_port();
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    let rule: Arc<Rule> = Arc::new(Mutex::new(rule));
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let Ok(broker) = TcpStream::connect(("127.0.0.1", broker_port)) else {
                continue;
            };
            let sockets = Arc::new([client, broker]);
            for sink_index in [0, 1] {
                let (sockets, rule) = (sockets.clone(), rule.clone());
                thread::spawn(move || {
                    let _ = forward_frames(&sockets[1 - sink_index], &sockets[sink_index], &rule);
                    sockets
                        .iter()
                        .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
                });
            }
        }
    });
    port
}

fn forward_frames(mut source: &TcpStream, mut sink: &TcpStream, rule: &Rule) -> io::Result<()> {
    sink.set_nodelay(true)?;
    let mut reader = BufReader::new(source);
    loop {
        let mut frame = read_mqtt_frame(&mut reader)?;
        let action = rule.lock().unwrap()(&mut frame);
        match action {
            Action::Forward => sink.write_all(&frame.to_bytes())?,
            Action::Discard => {}
            Action::Disconnect => return Ok(()),
            Action::Respond(bytes) => source.write_all(&bytes)?,
        }
    }
}
