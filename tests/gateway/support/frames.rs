//! Splits the byte streams of MQTT, NATS and HTTP into whole messages.

use std::io::{self, BufRead};

pub(crate) type FrameReader = fn(&mut dyn BufRead) -> io::Result<Frame>;

pub(crate) struct Frame {
    /// MQTT's fixed header, NATS's control line, or HTTP's head.
    pub head: Vec<u8>,
    pub body: Vec<u8>,
}

impl Frame {
    fn read_body(source: &mut dyn BufRead, head: Vec<u8>, length: usize) -> io::Result<Self> {
        let mut body = vec![0; length];
        source.read_exact(&mut body)?;
        Ok(Self { head, body })
    }

    pub(crate) fn list_head_words(&self) -> Vec<&str> {
        str::from_utf8(&self.head)
            .unwrap()
            .split_whitespace()
            .collect()
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        [&self.head[..], &self.body].concat()
    }
}

pub(crate) fn read_mqtt_frame(source: &mut dyn BufRead) -> io::Result<Frame> {
    let mut head = Vec::new();
    while head.len() < 2 || head[head.len() - 1] >= 0x80 {
        let mut byte = [0];
        source.read_exact(&mut byte)?;
        head.extend(byte);
    }
    let length = head[1..]
        .iter()
        .rev()
        .fold(0, |sum, byte| sum << 7 | usize::from(byte & 0x7f));
    Frame::read_body(source, head, length)
}

pub(crate) fn read_nats_frame(source: &mut dyn BufRead) -> io::Result<Frame> {
    let line = read_line(source)?;
    let length = match line.split_whitespace().collect::<Vec<_>>()[..] {
        ["PUB" | "HPUB" | "MSG" | "HMSG", .., length] => length.parse::<usize>().unwrap() + 2,
        _ => 0,
    };
    Frame::read_body(source, line.into(), length)
}

pub(crate) fn read_http_frame(source: &mut dyn BufRead) -> io::Result<Frame> {
    let (mut head, mut length) = (String::new(), 0);
    while !head.ends_with("\r\n\r\n") {
        let line = read_line(source)?;
        if let Some(value) = line.to_ascii_lowercase().strip_prefix("content-length:") {
            length = value.trim().parse().unwrap();
        }
        head += &line;
    }
    Frame::read_body(source, head.into(), length)
}

fn read_line(source: &mut dyn BufRead) -> io::Result<String> {
    let mut line = String::new();
    source.read_line(&mut line)?;
    match line.ends_with('\n') {
        true => Ok(line),
        false => Err(io::ErrorKind::UnexpectedEof.into()),
    }
}
