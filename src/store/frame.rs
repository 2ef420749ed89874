//! The checksummed frame around everything that the store writes.

use std::ops::Range;

use serde::Serialize;

pub(crate) const MAGIC: &[u8; 4] = b"TFQ1";
/// The magic, the body's length and its CRC-32.
pub(crate) const HEADER_BYTES: usize = 12;
/// An upper bound on the encoded fields of a block or a chunk.
const MAX_FIELD_BYTES: usize = 128;

/// Builds a frame of `fields` in postcard, followed by `tail` verbatim. `salt` seeds the checksum.
pub(crate) fn build_frame(salt: u32, fields: &impl Serialize, tail: &[u8]) -> Vec<u8> {
    let mut frame = begin_frame(fields, tail.len());
    frame.extend_from_slice(tail);
    finish_frame(salt, frame)
}

/// Starts a frame with `fields`, and reserves `tail_bytes` of capacity.
pub(crate) fn begin_frame(fields: &impl Serialize, tail_bytes: usize) -> Vec<u8> {
    let mut frame = Vec::with_capacity(HEADER_BYTES + MAX_FIELD_BYTES + tail_bytes);
    frame.extend_from_slice(MAGIC);
    frame.resize(HEADER_BYTES, 0);
    encode_value(fields, &mut frame);
    frame
}

pub(crate) fn finish_frame(salt: u32, mut frame: Vec<u8>) -> Vec<u8> {
    let (header, body) = frame.split_at_mut(HEADER_BYTES);
    header[4..8].copy_from_slice(&(body.len() as u32).to_le_bytes());
    header[8..].copy_from_slice(&compute_checksum(salt, body).to_le_bytes());
    frame
}

pub(crate) fn encode_value(value: &impl Serialize, buffer: &mut Vec<u8>) {
    *buffer = postcard::serialize_with_flavor(value, std::mem::take(buffer))
        .expect("writing to a Vec cannot fail");
}

/// The total length that the header at the start of `bytes` declares. It is not verified.
pub(crate) fn parse_frame_length(bytes: &[u8]) -> Option<usize> {
    let length = bytes.strip_prefix(MAGIC)?.first_chunk()?;
    (u32::from_le_bytes(*length) as usize).checked_add(HEADER_BYTES)
}

/// The body of the frame at the start of `bytes`, if it is complete and its checksum matches.
pub(crate) fn parse_body(salt: u32, bytes: &[u8]) -> Option<&[u8]> {
    let body = bytes.get(HEADER_BYTES..parse_frame_length(bytes)?)?;
    (bytes[8..HEADER_BYTES] == compute_checksum(salt, body).to_le_bytes()).then_some(body)
}

/// The byte ranges of the bodies of all valid frames. Anything between frames is skipped.
pub(crate) fn find_frames(salt: u32, bytes: &[u8]) -> impl Iterator<Item = Range<usize>> {
    let mut end_offset = 0;
    memchr::memmem::find_iter(bytes, MAGIC).filter_map(move |start| {
        if start < end_offset {
            return None;
        }
        end_offset = start + HEADER_BYTES + parse_body(salt, &bytes[start..])?.len();
        Some(start + HEADER_BYTES..end_offset)
    })
}

fn compute_checksum(salt: u32, body: &[u8]) -> u32 {
    let mut hasher = crc32fast::Hasher::new_with_initial(salt);
    hasher.update(body);
    hasher.finalize()
}
