//! A small blocking MQTT 5 client that shares no connection code with the gateway.

use std::assert_matches;
use std::io::{self, Read, Write};
use std::net::TcpStream;

use bytes::BytesMut;
use rumqttc::v5::mqttbytes::v5::{
    Connect, ConnectProperties, ConnectReturnCode, Filter, Packet, PubAck, PubAckReason, Publish,
    Subscribe,
};
use rumqttc::v5::mqttbytes::{Error, QoS};

use super::{MessageLog, ReceivedMessage, TEST_TIMEOUT};

pub(crate) struct MqttClient {
    socket: TcpStream,
    read_buffer: BytesMut,
    write_buffer: BytesMut,
    last_packet_id: u16,
    /// Maximum number of unacknowledged publishes.
    pub max_in_flight: usize,
}

impl MqttClient {
    #[track_caller]
    pub(crate) fn connect(port: u16) -> Self {
        Self::try_connect(port).unwrap()
    }

    /// Connects with a clean session and keep-alive disabled.
    pub(crate) fn try_connect(port: u16) -> io::Result<Self> {
        let socket = TcpStream::connect(("127.0.0.1", port))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TEST_TIMEOUT))?;
        let mut client = Self {
            socket,
            read_buffer: BytesMut::new(),
            write_buffer: BytesMut::new(),
            last_packet_id: 0,
            max_in_flight: 1000,
        };
        let connect = Connect {
            keep_alive: 0,
            client_id: format!("test-{:x}", fastrand::Rng::new().u64(..)),
            clean_start: true,
            properties: Some(ConnectProperties {
                receive_maximum: Some(u16::MAX),
                ..ConnectProperties::new()
            }),
        };
        client.send(Packet::Connect(connect, None, None));
        match client.receive()? {
            Packet::ConnAck(ack) if ack.code == ConnectReturnCode::Success => {
                let receive_maximum = ack.properties.and_then(|properties| properties.receive_max);
                client.max_in_flight = client
                    .max_in_flight
                    .min(receive_maximum.unwrap_or(u16::MAX).into());
                Ok(client)
            }
            other => Err(io::Error::other(format!("CONNECT failed: {other:?}"))),
        }
    }

    /// Publishes at QoS 1 and waits for the PUBACK.
    #[track_caller]
    pub(crate) fn publish(&mut self, topic: &str, payload: impl AsRef<[u8]>) {
        assert_eq!(self.publish_all(topic, [payload.as_ref().to_vec()]), 1);
    }

    /// Publishes `payloads` at QoS 1. Returns the number acknowledged before the first rejection or
    /// connection error.
    pub(crate) fn publish_all(
        &mut self,
        topic: &str,
        payloads: impl IntoIterator<Item = Vec<u8>>,
    ) -> u64 {
        let publishes = payloads.into_iter();
        self.send_all(publishes.map(|payload| Publish::new(topic, QoS::AtLeastOnce, payload, None)))
    }

    /// Like `publish_all`, for QoS 1 publishes with properties or the retain flag.
    pub(crate) fn send_all(&mut self, publishes: impl IntoIterator<Item = Publish>) -> u64 {
        let mut publishes = publishes.into_iter().fuse();
        let (mut in_flight, mut acknowledged_count) = (0, 0);
        loop {
            for mut publish in publishes.by_ref().take(self.max_in_flight - in_flight) {
                self.last_packet_id = self.last_packet_id % u16::MAX + 1;
                publish.pkid = self.last_packet_id;
                self.send(Packet::Publish(publish));
                in_flight += 1;
            }
            if in_flight == 0 {
                return acknowledged_count;
            }
            match self.receive() {
                Ok(Packet::PubAck(PubAck {
                    reason: PubAckReason::Success | PubAckReason::NoMatchingSubscribers,
                    ..
                })) => (in_flight, acknowledged_count) = (in_flight - 1, acknowledged_count + 1),
                _ => return acknowledged_count,
            }
        }
    }

    /// Subscribes to `filter`, and collects messages on a background thread until the connection
    /// closes.
    pub(crate) fn subscribe(mut self, filter: &str) -> MessageLog {
        let mut subscribe = Subscribe::new(Filter::new(filter, QoS::AtLeastOnce), None);
        subscribe.pkid = 1;
        self.send(Packet::Subscribe(subscribe));
        assert_matches!(self.receive().unwrap(), Packet::SubAck(_));
        self.socket.set_read_timeout(None).unwrap();
        let messages = MessageLog::default();
        let collector = messages.clone();
        std::thread::spawn(move || {
            while let Ok(Packet::Publish(publish)) = self.receive() {
                if publish.qos != QoS::AtMostOnce {
                    self.send(Packet::PubAck(PubAck::new(publish.pkid, None)));
                }
                collector.push(convert_publish(publish));
            }
        });
        messages
    }

    /// Buffers `packet`. `receive` flushes the buffer before it blocks.
    pub(crate) fn send(&mut self, packet: Packet) {
        packet.write(&mut self.write_buffer, None).unwrap();
    }

    pub(crate) fn receive(&mut self) -> io::Result<Packet> {
        loop {
            match Packet::read(&mut self.read_buffer, None) {
                Err(Error::InsufficientBytes(_)) => {}
                parsed => return parsed.map_err(io::Error::other),
            }
            self.socket.write_all(&self.write_buffer.split())?;
            let mut chunk = [0; 64 * 1024];
            match self.socket.read(&mut chunk)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => self.read_buffer.extend_from_slice(&chunk[..count]),
            }
        }
    }
}

fn convert_publish(publish: Publish) -> ReceivedMessage {
    let properties = publish.properties.unwrap_or_default();
    let mut headers = properties.user_properties;
    headers.extend(
        properties
            .content_type
            .map(|value| ("Content-Type".to_owned(), value)),
    );
    ReceivedMessage {
        topic: String::from_utf8_lossy(&publish.topic).into(),
        payload: publish.payload.into(),
        headers,
        reply_to: properties.response_topic,
        retained: publish.retain,
    }
}
