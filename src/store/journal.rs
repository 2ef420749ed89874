//! A standalone WAL generation, which is the write-ahead log of the state namespace in [`super::kv`].

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;

use super::disk;
use super::wal::{self, Entry, Generation};
use crate::util::atomic_file;

/// Holds the last commit's serial number and its complement. It is written after the commit's sync
/// and never synced itself, so it is never ahead of the log. That distinguishes a truncated log
/// from one whose last write was torn by a power cut.
const HIGH_WATER_MARK_FILE: &str = "tip";

/// Only the process that created a journal appends to it, and never after a failed append.
pub(crate) struct Journal {
    generation: Generation,
    high_water_mark_file: Option<File>,
    last_serial: u64,
}

pub(crate) struct RecoveredJournal {
    /// Oldest first.
    pub commits: Vec<Bytes>,
    /// No synced commit is missing. A torn last commit is expected after a power cut.
    pub is_intact: bool,
    /// Set if the journal could not be read, in which case it is not intact.
    pub read_error: Option<io::Error>,
}

impl Journal {
    pub(crate) fn create(directory: &Path) -> io::Result<Self> {
        atomic_file::create_directory(directory)?;
        let generation = Generation::create(directory);
        // On a full disk, every retry would leave a directory behind.
        let generation = generation.inspect_err(|_| disk::remove_path(directory))?;
        Ok(Self {
            generation,
            high_water_mark_file: File::create(directory.join(HIGH_WATER_MARK_FILE)).ok(),
            last_serial: 0,
        })
    }

    /// Returns after the sync.
    pub(crate) fn append(&mut self, commit: Bytes) -> io::Result<()> {
        self.last_serial += 1;
        let entry = Entry {
            queue: String::new(),
            checkpoint: None,
            blocks: vec![commit],
        };
        self.generation.commit(self.last_serial, &[entry])?;
        let words = [self.last_serial, !self.last_serial].map(u64::to_le_bytes);
        if let Some(high_water_mark) = &self.high_water_mark_file {
            let _ = high_water_mark.write_all_at(words.as_flattened(), 0);
        }
        Ok(())
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.generation.bytes
    }

    pub(crate) fn read(directory: &Path) -> io::Result<RecoveredJournal> {
        let mut read_error = None;
        let generations =
            disk::capture_read_error(wal::list_generations(directory), &mut read_error)?;
        let high_water_mark = read_high_water_mark(directory);
        let Some(path) = generations.first() else {
            // Without a high-water mark, a power cut interrupted `create` and nothing is lost.
            return Ok(RecoveredJournal {
                commits: Vec::new(),
                is_intact: high_water_mark.is_none() && read_error.is_none(),
                read_error,
            });
        };
        let contents = disk::capture_read_error(wal::read_generation(path), &mut read_error)?;
        // Every generation starts with an empty commit whose serial number is 0.
        let mut expected_serials = 0..contents.last_serial.max(high_water_mark.unwrap_or(0) + 1);
        let is_intact = expected_serials.all(|serial| contents.commits.contains_key(&serial));
        let entries = contents.commits.into_values().flatten();
        Ok(RecoveredJournal {
            commits: entries.flat_map(|entry| entry.blocks).collect(),
            is_intact,
            read_error,
        })
    }
}

fn read_high_water_mark(directory: &Path) -> Option<u64> {
    let bytes = fs::read(directory.join(HIGH_WATER_MARK_FILE)).ok()?;
    let serial = u64::from_le_bytes(*bytes.first_chunk()?);
    (bytes[8..] == (!serial).to_le_bytes()).then_some(serial)
}
