//! Finding the chunks in a log file without sled, by their frames.
//!
//! The scan needs no writable disk and no intact sled structure, so damage costs only the commits
//! that it touches. It relies on sled storing values verbatim.

use super::chunk::CommitAssembler;
use crate::store::frame;

pub(super) struct FrameScan<'a> {
    pub commits: CommitAssembler<'a>,
    /// The offset at which the last complete commit ends.
    pub committed_bytes: usize,
    /// The number of chunks before that offset.
    pub committed_chunk_count: u32,
}

pub(crate) fn scan_frames(salt: u32, log: &[u8]) -> FrameScan<'_> {
    let mut scan = FrameScan {
        commits: CommitAssembler::default(),
        committed_bytes: 0,
        committed_chunk_count: 0,
    };
    for (chunk_count, body) in (1..).zip(frame::find_frames(salt, log)) {
        let end_offset = body.end;
        let serial = scan.commits.insert_chunk(&log[body]);
        if serial.is_some_and(|serial| scan.commits.is_complete(serial)) {
            scan.committed_bytes = end_offset;
            scan.committed_chunk_count = chunk_count;
        }
    }
    scan
}
