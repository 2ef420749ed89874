//! The queue metadata outside the WAL: the checkpoint and the high-water mark.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::disk::{self, Disk};
use super::frame;
use super::gaps::PendingGaps;
use super::range_set::RangeSet;
use crate::util::atomic_file;

pub(crate) const FORMAT: u32 = 2;
const CHECKPOINT_FILES: [&str; 2] = ["marks.a", "marks.b"];
const HIGH_WATER_MARK_FILE: &str = "tip";
/// Lets the file grow without allocating a block on a full disk.
const PADDING_BYTES: usize = 4096;

/// A queue's state without its records. The highest `version` takes precedence.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct QueueCheckpoint {
    pub version: u64,
    pub next_seq: u64,
    pub cursor: RangeSet,
    pub gaps: PendingGaps,
}

/// Saved as two copies, overwritten in place one after the other. Unlike a rename, that works on a
/// full disk, where the cursors must be saved before delivered segments can be deleted.
#[derive(Serialize, Deserialize)]
pub(super) struct Checkpoint {
    /// The first field in every format.
    pub format: u32,
    /// The serial of the last commit that this checkpoint covers.
    pub serial: u64,
    pub queues: Vec<(String, QueueCheckpoint)>,
}

impl Checkpoint {
    pub(super) fn save(&self, disk: &Disk) -> io::Result<()> {
        atomic_file::create_directory(&disk.root)?;
        let mut bytes = frame::build_frame(0, self, &[]);
        bytes.resize(bytes.len().next_multiple_of(PADDING_BYTES), 0);
        let mut paths = CHECKPOINT_FILES.map(|name| disk.root.join(name));
        // If only one copy is valid, it is overwritten last.
        paths.sort_by_cached_key(|path| matches!(read_frame_file::<u32>(path), Ok(Some(_))));
        for path in paths {
            let file = open_in_place(&path)?;
            file.write_all_at(&bytes, 0)?;
            file.sync_data()?;
        }
        Ok(())
    }

    /// The valid copies.
    pub(super) fn load(disk: &Disk) -> io::Result<Vec<Self>> {
        read_copies(disk)
    }

    pub(crate) fn read_newest_format(disk: &Disk) -> io::Result<Option<u32>> {
        Ok(read_copies(disk)?.into_iter().max())
    }
}

/// The position of the last commit. It is written after each commit and never synced, so it may lag
/// behind the WAL but is never ahead: a WAL that ends before it has lost its tail.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct HighWaterMark {
    pub serial: u64,
    /// Each queue's next sequence number.
    pub queues: Vec<(String, u64)>,
}

impl HighWaterMark {
    pub(super) fn open(disk: &Disk) -> io::Result<File> {
        open_in_place(&disk.root.join(HIGH_WATER_MARK_FILE))
    }

    pub(super) fn write(&self, file: &File) -> io::Result<()> {
        file.write_all_at(&frame::build_frame(0, self, &[]), 0)
    }

    pub(super) fn load(disk: &Disk) -> io::Result<Self> {
        Ok(read_frame_file(&disk.root.join(HIGH_WATER_MARK_FILE))?.unwrap_or_default())
    }
}

fn open_in_place(path: &Path) -> io::Result<File> {
    let is_new = !path.exists();
    let file = File::options()
        .write(true)
        .create(true)
        .truncate(false)
        .mode(0o600)
        .open(path)?;
    if is_new {
        atomic_file::sync_parent(path)?;
    }
    Ok(file)
}

fn read_copies<T: DeserializeOwned>(disk: &Disk) -> io::Result<Vec<T>> {
    let copies = CHECKPOINT_FILES
        .iter()
        .map(|name| read_frame_file(&disk.root.join(name)));
    copies.filter_map(Result::transpose).collect()
}

/// `None` if the file is missing or damaged.
fn read_frame_file<T: DeserializeOwned>(path: &Path) -> io::Result<Option<T>> {
    let bytes = disk::default_if_damaged(fs::read(path))?;
    Ok(frame::parse_body(0, &bytes).and_then(|body| postcard::from_bytes(body).ok()))
}
