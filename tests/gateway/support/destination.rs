//! A server for any output type, behind a proxy that rejects or throttles messages as cloud
//! services do.

use std::any::Any;
use std::collections::HashSet;
use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::thread;

use super::frames::{Frame, FrameReader, read_http_frame, read_mqtt_frame, read_nats_frame};
use super::web_server::{WebServer, format_response, respond_ok};
use super::{MessageLog, Mosquitto, NatsServer, reserve_port};

const CLIENT: usize = 0;
const SERVER: usize = 1;
const SPARKPLUG_DATA_PREFIX: &str = "spBv1.0/g/DDATA/";

#[derive(prost::Message)]
struct SparkplugPayload {
    #[prost(message, repeated, tag = "2")]
    metrics: Vec<SparkplugMetric>,
}

#[derive(prost::Message)]
struct SparkplugMetric {
    #[prost(double, optional, tag = "13")]
    double_value: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Protocol {
    Mqtt5,
    Mqtt3,
    MqttQos0,
    /// With `replay_window = "0s"`.
    Sparkplug,
    SparkplugWithReplay,
    JetStream,
    CoreNats,
    Http,
    InfluxDb,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Action {
    Accept,
    /// Sends the protocol's error response, or disconnects if the protocol has none.
    Reject,
    Throttle,
    Disconnect,
    Discard,
}

impl Protocol {
    /// Returns the config keys of an output that connects to `port`.
    pub(crate) fn format_output(self, port: u16) -> String {
        let mqtt = format!("type = 'mqtt'\nurl = 'mqtt://127.0.0.1:{port}'");
        let nats = format!("type = 'nats'\nservers = ['127.0.0.1:{port}']");
        let sparkplug =
            format!("type = 'sparkplug'\nurl = 'mqtt://127.0.0.1:{port}'\ngroup_id = 'g'");
        match self {
            Self::Sparkplug => format!("{sparkplug}\nreplay_window = '0s'"),
            Self::SparkplugWithReplay => sparkplug,
            Self::Mqtt5 => format!("{mqtt}\nversion = '5'"),
            Self::Mqtt3 => format!("{mqtt}\nversion = '3.1.1'"),
            Self::MqttQos0 => format!("{mqtt}\nversion = '5'\nqos = 0"),
            Self::JetStream => nats,
            Self::CoreNats => format!("{nats}\njetstream = false"),
            Self::Http => format!("type = 'http'\nurl = 'http://127.0.0.1:{port}'"),
            Self::InfluxDb => {
                format!("type = 'influxdb'\nurl = 'http://127.0.0.1:{port}'\ndatabase = 'site'")
            }
        }
    }

    pub(crate) fn is_sparkplug(self) -> bool {
        matches!(self, Self::Sparkplug | Self::SparkplugWithReplay)
    }

    pub(crate) fn is_http(self) -> bool {
        matches!(self, Self::Http | Self::InfluxDb)
    }

    fn get_frame_reader(self) -> FrameReader {
        match self {
            Self::Sparkplug | Self::SparkplugWithReplay => read_mqtt_frame,
            Self::Mqtt5 | Self::Mqtt3 | Self::MqttQos0 => read_mqtt_frame,
            Self::JetStream | Self::CoreNats => read_nats_frame,
            Self::Http | Self::InfluxDb => read_http_frame,
        }
    }

    fn carries_event(self, frame: &Frame) -> bool {
        match self {
            Self::Mqtt5 | Self::Mqtt3 | Self::MqttQos0 => frame.head[0] >> 4 == 3,
            Self::JetStream | Self::CoreNats => matches!(
                frame.list_head_words()[..],
                ["PUB" | "HPUB", subject, ..] if !subject.starts_with(['_', '$'])
            ),
            Self::Sparkplug | Self::SparkplugWithReplay => {
                frame.head[0] >> 4 == 3
                    && frame.body[2..].starts_with(SPARKPLUG_DATA_PREFIX.as_bytes())
            }
            Self::Http | Self::InfluxDb => true,
        }
    }

    /// Returns the index of the socket to write to and the error response, or `None` if the
    /// protocol has no response for `action`.
    fn build_error_response(self, frame: &Frame, action: Action) -> Option<(usize, Vec<u8>)> {
        let is_throttle = action == Action::Throttle;
        match self {
            Self::Mqtt5 => {
                let id = &frame.body[2 + usize::from(frame.body[1])..];
                let reason = if is_throttle { 0x97 } else { 0x87 };
                Some((CLIENT, vec![0x40, 3, id[0], id[1], reason]))
            }
            Self::JetStream => {
                let code = if is_throttle { 10167 } else { 10168 };
                let error = format!(r#"{{"error":{{"err_code":{code},"description":"no"}}}}"#);
                let reply = frame.list_head_words()[2];
                Some((
                    SERVER,
                    format!("PUB {reply} {}\r\n{error}\r\n", error.len()).into(),
                ))
            }
            Self::CoreNats if !is_throttle => {
                let subject = frame.list_head_words()[1];
                let error =
                    format!("-ERR 'Permissions Violation for Publish to \"{subject}\"'\r\n");
                Some((CLIENT, error.into()))
            }
            Self::Http | Self::InfluxDb if is_throttle => {
                Some((CLIENT, format_response("429 Too Many", "").into()))
            }
            Self::Http | Self::InfluxDb => {
                Some((CLIENT, format_response("400 Bad Request", "").into()))
            }
            Self::Mqtt3 | Self::MqttQos0 | Self::CoreNats => None,
            Self::Sparkplug | Self::SparkplugWithReplay => None,
        }
    }
}

type Rule = Mutex<dyn FnMut(&str) -> Action + Send>;

pub(crate) struct Destination {
    pub protocol: Protocol,
    pub port: u16,
    /// The messages that the server behind the proxy has stored or forwarded.
    pub accepted: MessageLog,
    connection_count: Arc<AtomicU64>,
    _server: Box<dyn Any>,
}

impl Destination {
    /// Calls `rule` with the body of each message that carries an event. Topics must start with
    /// `events/`.
    pub(crate) fn start(
        protocol: Protocol,
        rule: impl FnMut(&str) -> Action + Send + 'static,
    ) -> Self {
        let (server_port, accepted, server) = start_server(protocol);
        let port = reserve_port();
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let rule: Arc<Rule> = Arc::new(Mutex::new(rule));
        let connection_count = Arc::new(AtomicU64::new(0));
        let counter = connection_count.clone();
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                counter.fetch_add(1, SeqCst);
                if let Ok(server) = TcpStream::connect(("127.0.0.1", server_port)) {
                    start_relay(protocol, [client, server], &rule);
                }
            }
        });
        Self {
            protocol,
            port,
            accepted,
            connection_count,
            _server: server,
        }
    }

