//! WAL rotation: the active generation, the retired ones, and the thread that seals them.

use std::io;
use std::path::PathBuf;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::recovery::RecoveredWal;
use super::seal::SealJob;
use crate::store::disk;
use crate::store::queues::Queues;
use crate::store::wal::{Entry, Generation, WalError};

/// At a low event rate, records should not stay for days in the file that is being written. But
/// each new generation writes about 200 KB to the flash.
const MAX_GENERATION_AGE: Duration = Duration::from_secs(3600);

pub(super) struct WalWriter {
    queues: Queues,
    /// The serial of the last attempted commit.
    pub serial: u64,
    /// The checkpoint is missing or has an old format, or a commit failed and would otherwise be
    /// taken for one lost to damage.
    needs_checkpoint: bool,
    /// Created on demand, so that an idle store writes nothing.
    active: Option<Generation>,
    spare: Option<Generation>,
    /// The generations that take no more commits and are not sealed yet.
    retired: Vec<PathBuf>,
    retired_bytes: u64,
    sealer: Option<JoinHandle<io::Result<Option<Generation>>>>,
}

impl WalWriter {
    pub(super) fn new(queues: Queues, recovered: RecoveredWal) -> Self {
        Self {
            retired_bytes: (recovered.generation_paths.len() as u64).min(1)
                * queues.disk.get_generation_limit_bytes(),
            queues,
            serial: recovered.serial,
            needs_checkpoint: recovered.needs_checkpoint,
            active: None,
            spare: None,
            retired: recovered.generation_paths,
            sealer: None,
        }
    }

    /// Unsealed blocks are also held in memory, so this blocks while sealing is too far behind.
    pub(crate) fn wait_for_sealing(&mut self) -> io::Result<()> {
        let unsealed_bytes = self.retired_bytes + self.get_active_bytes();
        if unsealed_bytes > self.queues.disk.get_generation_limit_bytes() * 5 / 2 {
            self.join_sealer()?;
        }
        Ok(())
    }

    /// Durable on success. After a failure, `abandon` must follow.
    pub(super) fn commit(&mut self, entries: &[Entry]) -> io::Result<()> {
        if self.needs_checkpoint || (self.sealer.is_none() && !self.retired.is_empty()) {
            self.seal_all()?;
        }
        let generation = match self.active.take().or_else(|| self.spare.take()) {
            Some(generation) => generation,
            None => Generation::create(&self.queues.disk.root)?,
        };
        self.serial += 1;
        self.active.insert(generation).commit(self.serial, entries)
    }

    /// Stops using the active generation, because a sync that is retried after a failure proves
    /// nothing.
    pub(crate) fn abandon_active(&mut self) {
        let _ = self.join_sealer();
        self.needs_checkpoint = true;
        match self.active.take() {
            Some(unused) if unused.first_commit.is_none() => disk::remove_path(&unused.path),
            Some(generation) => self.retired.push(generation.path.clone()),
            None => {}
        }
    }

    /// Starts sealing in the background if the active generation is full or old, or a retired one
    /// exists.
    pub(crate) fn rotate_if_due(&mut self) -> io::Result<()> {
        if self.sealer.as_ref().is_some_and(JoinHandle::is_finished) {
            self.join_sealer()?;
        }
        let is_full = self.get_active_bytes() >= self.queues.disk.get_generation_limit_bytes();
        let first_commit = self
            .active
            .as_ref()
            .and_then(|generation| generation.first_commit);
        let is_old = first_commit.as_ref().map(Instant::elapsed) > Some(MAX_GENERATION_AGE);
        if self.sealer.is_some() || !(is_full || is_old || !self.retired.is_empty()) {
            return Ok(());
        }
        tracing::debug!(
            is_full,
            is_old,
            bytes = self.get_active_bytes(),
            "rotating the WAL"
        );
        let generation = self.retire_active();
        let sealing = SealJob::new(&self.queues, self.retired.clone(), self.serial);
        let disk = self.queues.disk.clone();
        let needs_spare = is_full && self.spare.is_none();
        let sealer = thread::Builder::new().name("seal".into()).spawn(move || {
            drop(generation);
            sealing.wait_for_readers();
            sealing.run()?;
            Ok(needs_spare
                .then(|| Generation::create(&disk.root).ok())
                .flatten())
        });
        self.sealer = Some(sealer?);
        Ok(())
    }

    /// Seals every generation and saves the checkpoint.
    pub(crate) fn seal_all(&mut self) -> io::Result<()> {
        // If the sealing thread failed, its work is repeated here.
        let _ = self.join_sealer();
        drop(self.retire_active());
        SealJob::new(&self.queues, self.retired.clone(), self.serial).run()?;
        self.clear_retired();
        Ok(())
    }

    /// Fails if the active generation was deleted.
    pub(crate) fn check_active(&self) -> io::Result<()> {
        match &self.active {
            Some(generation) => generation.check_exists(),
            None => Ok(()),
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.active.is_none() && self.retired.is_empty()
    }

    fn get_active_bytes(&self) -> u64 {
        self.active
            .as_ref()
            .map_or(0, |generation| generation.bytes as u64)
    }

    fn retire_active(&mut self) -> Option<Generation> {
        self.retired_bytes += self.get_active_bytes();
        let generation = self.active.take()?;
        self.retired.push(generation.path.clone());
        Some(generation)
    }

    fn join_sealer(&mut self) -> io::Result<()> {
        if let Some(sealer) = self.sealer.take() {
            let spare = sealer.join().map_err(|_| WalError::SealingPanicked)??;
            self.spare = self.spare.take().or(spare);
            self.clear_retired();
        }
        Ok(())
    }

    fn clear_retired(&mut self) {
        self.retired.clear();
        self.retired_bytes = 0;
        self.needs_checkpoint = false;
    }
}

impl Drop for WalWriter {
    fn drop(&mut self) {
        let _ = self.join_sealer();
        if let Some(spare) = self.spare.take() {
            disk::remove_path(&spare.path);
        }
    }
}
