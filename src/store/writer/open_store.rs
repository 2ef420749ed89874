//! The resources that the writer holds once the store's directory is locked and recovered.

use std::fs::File;
use std::io;

use zstd::bulk::Compressor;

use super::recovery::{self, DirectoryLock};
use super::rotation::WalWriter;
use crate::store::checkpoint::{FORMAT, HighWaterMark};
use crate::store::disk::Disk;
use crate::store::queues::Queues;
use crate::store::wal::Entry;

const ZSTD_LEVEL: i32 = 1;

pub(super) struct OpenStore {
    pub wal: WalWriter,
    pub high_water_mark_file: Option<File>,
    pub zstd: Compressor<'static>,
    /// The last field, so that it is dropped after the sealing thread has ended.
    _lock: DirectoryLock,
}

impl OpenStore {
    pub(super) fn new(queues: &Queues) -> io::Result<Self> {
        let (lock, zstd) = (
            recovery::lock_store(&queues.disk)?,
            Compressor::new(ZSTD_LEVEL)?,
        );
        queues.disk.update_free_space();
        queues
            .list_all()
            .iter()
            .for_each(|queue| queue.update_state(|_| ()));
        let recovered = recovery::recover_queues(queues)?;
        let has_old_format = recovered.has_old_format;
        let mut wal = WalWriter::new(queues.clone(), recovered);
        // The format number protects the whole data directory from an older binary, so the
        // migration does not wait for the first commit. If it fails, that commit repeats it.
        if has_old_format {
            match wal.seal_all() {
                Ok(()) => tracing::info!(format = FORMAT, "migrated the store"),
                Err(error) => {
                    tracing::warn!(format = FORMAT, %error, "cannot migrate the store yet")
                }
            }
        }
        Ok(Self {
            wal,
            high_water_mark_file: None,
            zstd,
            _lock: lock,
        })
    }

    pub(super) fn write_entries(&mut self, disk: &Disk, entries: &[Entry]) -> io::Result<()> {
        self.wal.commit(entries)?;
        disk.update_free_space();
        if self.high_water_mark_file.is_none() {
            self.high_water_mark_file = HighWaterMark::open(disk).ok();
        }
        Ok(())
    }
}
