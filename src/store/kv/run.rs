//! Reading a run: an immutable file of changes, sorted by key, in two identical copies.
//!
//! A run is a sequence of blocks. Each is a store frame around a zstd frame of encoded changes.
//! An empty block ends the run, so that truncation is detected.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use super::bloom_filter::{BloomFilter, KeyHash};
use super::change::{Change, decompress_changes};
use super::directory::{Directory, FileId};
use super::format_1;
use crate::store::{disk, frame};

/// The size limit of all Bloom filters of a namespace, which use one byte per change.
const MAX_FILTER_BYTES: usize = 256 << 10;

pub(super) struct Run {
    pub id: FileId,
    /// Files are opened for each read, so an open namespace holds no descriptor for its runs.
    pub copy_paths: Vec<PathBuf>,
    pub index: Vec<BlockIndexEntry>,
    /// Approximate size of the changes before compression.
    pub encoded_bytes: usize,
    /// The size of one copy.
    pub file_bytes: u64,
    filter_bytes: usize,
}

pub(super) struct BlockIndexEntry {
    pub first_key: Box<str>,
    pub filter: BloomFilter,
    pub offset: u64,
}

/// What [`Run::open`] found wrong.
#[derive(Default)]
pub(super) struct RunDamage {
    pub damaged_paths: Vec<PathBuf>,
    /// Some block is unreadable in every copy, and is left out of the index.
    pub is_data_lost: bool,
    pub read_error: Option<io::Error>,
}

/// The block of the previous lookup in a run, with its index.
pub(super) type BlockCache = Option<(usize, Vec<Change>)>;

/// A block as read from one copy.
#[derive(Default)]
struct RawBlock {
    /// The length that the header claims, if that lies within the file.
    length: Option<usize>,
    /// The body, if its checksum matches.
    body: Option<Vec<u8>>,
}

impl Run {
    /// A run with an empty index. Does no I/O.
    pub(super) fn new(directory: &Directory, id: FileId) -> Self {
        let copy_paths = match id {
            FileId::Snapshot(_) => vec![directory.get_path(id)],
            _ => directory.get_copy_paths(id).into(),
        };
        Self {
            id,
            copy_paths,
            index: Vec::new(),
            encoded_bytes: 0,
            file_bytes: 0,
            filter_bytes: 0,
        }
    }

    /// Verifies every block of every copy, and indexes those that are readable in any copy.
    pub(super) fn open(directory: &Directory, id: FileId) -> io::Result<(Self, RunDamage)> {
        let (mut run, mut damage) = (Self::new(directory, id), RunDamage::default());
        let mut offset = 0;
        if run.is_format_1() {
            offset = format_1::MAGIC.len() as u64;
            let mut magic = [0; format_1::MAGIC.len()];
            let result =
                File::open(&run.copy_paths[0]).and_then(|file| file.read_exact_at(&mut magic, 0));
            disk::capture_read_error(result, &mut damage.read_error)?;
            damage.is_data_lost = magic != *format_1::MAGIC;
        }
        loop {
            let mut best = RawBlock::default();
            for path in &run.copy_paths {
                let block = run.read_raw_block(path, offset, &mut damage.read_error)?;
                if block.body.is_none() && !damage.damaged_paths.contains(path) {
                    damage.damaged_paths.push(path.clone());
                }
                if block.body.is_some() || best.length.is_none() {
                    best = block;
                }
            }
            match best.body.as_deref().and_then(decompress_changes) {
                Some(changes) if changes.is_empty() => break,
                Some(changes) => run.index_block(&changes, offset),
                None => damage.is_data_lost = true,
            }
            let Some(length) = best.length else { break };
            offset += length as u64;
        }
        if damage.is_data_lost {
            damage.damaged_paths.clone_from(&run.copy_paths);
        }
        run.file_bytes = offset;
        run.index.shrink_to_fit();
        Ok((run, damage))
    }

    pub(crate) fn is_format_1(&self) -> bool {
        matches!(self.id, FileId::Snapshot(_))
    }

    /// Seeds the checksums, so that a block of a deleted run cannot pass for one of this run.
    pub(crate) fn get_salt(&self) -> u32 {
        self.id.get_last_generation() as u32
    }

