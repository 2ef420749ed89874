//! A write-ahead log in two identical files, so that damage to one of them loses nothing.
//!
//! Each commit is a store frame that holds its sequence number and its encoded changes.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use super::change::{Change, decode_changes};
use super::directory::{Directory, FileId};
use crate::store::{disk, frame};
use crate::util::atomic_file;

/// The unit of reading, so that a bad sector costs only the commits that overlap its page.
const READ_BLOCK_BYTES: usize = 4 << 10;
/// One commit whose sync was deferred, and the commit that is being synced.
const MAX_UNSYNCED_COMMITS: usize = 2;

pub(super) struct MirroredLog {
    copy_paths: [PathBuf; 2],
    salt: u32,
    commit_count: u64,
    size_bytes: usize,
}

/// The result of [`MirroredLog::replay`].
pub(super) struct Replay {
    /// Oldest first.
    pub changes: Vec<Change>,
    pub damaged_paths: Vec<PathBuf>,
    pub is_data_lost: bool,
    /// The last appends did not reach one copy, as after a power cut. That is not damage.
    pub is_append_interrupted: bool,
    pub read_error: Option<io::Error>,
}

/// One copy of the log, as read from disk.
#[derive(Default)]
pub(super) struct LogCopy {
    /// Unreadable blocks are zeroed.
    contents: Vec<u8>,
    exists: bool,
    read_error: Option<io::Error>,
}

impl LogCopy {
    fn read_file(path: &Path) -> io::Result<Self> {
        let mut read_error = None;
        let opened = File::open(path).and_then(|file| Ok(Some((file.metadata()?.len(), file))));
        match disk::capture_read_error(opened, &mut read_error)? {
            Some((length, file)) => Self::read_blocks(length as usize, |block, offset| {
                file.read_exact_at(block, offset)
            }),
            None => Ok(Self {
                read_error,
                ..Self::default()
            }),
        }
    }

    pub(super) fn read_blocks(
        length: usize,
        read_at: impl Fn(&mut [u8], u64) -> io::Result<()>,
    ) -> io::Result<Self> {
        let (mut contents, mut read_error) = (vec![0; length], None);
        for (index, block) in contents.chunks_mut(READ_BLOCK_BYTES).enumerate() {
            let offset = (index * READ_BLOCK_BYTES) as u64;
            disk::capture_read_error(read_at(block, offset), &mut read_error)?;
        }
        Ok(Self {
            contents,
            exists: true,
            read_error,
        })
    }
}

impl MirroredLog {
    /// Does no I/O.
    pub(super) fn new(directory: &Directory, generation: u64) -> Self {
        Self {
            copy_paths: directory.get_copy_paths(FileId::Log(generation)),
            salt: generation as u32,
            commit_count: 0,
            size_bytes: 0,
        }
    }

    pub(crate) fn size_bytes(&self) -> usize {
        self.size_bytes
    }

    /// Reads the commits that are intact in either copy. The log can be appended to afterwards,
    /// unless a copy is damaged or an append was interrupted.
    pub(super) fn replay(&mut self) -> io::Result<Replay> {
        let [first, second] = self.copy_paths.each_ref().map(|it| LogCopy::read_file(it));
        Ok(self.replay_copies([first?, second?]))
    }

    pub(super) fn replay_copies(&mut self, copies: [LogCopy; 2]) -> Replay {
        let mut commits = BTreeMap::new();
        let intact_sizes = copies.each_ref().map(|LogCopy { contents, .. }| {
            let mut intact_bytes = 0;
            for body in frame::find_frames(self.salt, contents) {
                let frame_bytes = frame::HEADER_BYTES + body.len();
                if let Ok((sequence, encoded)) = postcard::take_from_bytes::<u64>(&contents[body])
                    && let Some(changes) = decode_changes(encoded)
                {
                    intact_bytes += frame_bytes;
                    commits.insert(sequence, (frame_bytes, changes));
                }
            }
            intact_bytes
        });
        self.commit_count = commits.len() as u64;
        self.size_bytes = commits.values().map(|(frame_bytes, _)| frame_bytes).sum();
        let has_gap = !commits.keys().copied().eq(0..self.commit_count);
        let [first, second] = &copies;
        // A power cut can leave either copy without its last commits, or with a torn one.
        let shorter = usize::from(second.contents.len() < first.contents.len());
        let last_frames = commits.values().rev().take(MAX_UNSYNCED_COMMITS);
        let max_missing_bytes: usize = last_frames.map(|(frame_bytes, _)| frame_bytes).sum();
        let (short_copy, long_copy) = (&copies[shorter].contents, &copies[1 - shorter].contents);
        let is_append_interrupted = !has_gap
            && copies.iter().all(|it| it.exists && it.read_error.is_none())
            && intact_sizes[shorter] == short_copy.len()
            && short_copy.len() < long_copy.len()
            && long_copy.starts_with(short_copy)
            && self.size_bytes - short_copy.len() <= max_missing_bytes;
        if is_append_interrupted {
            // A copy that was truncated at one of its last commits looks the same.
            let path = self.copy_paths[shorter].display();
            tracing::info!(%path, "the last write did not reach this copy of a key-value log");
        }
        let is_damaged = |index: &usize| {
            has_gap
                || copies[*index].read_error.is_some()
                || [copies[*index].contents.len(), intact_sizes[*index]] != [self.size_bytes; 2]
        };
        let damaged_paths: Vec<_> = (0..copies.len())
            .filter(|index| !is_append_interrupted && is_damaged(index))
            .map(|index| self.copy_paths[index].clone())
            .collect();
        let is_complete =
            !has_gap && self.size_bytes == first.contents.len().max(second.contents.len());
        let read_error = copies.into_iter().find_map(|copy| copy.read_error);
        Replay {
            is_data_lost: (damaged_paths.len() == self.copy_paths.len() && !is_complete)
                || (read_error.is_some() && commits.is_empty()),
            changes: commits.into_values().flat_map(|commit| commit.1).collect(),
            damaged_paths,
            is_append_interrupted,
            read_error,
        }
    }

    /// Returns once both copies are synced, or only written if `is_sync_deferred`. After an error
    /// the log must be replayed before use.
    pub(super) fn append(
        &mut self,
        encoded_changes: &[u8],
        is_sync_deferred: bool,
    ) -> io::Result<()> {
        let frame = frame::build_frame(self.salt, &self.commit_count, encoded_changes);
        // Both files exist before either is written, so a missing copy is always damage.
        let mut files = Vec::new();
        for path in &self.copy_paths {
            let mut options = File::options();
            let file = options.append(true).create(true).mode(0o600).open(path)?;
            let previous_length = file.metadata()?.len();
            files.push((file, previous_length));
        }
        if files.iter().any(|(_, length)| *length == 0) {
            atomic_file::sync_parent(&self.copy_paths[0])?;
        }
        // One copy is synced before the other is written, so a power cut tears at most one.
        let result = files.iter_mut().try_for_each(|(file, _)| {
            file.write_all(&frame)?;
            if is_sync_deferred {
                Ok(())
            } else {
                file.sync_data()
            }
        });
        if result.is_ok() {
            self.commit_count += 1;
            self.size_bytes += frame.len();
        } else {
            // Otherwise a commit that was reported as failed could be replayed.
            for (file, previous_length) in files {
                let _ = file
                    .set_len(previous_length)
                    .and_then(|()| file.sync_data());
            }
        }
        result
    }
}
