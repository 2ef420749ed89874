//! A small blocking NATS client that shares no code with the gateway's.

use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::TcpStream;

use serde_json::{Value, json};

use super::{MessageLog, ReceivedMessage, TEST_TIMEOUT};

pub(crate) struct NatsClient {
    reader: BufReader<TcpStream>,
    writer: BufWriter<TcpStream>,
    /// The reply subject of its requests.
    inbox: String,
    port: u16,
    connect_with_login: Value,
}

impl NatsClient {
    pub(crate) fn connect(port: u16) -> Self {
        Self::connect_with_login(port, json!({}))
    }

    /// `login` holds CONNECT fields such as `user` and `pass`.
    pub(crate) fn connect_with_login(port: u16, mut login: Value) -> Self {
        let socket = TcpStream::connect(("127.0.0.1", port)).unwrap();
        socket.set_nodelay(true).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        for (field, value) in [
            ("verbose", false),
            ("headers", true),
            ("no_responders", true),
        ] {
            login[field] = value.into();
        }
        let inbox = format!("_INBOX.{:x}", fastrand::Rng::new().u64(..));
        let mut writer = BufWriter::with_capacity(64 * 1024, socket.try_clone().unwrap());
        write!(writer, "CONNECT {login}\r\nSUB {inbox} 0\r\n").unwrap();
        Self {
            reader: BufReader::new(socket),
            writer,
            inbox,
            port,
            connect_with_login: login,
        }
    }

    /// Returns once the server has read it.
    pub(crate) fn publish(&mut self, subject: &str, payload: impl AsRef<[u8]>) {
        self.publish_all(subject, [payload.as_ref().to_vec()]);
    }

    pub(crate) fn publish_all(
        &mut self,
        subject: &str,
        payloads: impl IntoIterator<Item = Vec<u8>>,
    ) {
        for payload in payloads {
            self.send(subject, "", &[], &payload);
        }
        self.round_trip();
    }

    /// Writes to the buffer without flushing. `reply_to` may be empty.
    pub(crate) fn send(
        &mut self,
        subject: &str,
        reply_to: &str,
        headers: &[(&str, &str)],
        payload: &[u8],
    ) {
        let size = payload.len();
        if headers.is_empty() {
            write!(self.writer, "PUB {subject} {reply_to} {size}\r\n").unwrap();
        } else {
            let lines: String = headers
                .iter()
                .map(|(name, value)| format!("{name}: {value}\r\n"))
                .collect();
            let block = format!("NATS/1.0\r\n{lines}\r\n");
            let sizes = format!("{} {}", block.len(), block.len() + size);
            write!(self.writer, "HPUB {subject} {reply_to} {sizes}\r\n{block}").unwrap();
        }
        self.writer.write_all(payload).unwrap();
        self.writer.write_all(b"\r\n").unwrap();
    }

    pub(crate) fn round_trip(&mut self) {
        self.writer.write_all(b"PING\r\n").unwrap();
        while self.receive().unwrap().is_some() {}
    }

    /// With no responder, the response has the header `Status: 503`.
    pub(crate) fn request(&mut self, subject: &str, payload: impl AsRef<[u8]>) -> ReceivedMessage {
        self.send(subject, &self.inbox.clone(), &[], payload.as_ref());
        self.receive().unwrap().unwrap()
    }

    /// A JetStream API call, such as `STREAM.INFO.events`, which must succeed.
    #[track_caller]
    pub(crate) fn call_jetstream_api(&mut self, call: &str, body: Value) -> Value {
        let body = if body.is_null() {
            String::new()
        } else {
            body.to_string()
        };
        let response = self.request(&format!("$JS.API.{call}"), body).parse_json();
        assert!(response["error"].is_null(), "{call}: {response}");
        response
    }

    #[track_caller]
    pub(crate) fn create_stream(&mut self, name: &str, subjects: &[&str]) {
        self.call_jetstream_api(
            &format!("STREAM.CREATE.{name}"),
            json!({ "name": name, "subjects": subjects }),
        );
    }

    /// Collects the stream's current and future messages.
    pub(crate) fn collect_stream(&mut self, name: &str) -> MessageLog {
        let target = format!("_INBOX.{:x}", fastrand::Rng::new().u64(..));
        let inbox =
            Self::connect_with_login(self.port, self.connect_with_login.clone()).subscribe(&target);
        let config = json!({ "deliver_subject": target, "ack_policy": "none" });
        self.call_jetstream_api(
            &format!("CONSUMER.CREATE.{name}"),
            json!({ "stream_name": name, "config": config }),
        );
        inbox
    }

    /// Collects messages on a thread, until the connection closes.
    pub(crate) fn subscribe(mut self, subject: &str) -> MessageLog {
        write!(self.writer, "SUB {subject} 1\r\n").unwrap();
        self.round_trip();
        self.reader.get_ref().set_read_timeout(None).unwrap();
        let inbox = MessageLog::default();
        let collector = inbox.clone();
        std::thread::spawn(move || {
            while let Ok(Some(message)) = self.receive() {
                collector.push(message);
            }
        });
        inbox
    }

    /// Returns the next message, or `None` for a PONG.
    pub(crate) fn receive(&mut self) -> io::Result<Option<ReceivedMessage>> {
        loop {
            self.writer.flush()?;
            let mut line = String::new();
            self.reader.read_line(&mut line)?;
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["PONG"] => return Ok(None),
                ["PING"] => self.writer.write_all(b"PONG\r\n")?,
                ["INFO", ..] => {}
                ["MSG", subject, _, ref reply @ .., size] => {
                    return self.read_body(subject, reply, "0", size);
                }
                ["HMSG", subject, _, ref reply @ .., header_size, size] => {
                    return self.read_body(subject, reply, header_size, size);
                }
                _ => {
                    return Err(io::Error::other(format!(
                        "unexpected line from the server: {line:?}"
                    )));
                }
            }
        }
    }

    fn read_body(
        &mut self,
        subject: &str,
        reply: &[&str],
        header_size: &str,
        size: &str,
    ) -> io::Result<Option<ReceivedMessage>> {
        let (header_size, size): (usize, usize) =
            (header_size.parse().unwrap(), size.parse().unwrap());
        let mut bytes = vec![0; size + "\r\n".len()];
        self.reader.read_exact(&mut bytes)?;
        let block =
            String::from_utf8_lossy(&bytes[..header_size]).replacen("NATS/1.0 ", "Status:", 1);
        Ok(Some(ReceivedMessage {
            topic: subject.to_owned(),
            payload: bytes[header_size..size].to_vec(),
            headers: block
                .lines()
                .filter_map(|line| line.split_once(':'))
                .map(|(name, value)| (name.to_owned(), value.trim().to_owned()))
                .collect(),
            reply_to: reply.first().map(ToString::to_string),
            retained: false,
        }))
    }
}
