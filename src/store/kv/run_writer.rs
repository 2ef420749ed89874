//! Writing both copies of a run.

use std::fs::{self, File};
use std::io::{self, Write};

use zstd::bulk::Compressor;

use super::change::{Change, ZSTD_LEVEL};
use super::directory::{Directory, FileId, Generations};
use super::run::{BlockIndexEntry, Run};
use crate::store::frame;
use crate::util::atomic_file;

/// Minimum size of a block before compression. Each lookup decodes one block.
const MIN_BLOCK_BYTES: usize = 4 << 10;
/// The index holds each block's first key, so long keys get larger blocks.
const BLOCK_BYTES_PER_INDEX_BYTE: usize = 128;
/// A large run gets still larger blocks, to keep its index within this size.
const MAX_INDEX_BYTES: usize = 192 << 10;
/// What the allocator adds to the key and the filter of an index entry.
const ALLOCATION_OVERHEAD_BYTES: usize = 32;

#[derive(Clone, Copy)]
pub(super) struct RunSize {
    /// The estimated size of the changes before compression.
    pub encoded_bytes: usize,
    /// The write fails with `StorageFull` before both copies together exceed this size.
    pub max_disk_bytes: u64,
}

/// Writes `changes`, which must be sorted by key, and returns once both copies are durable.
pub(crate) fn write_run(
    directory: &Directory,
    generations: Generations,
    size: RunSize,
    changes: impl Iterator<Item = io::Result<Change>>,
) -> io::Result<Run> {
    let id = FileId::Run(generations);
    let mut run = Run::new(directory, id);
    let paths = directory.get_copy_paths(id);
    directory.create()?;
    // The second copy is staged first and renamed last. While its staging file exists, recovery
    // ignores the run instead of reporting a missing copy.
    let result = atomic_file::write_with(&paths[1], |second_copy| {
        atomic_file::write_with(&paths[0], |first_copy| {
            write_blocks(&mut run, [first_copy, second_copy], size, changes)
        })
    });
    if result.is_err() {
        for path in &paths {
            let _ = fs::remove_file(path);
        }
    }
    run.index.shrink_to_fit();
    result.map(|()| run)
}

fn write_blocks(
    run: &mut Run,
    mut copies: [&mut File; 2],
    size: RunSize,
    mut changes: impl Iterator<Item = io::Result<Change>>,
) -> io::Result<()> {
    let mut compressor = Compressor::new(ZSTD_LEVEL)?;
    loop {
        let (block, encoded) = collect_block(&mut changes, size.encoded_bytes)?;
        let frame = frame::build_frame(run.get_salt(), &(), &compressor.compress(&encoded)?);
        let offset = run.file_bytes;
        run.file_bytes += frame.len() as u64;
        if run.file_bytes * 2 > size.max_disk_bytes {
            return Err(io::ErrorKind::StorageFull.into());
        }
        for copy in &mut copies {
            copy.write_all(&frame)?;
        }
        if block.is_empty() {
            return Ok(());
        }
        run.index_block(&block, offset);
    }
}

/// Takes the changes of the next block, and returns them with their encoding.
fn collect_block(
    changes: impl Iterator<Item = io::Result<Change>>,
    run_bytes: usize,
) -> io::Result<(Vec<Change>, Vec<u8>)> {
    let (mut block, mut encoded) = (Vec::new(), Vec::new());
    for change in changes {
        let change = change?;
        frame::encode_value(&change, &mut encoded);
        block.push(change);
        let index_bytes = block[0].key.len() + size_of::<BlockIndexEntry>();
        let min_block_bytes = MIN_BLOCK_BYTES
            .max(index_bytes * BLOCK_BYTES_PER_INDEX_BYTE)
            .max((index_bytes + ALLOCATION_OVERHEAD_BYTES) * (run_bytes / MAX_INDEX_BYTES));
        if encoded.len() >= min_block_bytes {
            break;
        }
    }
    Ok((block, encoded))
}