    /// Appends the block at `offset` to the index, unless it is empty.
    pub(crate) fn index_block(&mut self, changes: &[Change], offset: u64) {
        let Some(first) = changes.first() else { return };
        let mut filter = BloomFilter::default();
        if self.filter_bytes < MAX_FILTER_BYTES {
            let hashes = Vec::from_iter(changes.iter().map(|change| KeyHash::new(&change.key)));
            filter = BloomFilter::new(&hashes);
            self.filter_bytes += filter.size_bytes();
        }
        self.index.push(BlockIndexEntry {
            first_key: first.key.as_str().into(),
            filter,
            offset,
        });
        let sizes = changes.iter().map(Change::estimate_encoded_bytes);
        self.encoded_bytes += sizes.sum::<usize>();
    }

    /// Frees Bloom filters until they use at most `max_bytes`. A lookup in a block without a
    /// filter reads the block.
    pub(super) fn truncate_filters(&mut self, max_bytes: usize) {
        for block in self.index.iter_mut().rev() {
            if self.filter_bytes <= max_bytes {
                break;
            }
            self.filter_bytes -= std::mem::take(&mut block.filter).size_bytes();
        }
    }

    pub(crate) fn find_change(
        &self,
        key: &str,
        cache: &mut BlockCache,
    ) -> io::Result<Option<Change>> {
        let may_contain = |index: &usize| self.index[*index].filter.may_contain(KeyHash::new(key));
        let Some(block_index) = self.find_block(key).filter(may_contain) else {
            return Ok(None);
        };
        let changes = match cache.take() {
            Some((cached_index, changes)) if cached_index == block_index => changes,
            _ => self.read_block(block_index)?,
        };
        let (_, changes) = cache.insert((block_index, changes));
        let position = changes.binary_search_by(|change| change.key.as_str().cmp(key));
        Ok(position.ok().map(|position| changes[position].clone()))
    }

    /// The changes whose key is `start_key` or greater, read one block at a time.
    pub(crate) fn iter_from<'a>(
        &'a self,
        start_key: &'a str,
    ) -> impl Iterator<Item = io::Result<Change>> {
        (self.find_block(start_key).unwrap_or(0)..self.index.len()).flat_map(move |block_index| {
            let (changes, error) = match self.read_block(block_index) {
                Ok(changes) => (changes, None),
                Err(error) => (Vec::new(), Some(Err(error))),
            };
            changes
                .into_iter()
                .skip_while(move |change| *change.key < *start_key)
                .map(Ok)
                .chain(error)
        })
    }

    /// The index of the only block that can hold `key`.
    fn find_block(&self, key: &str) -> Option<usize> {
        self.index
            .partition_point(|block| &*block.first_key <= key)
            .checked_sub(1)
    }

    /// Reads the first copy in which the block is intact.
    fn read_block(&self, block_index: usize) -> io::Result<Vec<Change>> {
        let offset = self.index[block_index].offset;
        for path in &self.copy_paths {
            let body = self.read_raw_block(path, offset, &mut None)?.body;
            if let Some(changes) = body.as_deref().and_then(decompress_changes) {
                return Ok(changes);
            }
        }
        let message = format!("the block at offset {offset} of {} is damaged", self.id);
        Err(io::Error::new(io::ErrorKind::InvalidData, message))
    }

    /// Fails only for a reason other than damage, such as a lack of permission.
    fn read_raw_block(
        &self,
        path: &Path,
        offset: u64,
        read_error: &mut Option<io::Error>,
    ) -> io::Result<RawBlock> {
        let result = File::open(path).and_then(|file| {
            let mut header = [0; frame::HEADER_BYTES];
            file.read_exact_at(&mut header, offset)?;
            let length = if self.is_format_1() {
                format_1::parse_block_length(&header)
            } else {
                frame::parse_frame_length(&header)
            };
            let remaining_bytes = file.metadata()?.len().saturating_sub(offset);
            let Some(length) = length.filter(|length| *length as u64 <= remaining_bytes) else {
                return Ok(RawBlock::default());
            };
            let mut block = vec![0; length];
            disk::capture_read_error(file.read_exact_at(&mut block, offset), read_error)?;
            let body = if self.is_format_1() {
                format_1::verify_block(&block)
            } else {
                frame::parse_body(self.get_salt(), &block)
            };
            Ok(RawBlock {
                length: Some(length),
                body: body.map(<[u8]>::to_vec),
            })
        });
        disk::capture_read_error(result, read_error)
    }
}

/// Enforces `MAX_FILTER_BYTES`. `runs` are oldest first. The newest keep their filters, because
/// most lookups in them miss.
pub(super) fn enforce_filter_limit(runs: &mut [Run]) {
    let mut remaining_bytes = MAX_FILTER_BYTES;
    for run in runs.iter_mut().rev() {
        run.truncate_filters(remaining_bytes);
        remaining_bytes -= run.filter_bytes;
    }
}
