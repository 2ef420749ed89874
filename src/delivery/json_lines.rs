//! The batch formats: one line per record, compressed as a whole. See `docs/uplink.md`.

use std::io::{self, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use indexmap::IndexMap;
use serde::Serialize;
use serde::de::IgnoredAny;
use serde_json::value::RawValue;
use zstd::zstd_safe::CParameter;

use super::settings::{BatchFormat, BatchSettings, Compression};
use crate::connector::LineEncoder;
use crate::model::{Headers, Record};

/// Some parsers reject JSON that is nested 64 levels deep, which would lose the whole batch.
const MAX_JSON_DEPTH: usize = 60;
/// Higher levels barely improve the ratio for sensor data, and the static builds omit their code.
const ZSTD_LEVEL: i32 = 3;

#[derive(Serialize)]
struct Line<'a> {
    topic: &'a str,
    id: String,
    time: String,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    time_unsure: bool,
    #[serde(skip_serializing_if = "IndexMap::is_empty")]
    headers: IndexMap<&'a str, Vec<&'a str>>,
    #[serde(flatten)]
    payload: Payload<'a>,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Payload<'a> {
    Data(&'a RawValue),
    Text(&'a str),
    Base64(String),
}

impl<'a> Payload<'a> {
    /// The most readable form that keeps every byte, and at most doubles their number.
    fn from_bytes(bytes: &'a [u8]) -> Self {
        let is_control = |byte: &u8| *byte < b' ' && !b"\t\r\n".contains(byte);
        match str::from_utf8(bytes) {
            Ok(text) if let Some(json) = as_one_line_of_json(text) => Self::Data(json),
            Ok(text) if !bytes.iter().any(is_control) => Self::Text(text),
            _ => Self::Base64(BASE64_STANDARD.encode(bytes)),
        }
    }
}

fn as_one_line_of_json(text: &str) -> Option<&RawValue> {
    let json: &RawValue = serde_json::from_str(text).ok()?;
    let is_exact = json.get().len() == text.len();
    let is_one_line = memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_none();
    (is_exact && is_one_line && is_shallow(text)).then_some(json)
}

fn is_shallow(json: &str) -> bool {
    let (mut depth, mut in_string) = (0, false);
    let mut bytes = json.bytes();
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'[' | b'{' if !in_string && depth == MAX_JSON_DEPTH => return false,
            b'[' | b'{' if !in_string => depth += 1,
            b']' | b'}' if !in_string => depth -= 1,
            _ => {}
        }
    }
    true
}

/// The encoder and the content type of an output that has its own line format.
pub(super) type OutputFormat = (Box<dyn LineEncoder>, &'static str);

pub(super) struct Encoder {
    /// Replaces `format`.
    output_format: Option<OutputFormat>,
    format: BatchFormat,
    queue: String,
    with_headers: bool,
    compression: Compression,
    zstd: Option<zstd::bulk::Compressor<'static>>,
}

impl Encoder {
    pub(super) fn new(
        queue: &str,
        with_headers: bool,
        settings: &BatchSettings,
        output_format: Option<OutputFormat>,
    ) -> Self {
        Self {
            output_format,
            format: settings.format,
            queue: queue.to_owned(),
            with_headers,
            compression: settings.get_compression(),
            zstd: None,
        }
    }

    /// Returns the size of the compressor's state in bytes.
    pub(crate) fn get_memory_bytes(compression: Compression) -> usize {
        match compression {
            Compression::None => 0,
            Compression::Gzip => 384 << 10,
            Compression::Zstd => 768 << 10,
        }
    }

    /// The headers of a batch itself.
    pub(crate) fn build_headers(&self) -> Headers {
        let encoding = match self.compression {
            Compression::None => None,
            Compression::Gzip => Some(("Content-Encoding", "gzip")),
            Compression::Zstd => Some(("Content-Encoding", "zstd")),
        };
        let content_type = match (&self.output_format, self.format) {
            (Some((_, content_type)), _) => content_type,
            (None, BatchFormat::JsonLines) => "application/x-ndjson",
            (None, BatchFormat::JsonArray) => "application/json",
            (None, BatchFormat::RawLines) => "text/plain; charset=utf-8",
        };
        let content_type = ("Content-Type", content_type);
        std::iter::once(content_type).chain(encoding).collect()
    }

    pub(crate) fn has_output_format(&self) -> bool {
        self.output_format.is_some()
    }

    pub(crate) fn write_line(&mut self, record: &Record, lines: &mut Vec<u8>) {
        match (&mut self.output_format, self.format) {
            // The connector reports a record that failed, from the placeholder in its line.
            (Some((encoder, _)), _) => drop(encoder.write_line(record, lines)),
            (None, BatchFormat::RawLines) => write_raw_line(&record.message.payload, lines),
            (None, BatchFormat::JsonLines | BatchFormat::JsonArray) => {
                self.write_json_line(record, lines);
            }
        }
    }

    fn write_json_line(&self, record: &Record, lines: &mut Vec<u8>) {
        let mut headers = IndexMap::<_, Vec<_>>::new();
        for (name, value) in record
            .message
            .headers
            .iter()
            .take_while(|_| self.with_headers)
        {
            headers.entry(name).or_default().push(value);
        }
        let line = Line {
            topic: &record.message.topic,
            id: record.id.format_message_id(&self.queue),
            time: record.timestamp.to_rfc3339(),
            time_unsure: !record.timestamp.is_synchronized(),
            headers,
            payload: Payload::from_bytes(&record.message.payload),
        };
        serde_json::to_writer(&mut *lines, &line).expect("writing to a Vec cannot fail");
        lines.push(b'\n');
    }

    /// Converts lines to the payload of a batch.
    pub(crate) fn finish_batch(&mut self, mut lines: Vec<u8>) -> Vec<u8> {
        match (&mut self.output_format, self.format) {
            (Some((encoder, _)), _) => encoder.flush(),
            (None, BatchFormat::JsonArray) => join_as_array(&mut lines),
            (None, BatchFormat::JsonLines | BatchFormat::RawLines) => {}
        }
        let mut compressed = match self.compression {
            Compression::None => Ok(lines),
            Compression::Gzip => compress_gzip(&lines),
            Compression::Zstd => self.compress_zstd(&lines),
        }
        .expect("compressing in memory cannot fail");
        compressed.shrink_to_fit();
        compressed
    }

    fn compress_zstd(&mut self, lines: &[u8]) -> io::Result<Vec<u8>> {
        if let Some(compressor) = &mut self.zstd {
            return compressor.compress(lines);
        }
        let compressor = self.zstd.insert(zstd::bulk::Compressor::new(ZSTD_LEVEL)?);
        // The level's own tables would take several MiB for a large batch.
        compressor.set_parameter(CParameter::HashLog(15))?;
        compressor.set_parameter(CParameter::ChainLog(15))?;
        compressor.compress(lines)
    }
}

/// Writes the payload and one final line break. JSON that spans lines is joined to one line.
fn write_raw_line(payload: &[u8], lines: &mut Vec<u8>) {
    let line = payload.strip_suffix(b"\n").unwrap_or(payload);
    if line.contains(&b'\n') && serde_json::from_slice::<IgnoredAny>(line).is_ok() {
        lines.extend(line.iter().filter(|byte| !b"\r\n".contains(byte)));
    } else {
        lines.extend_from_slice(line);
    }
    lines.push(b'\n');
}

/// Each line is a JSON value that contains no line break.
fn join_as_array(lines: &mut Vec<u8>) {
    lines.pop();
    for byte in lines.iter_mut().filter(|byte| **byte == b'\n') {
        *byte = b',';
    }
    lines.insert(0, b'[');
    lines.push(b']');
}

fn compress_gzip(lines: &[u8]) -> io::Result<Vec<u8>> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(lines)?;
    encoder.finish()
}

#[cfg(test)]
mod tests {
    use super::super::tests::{create_foreign_boot_timestamp, create_record};
    use super::*;

    fn encode_line(record: &Record, with_headers: bool) -> String {
        let mut lines = Vec::new();
        Encoder::new("cloud", with_headers, &BatchSettings::default(), None)
            .write_line(record, &mut lines);
        String::from_utf8(lines).unwrap()
    }

    #[test]
    fn a_line_has_the_record_id_and_flags_an_unsynchronized_time() {
        let start = r#"{"topic":"t","id":"cloud-7-3","time":"1970-01-01T00:00:00.000Z""#;
        let mut event = create_record(3, "1");
        assert_eq!(
            encode_line(&event, true),
            format!("{start},\"headers\":{{\"h\":[\"a\",\"b\"]}},\"data\":1}}\n")
        );
        event.timestamp = create_foreign_boot_timestamp();
        assert_eq!(
            encode_line(&event, false),
            format!("{start},\"time_unsure\":true,\"data\":1}}\n")
        );
    }

    #[test]
    fn every_payload_keeps_its_bytes_on_one_line() {
        let deep = "[".repeat(300) + &"]".repeat(300);
        for (payload, expected) in [
            (
                &br#"{"a": 1.10, "b":"]\""}"#[..],
                r#""data":{"a": 1.10, "b":"]\""}"#,
            ),
            (b"{\n}", r#""text":"{\n}""#),
            (b" 1", r#""text":" 1""#),
            (b"1,\"topic\":2", r#""text":"1,\"topic\":2""#),
            (b"", r#""text":"""#),
            (b"\xff", r#""base64":"/w==""#),
            (b"\0", r#""base64":"AA==""#),
            (deep.as_bytes(), &format!(r#""text":"{deep}""#)),
        ] {
            let line = encode_line(&create_record(1, payload.to_vec()), false);
            assert!(line.ends_with(&format!("Z\",{expected}}}\n")), "{line}");
        }
    }
}