    pub(crate) fn get_connection_count(&self) -> u64 {
        self.connection_count.load(SeqCst)
    }

    /// Returns the `n` of each accepted event in order of first arrival, with the size in bytes of
    /// its message or of its line in a batch.
    pub(crate) fn list_events(&self) -> Vec<(u64, usize)> {
        let (mut seen, mut events) = (HashSet::new(), Vec::new());
        for message in self.accepted.to_vec() {
            if self.protocol.is_sparkplug() {
                let payload: SparkplugPayload = prost::Message::decode(&*message.payload).unwrap();
                // `n` is the first field of an event.
                let n = payload.metrics.first().and_then(|it| it.double_value);
                let n = n.filter(|_| message.topic.starts_with(SPARKPLUG_DATA_PREFIX));
                let n = n.map(|n| n as u64).filter(|n| seen.insert(*n));
                events.extend(n.map(|n| (n, message.payload.len())));
                continue;
            }
            for line in message.to_text().split_inclusive('\n') {
                let n = parse_event_number(line);
                events.extend(n.filter(|n| seen.insert(*n)).map(|n| (n, line.len())));
            }
        }
        events
    }
}

/// `line` is line protocol on a topic under `events/`, or JSON.
fn parse_event_number(line: &str) -> Option<u64> {
    if line.starts_with("events/") {
        return line.split_once(" n=")?.1.split(',').next()?.parse().ok();
    }
    let json: serde_json::Value = serde_json::from_str(line).unwrap();
    json.get("data").unwrap_or(&json)["n"].as_u64()
}

fn start_server(protocol: Protocol) -> (u16, MessageLog, Box<dyn Any>) {
    match protocol {
        Protocol::Mqtt5
        | Protocol::Mqtt3
        | Protocol::MqttQos0
        | Protocol::Sparkplug
        | Protocol::SparkplugWithReplay => {
            let broker =
                Mosquitto::start_with_config("allow_anonymous true\nmax_inflight_messages 1000");
            (broker.port, broker.subscribe("#"), Box::new(broker))
        }
        Protocol::JetStream | Protocol::CoreNats => {
            let server = NatsServer::start();
            let mut admin = server.client();
            admin.create_stream("OUT", &["events.>", "tagferry.>"]);
            (
                server.port,
                admin.collect_stream("OUT"),
                Box::new((admin, server)),
            )
        }
        Protocol::Http | Protocol::InfluxDb => {
            let server = WebServer::start(respond_ok);
            (server.port, server.requests.clone(), Box::new(server))
        }
    }
}

fn start_relay(protocol: Protocol, sockets: [TcpStream; 2], rule: &Arc<Rule>) {
    sockets
        .iter()
        .for_each(|socket| drop(socket.set_nodelay(true)));
    let sockets = Arc::new(sockets.map(|socket| (socket, Mutex::new(()))));
    for source in [CLIENT, SERVER] {
        let (sockets, rule) = (sockets.clone(), rule.clone());
        thread::spawn(move || {
            let _ = relay_frames(protocol, &sockets, source, &rule);
            // Half-closes the server socket, so that messages sent before the disconnect are still
            // processed.
            let _ = sockets[CLIENT].0.shutdown(Shutdown::Both);
            let _ = sockets[SERVER].0.shutdown(Shutdown::Write);
            // Closing it with unread responses would reset it, and the server would discard those
            // messages.
            if source == SERVER {
                let _ = io::copy(&mut &sockets[SERVER].0, &mut io::sink());
            }
        });
    }
}

/// Each socket has a lock, so that an injected response never splits a relayed one.
fn relay_frames(
    protocol: Protocol,
    sockets: &[(TcpStream, Mutex<()>); 2],
    source: usize,
    rule: &Rule,
) -> io::Result<()> {
    let mut reader = BufReader::new(&sockets[source].0);
    loop {
        let frame = protocol.get_frame_reader()(&mut reader)?;
        let action = match source == CLIENT && protocol.carries_event(&frame) {
            true => rule.lock().unwrap()(&String::from_utf8_lossy(&frame.body)),
            false => Action::Accept,
        };
        let (socket_index, bytes) = match action {
            Action::Accept => (1 - source, frame.to_bytes()),
            Action::Discard => continue,
            Action::Disconnect => return Ok(()),
            Action::Reject | Action::Throttle => {
                match protocol.build_error_response(&frame, action) {
                    Some(response) => response,
                    None => return Ok(()),
                }
            }
        };
        let (socket, lock) = &sockets[socket_index];
        let _guard = lock.lock().unwrap();
        { socket }.write_all(&bytes)?;
    }
}
