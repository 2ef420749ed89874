//! An open namespace: lookups, scans and commits.

mod flush;

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use super::change::{Batch, Change, Entry, Limits, Usage};
use super::directory::Directory;
use super::error::Damage;
use super::merge::{Memtable, merge_changes};
use super::recovery::recover_directory;
use super::run::{BlockCache, Run};
use super::wal::{Wal, WalKind};
use crate::store::frame;

/// Maximum time for which a change is only in a sled journal, which has one copy.
const MAX_FLUSH_DELAY: Duration = Duration::from_hours(1);

/// After an I/O error from a commit, drop it and open it again.
pub(super) struct Database {
    directory: Directory,
    wal_kind: WalKind,
    /// Oldest first.
    runs: Vec<Run>,
    memtable: Memtable,
    wal: Option<Wal>,
    next_generation: u64,
    usage: Usage,
    flush_deadline: Option<Instant>,
    /// Set until a flush has rewritten all recovered data. It then quarantines these files.
    pending_repair: Option<Vec<PathBuf>>,
    /// Why recovery left out data that may be readable later. Cleared by the repair.
    read_error: Option<io::Error>,
    /// After a merge has run out of space: a lower disk budget for merges, and when it expires.
    merge_limit: Option<(u64, Instant)>,
}

/// The changes of a batch that have an effect, ready for [`Database::commit`].
pub(super) struct PreparedBatch {
    changes: Vec<Change>,
    /// The namespace's usage after the commit.
    pub usage: Usage,
    /// For each change in the batch, whether it is within the limits.
    pub accepted: Vec<bool>,
    pub is_sync_deferred: bool,
}

impl Database {
    /// Writes nothing.
    pub(super) fn open(
        directory: &Directory,
        wal_kind: WalKind,
    ) -> io::Result<(Self, Option<Damage>)> {
        let recovery = recover_directory(directory)?;
        let mut usage = Usage::default();
        for change in merge_changes(&recovery.memtable, &recovery.runs, "") {
            usage = usage.replace_share(Usage::default(), change?.get_usage());
        }
        let is_damaged = recovery.is_data_lost || !recovery.damaged_paths.is_empty();
        let damage = is_damaged.then(|| Damage {
            directory: directory.0.clone(),
            recovered_key_count: usage.key_count,
            is_data_lost: recovery.is_data_lost,
        });
        let has_single_copy_data = recovery.runs.iter().any(Run::is_format_1)
            || (wal_kind == WalKind::Sled && !recovery.memtable.is_empty());
        let needs_repair = is_damaged || recovery.is_append_interrupted;
        let database = Self {
            directory: directory.clone(),
            wal_kind,
            runs: recovery.runs,
            memtable: recovery.memtable,
            wal: recovery.wal,
            next_generation: recovery.next_generation,
            usage,
            flush_deadline: (needs_repair || has_single_copy_data).then(Instant::now),
            pending_repair: needs_repair.then_some(recovery.damaged_paths),
            read_error: recovery.read_error,
            merge_limit: None,
        };
        Ok((database, damage))
    }

    pub(super) fn usage(&self) -> Usage {
        self.usage
    }

    pub(super) fn read_error(&self) -> Option<&io::Error> {
        self.read_error.as_ref()
    }

    pub(super) fn is_repair_due(&self) -> bool {
        self.pending_repair.is_some() && self.is_flush_due()
    }

    pub(crate) fn damaged_paths(&self) -> &[PathBuf] {
        self.pending_repair.as_deref().unwrap_or_default()
    }

    pub(super) fn get(&self, key: &str) -> io::Result<Option<Entry>> {
        let change = self.find_change(key, &mut vec![None; self.runs.len()])?;
        Ok(change.and_then(Change::into_entry))
    }

    /// `caches` has one element for each run.
    fn find_change(&self, key: &str, caches: &mut [BlockCache]) -> io::Result<Option<Change>> {
        if let Some(change) = self.memtable.get(key) {
            return Ok(Some(change.clone()));
        }
        for (run, cache) in self.runs.iter().zip(caches).rev() {
            if let Some(change) = run.find_change(key, cache)? {
                return Ok(Some(change));
            }
        }
        Ok(None)
    }

