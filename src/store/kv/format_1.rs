//! The block header of a format-1 snapshot, which is read until the first flush replaces it.
//!
//! A snapshot is a run with one copy. It starts with [`MAGIC`], and each block has a length and a
//! CRC-32, both little-endian `u32`, in place of the store's frame header.

pub(crate) const MAGIC: &[u8; 8] = b"TFSTATE1";
const HEADER_BYTES: usize = 8;

/// The length, header included, of the block at the start of `bytes`.
pub(crate) fn parse_block_length(bytes: &[u8]) -> Option<usize> {
    let body_length = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
    body_length
        .checked_add(HEADER_BYTES)
        .filter(|_| body_length > 0)
}

/// The body of `block`, if its checksum matches.
pub(crate) fn verify_block(block: &[u8]) -> Option<&[u8]> {
    let (header, body) = block.split_at_checked(HEADER_BYTES)?;
    (header[4..] == crc32fast::hash(body).to_le_bytes()).then_some(body)
}
