//! Escaping and scanning of InfluxDB line protocol.

use std::io::Write;

const MEASUREMENT_DELIMITERS: &[u8] = b", ";
const KEY_DELIMITERS: &[u8] = b", =";

pub(super) fn write_measurement(name: &str, line: &mut Vec<u8>) {
    // A line that starts with `#` is a comment.
    let rest = name.strip_prefix('#');
    if rest.is_some() {
        line.extend_from_slice(b"%23");
    }
    write_name(rest.unwrap_or(name), MEASUREMENT_DELIMITERS, line);
    if name.is_empty() {
        line.push(b'_');
    }
}

/// Writes a tag's key or value, or a field's key.
pub(super) fn write_key(name: &str, line: &mut Vec<u8>) {
    write_name(name, KEY_DELIMITERS, line);
}

/// Percent-encodes what line protocol has no escape for: control characters, and a backslash that
/// the server would read as the start of an escape.
fn write_name(name: &str, delimiters: &[u8], line: &mut Vec<u8>) {
    let bytes = name.as_bytes();
    for (index, &byte) in bytes.iter().enumerate() {
        let starts_escape = || {
            bytes
                .get(index + 1)
                .is_none_or(|it| b", =\"\\".contains(it))
        };
        match byte {
            b'0'..=b'9' | b'_' | b'a'..=b'z' => line.push(byte),
            _ if byte.is_ascii_control() || (byte == b'\\' && starts_escape()) => {
                let _ = write!(line, "%{byte:02X}");
            }
            _ if delimiters.contains(&byte) => line.extend_from_slice(&[b'\\', byte]),
            _ => line.push(byte),
        }
    }
}

/// A line break needs no escape between quotes.
pub(super) fn write_string(text: &str, line: &mut Vec<u8>) {
    line.push(b'"');
    for byte in text.bytes() {
        if matches!(byte, b'"' | b'\\') {
            line.push(b'\\');
        }
        line.push(byte);
    }
    line.push(b'"');
}

pub(super) fn write_comment(text: &str, line: &mut Vec<u8>) {
    line.push(b'#');
    line.extend(text.bytes().filter(|byte| !byte.is_ascii_control()));
    line.push(b'\n');
}

pub(super) fn parse_comment(line: &[u8]) -> Option<String> {
    let text = line.strip_prefix(b"#")?.trim_ascii_end();
    Some(String::from_utf8_lossy(text).into_owned())
}

/// Splits a batch that this module wrote. Each line keeps its line break.
pub(super) fn split_lines(mut batch: &[u8]) -> Vec<&[u8]> {
    let mut lines = Vec::new();
    while !batch.is_empty() {
        let line_bytes = memchr::memchr(b'\n', batch).map_or(batch.len(), |index| index + 1);
        let has_string = batch[0] != b'#' && batch[..line_bytes].contains(&b'"');
        let line;
        (line, batch) = batch.split_at(match has_string {
            true => measure_line_with_strings(batch),
            false => line_bytes,
        });
        lines.push(line);
    }
    lines
}

fn measure_line_with_strings(batch: &[u8]) -> usize {
    let (mut is_in_fields, mut is_in_string) = (false, false);
    let mut bytes = batch.iter().enumerate().peekable();
    while let Some((index, byte)) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            _ if is_in_string => is_in_string = *byte != b'"',
            b' ' => is_in_fields = true,
            b'=' if is_in_fields => is_in_string = bytes.next_if(|it| *it.1 == b'"').is_some(),
            b'\n' => return index + 1,
            _ => {}
        }
    }
    batch.len()
}

pub(super) fn parse_timestamp(line: &[u8]) -> Option<i64> {
    let digits = line.trim_ascii_end().rsplit(|byte| *byte == b' ').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}
