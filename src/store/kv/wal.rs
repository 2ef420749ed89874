//! The two kinds of write-ahead log behind one interface.

use std::fs::File;
use std::io;

use super::change::ZSTD_LEVEL;
use super::directory::{Directory, FileId};
use super::mirrored_log::MirroredLog;
use crate::store::Journal;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum WalKind {
    /// For event data: one compressed copy in sled, with one sync per commit.
    Sled,
    /// For small data that cannot be recreated: two copies, and no sled instance to keep in memory.
    Mirrored,
}

impl WalKind {
    /// The size of the log or of the memtable at which the memtable is flushed.
    pub(crate) fn get_flush_threshold_bytes(self) -> usize {
        match self {
            Self::Sled => 768 << 10,
            Self::Mirrored => 64 << 10,
        }
    }
}

pub(super) enum Wal {
    Sled(Box<Journal>),
    Mirrored(MirroredLog),
}

impl Wal {
    pub(super) fn create(
        kind: WalKind,
        directory: &Directory,
        generation: u64,
    ) -> io::Result<Self> {
        directory.create()?;
        Ok(match kind {
            WalKind::Sled => {
                let journal = Journal::create(&directory.get_path(FileId::Journal(generation)))?;
                File::create(directory.get_path(FileId::JournalMarker(generation)))?;
                Self::Sled(Box::new(journal))
            }
            WalKind::Mirrored => Self::Mirrored(MirroredLog::new(directory, generation)),
        })
    }

    /// Returns after the sync, which only a mirrored log can defer. After an error the log must not
    /// be appended to.
    pub(super) fn append(
        &mut self,
        encoded_changes: &[u8],
        is_sync_deferred: bool,
    ) -> io::Result<()> {
        match self {
            Self::Sled(journal) => {
                journal.append(zstd::bulk::compress(encoded_changes, ZSTD_LEVEL)?.into())
            }
            Self::Mirrored(log) => log.append(encoded_changes, is_sync_deferred),
        }
    }

    pub(crate) fn size_bytes(&self) -> usize {
        match self {
            Self::Sled(journal) => journal.size_bytes(),
            Self::Mirrored(log) => log.size_bytes(),
        }
    }
}