    /// The entries whose key starts with `prefix` and is greater than `after`, in key order.
    pub(super) fn scan<'a>(
        &'a self,
        prefix: &'a str,
        after: Option<&'a str>,
    ) -> impl Iterator<Item = io::Result<Entry>> {
        merge_changes(&self.memtable, &self.runs, prefix.max(after.unwrap_or("")))
            .filter(move |change| !matches!(change, Ok(change) if Some(&*change.key) == after))
            .take_while(move |change| change.as_ref().map_or(true, |c| c.key.starts_with(prefix)))
            .filter_map(|change| change.map(Change::into_entry).transpose())
    }

    /// Computes the effect of `batch`, omitting each change that would exceed `limits`.
    pub(crate) fn prepare_batch(
        &self,
        batch: Batch,
        limits: Option<Limits>,
    ) -> io::Result<PreparedBatch> {
        let mut caches = vec![None; self.runs.len()];
        let (mut usage, mut accepted) = (self.usage, Vec::new());
        let mut staged = HashMap::<String, Change>::new();
        for change in batch.0 {
            let old_share = match staged.get(&change.key) {
                Some(staged_change) => staged_change.get_usage(),
                None => self
                    .find_change(&change.key, &mut caches)?
                    .map_or_default(|stored_change| stored_change.get_usage()),
            };
            let new_usage = usage.replace_share(old_share, change.get_usage());
            let is_accepted = limits.is_none_or(|it| it.allows_transition(usage, new_usage));
            if is_accepted && (change.value.is_some() || old_share.key_count > 0) {
                usage = new_usage;
                staged.insert(change.key.clone(), change);
            }
            accepted.push(is_accepted);
        }
        let mut changes = Vec::from_iter(staged.into_values());
        // Sorted keys compress better.
        changes.sort_unstable_by(|left, right| left.key.cmp(&right.key));
        Ok(PreparedBatch {
            is_sync_deferred: false,
            changes,
            usage,
            accepted,
        })
    }

    /// Returns [`PreparedBatch::accepted`] once the changes are durable.
    pub(super) fn commit(&mut self, batch: PreparedBatch) -> io::Result<Vec<bool>> {
        if batch.changes.is_empty() {
            return Ok(batch.accepted);
        }
        let wal_bytes = self.wal.as_ref().map_or(0, Wal::size_bytes);
        let threshold_bytes = self.wal_kind.get_flush_threshold_bytes();
        if wal_bytes.max(self.memtable.memory_bytes()) >= threshold_bytes || self.is_repair_due() {
            self.flush_memtable()?;
        }
        let mut encoded = Vec::new();
        for change in &batch.changes {
            frame::encode_value(change, &mut encoded);
        }
        self.get_or_create_wal()?
            .append(&encoded, batch.is_sync_deferred)?;
        for change in batch.changes {
            self.memtable.insert(change);
        }
        self.usage = batch.usage;
        if self.wal_kind == WalKind::Sled {
            self.flush_deadline
                .get_or_insert_with(|| Instant::now() + MAX_FLUSH_DELAY);
        }
        Ok(batch.accepted)
    }

    fn get_or_create_wal(&mut self) -> io::Result<&mut Wal> {
        let wal = match self.wal.take() {
            Some(wal) => wal,
            None => {
                let wal = Wal::create(self.wal_kind, &self.directory, self.next_generation)?;
                self.next_generation += 1;
                wal
            }
        };
        Ok(self.wal.insert(wal))
    }

    pub(crate) fn is_flush_due(&self) -> bool {
        self.flush_deadline.is_some_and(|it| it <= Instant::now())
    }

    pub(crate) fn has_unflushed_changes(&self) -> bool {
        self.flush_deadline.is_some() || !self.memtable.is_empty()
    }
}
