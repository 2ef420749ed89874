//! Verifies the checksums of a sled 0.34.7 log file, so that sled never opens a damaged one.
//!
//! sled skips the rest of a segment after a bad message. If a later segment refers to a skipped
//! page, a read retries forever, and nothing can interrupt it. See docs/libraries.md.

use super::layout::SLED_SEGMENT_BYTES;

const SEGMENT_HEADER_BYTES: usize = 20;
/// sled starts no message in a smaller remainder of a segment.
const MAX_MESSAGE_HEADER_BYTES: usize = 32;
const LSN_MASK: u64 = i64::MAX as u64;
/// The message kind that pads a segment to its end.
const KIND_CAP: u8 = 2;
/// The message kind of an insert.
const KIND_INLINE_LINK: u8 = 10;

#[derive(Debug, thiserror::Error)]
pub(super) enum LogError {
    #[error("invalid sled segment header at offset {offset}")]
    InvalidSegmentHeader { offset: usize },
    #[error("invalid sled message at offset {offset}")]
    InvalidMessage { offset: usize },
    #[error("the log has {insert_count} inserts, but {chunk_count} valid chunks")]
    ChunkCountMismatch { insert_count: u32, chunk_count: u32 },
}

/// Checks that `log` is an unbroken series of messages with exactly `chunk_count` inserts. The
/// count detects segments of another generation, whose sled checksums are valid.
pub(crate) fn check_log(log: &[u8], chunk_count: u32) -> Result<(), LogError> {
    let mut insert_count = 0;
    for (segment_index, segment) in log.chunks(SLED_SEGMENT_BYTES).enumerate() {
        let segment_offset = segment_index * SLED_SEGMENT_BYTES;
        // No segment is reused, so its log sequence number equals its offset.
        if parse_segment_lsn(segment) != Some(segment_offset as u64) {
            return Err(LogError::InvalidSegmentHeader {
                offset: segment_offset,
            });
        }
        let mut position = SEGMENT_HEADER_BYTES;
        while position < segment.len() && position + MAX_MESSAGE_HEADER_BYTES <= SLED_SEGMENT_BYTES
        {
            let offset = segment_offset + position;
            let (kind, length) = parse_message(&segment[position..], segment_index as u64)
                .ok_or(LogError::InvalidMessage { offset })?;
            if kind == KIND_CAP {
                break;
            }
            insert_count += u32::from(kind == KIND_INLINE_LINK);
            position += length;
        }
    }
    match insert_count == chunk_count {
        true => Ok(()),
        false => Err(LogError::ChunkCountMismatch {
            insert_count,
            chunk_count,
        }),
    }
}

fn parse_segment_lsn(segment: &[u8]) -> Option<u64> {
    let (checksum, fields) = segment.get(..SEGMENT_HEADER_BYTES)?.split_first_chunk()?;
    let lsn = u64::from_le_bytes(*fields.first_chunk()?) ^ LSN_MASK;
    is_checksum_valid(*checksum, &[fields]).then_some(lsn)
}

/// The kind and the total length of the message at the start of `bytes`, if it is valid.
fn parse_message(bytes: &[u8], expected_segment_index: u64) -> Option<(u8, usize)> {
    let (checksum, fields) = bytes.split_first_chunk()?;
    let (kind, mut rest) = fields.split_first()?;
    let body_length = usize::try_from(take_varint(&mut rest)?).ok()?;
    let segment_index = take_varint(&mut rest)?;
    let _page_id = take_varint(&mut rest)?;
    let (header, body) = (
        &fields[..fields.len() - rest.len()],
        rest.get(..body_length)?,
    );
    (segment_index == expected_segment_index && is_checksum_valid(*checksum, &[body, header]))
        .then_some((*kind, checksum.len() + header.len() + body.len()))
}

/// Removes one integer in sled's variable-length encoding from the start of `bytes`.
fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut take_byte = || bytes.split_off_first().copied().map(u64::from);
    match take_byte()? {
        value @ 0..=240 => Some(value),
        high @ 241..=248 => Some(240 + 256 * (high - 241) + take_byte()?),
        249 => Some(2288 + 256 * take_byte()? + take_byte()?),
        tag => (0..tag - 247).try_fold(0, |value, index| Some(value | take_byte()? << (8 * index))),
    }
}

fn is_checksum_valid(checksum: [u8; 4], parts: &[&[u8]]) -> bool {
    let mut hasher = crc32fast::Hasher::new();
    parts.iter().for_each(|part| hasher.update(part));
    u32::from_le_bytes(checksum) == !hasher.finalize()
}
