//! Flushing the memtable, merged with as many runs as the policy selects and the disk has space for.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Instant;

use tracing::{debug, warn};

use super::{Database, MAX_FLUSH_DELAY};
use crate::store::kv::compaction::{count_retained_runs, count_retained_runs_excluding};
use crate::store::kv::directory::{FileId, Generations};
use crate::store::kv::merge::{Memtable, merge_changes};
use crate::store::kv::run::{Run, enforce_filter_limit};
use crate::store::kv::run_writer::{RunSize, write_run};

/// Bounds the cost of a lookup while merges are deferred for lack of disk space.
const MAX_RUN_COUNT: usize = 32;

impl Database {
    /// Merges the memtable and the newest runs into one run. The database stays readable if
    /// this fails.
    pub(crate) fn flush_memtable(&mut self) -> io::Result<()> {
        self.flush_within_budget(self.directory.get_merge_budget_bytes())
    }

    /// Defers the part of the merge that needs more than `budget_bytes` of disk space.
    pub(crate) fn flush_within_budget(&mut self, budget_bytes: u64) -> io::Result<()> {
        self.wal = None;
        self.merge_limit
            .take_if(|(_, expiry)| *expiry <= Instant::now());
        let preferred_count = self.count_preferred_retained_runs();
        loop {
            let budget_bytes = budget_bytes.min(self.merge_limit.map_or(u64::MAX, |limit| limit.0));
            let retained_count = self.count_retained_runs_within(preferred_count, budget_bytes);
            let is_deferred = retained_count > preferred_count;
            let is_merge = retained_count < self.runs.len();
            let result = if is_deferred && self.memtable.is_empty() {
                Ok(())
            } else {
                self.replace_runs(
                    retained_count,
                    if is_merge { budget_bytes } else { u64::MAX },
                )
            };
            match result {
                // The estimate was too low, or a quota applies.
                Err(error) if is_merge && is_out_of_space(&error) => {
                    let limit_bytes = self
                        .estimate_merge_disk_bytes(retained_count)
                        .min(budget_bytes)
                        / 2;
                    self.merge_limit = Some((limit_bytes, Instant::now() + MAX_FLUSH_DELAY));
                }
                Err(error) => return Err(error),
                Ok(()) => {
                    if is_deferred {
                        debug!(
                            directory = %self.directory.0.display(),
                            budget_bytes,
                            "deferred a merge for lack of disk space"
                        );
                    } else {
                        (self.pending_repair, self.read_error) = (None, None);
                    }
                    self.flush_deadline = is_deferred.then(|| Instant::now() + MAX_FLUSH_DELAY);
                    return Ok(());
                }
            }
        }
    }

    /// Replaces the memtable, and all runs but the oldest `retained_count`, with one run.
    fn replace_runs(&mut self, retained_count: usize, max_disk_bytes: u64) -> io::Result<()> {
        if retained_count >= MAX_RUN_COUNT {
            let message = format!(
                "the limit of {MAX_RUN_COUNT} runs is reached, with no space to merge them"
            );
            return Err(io::Error::new(ErrorKind::StorageFull, message));
        }
        let size = RunSize {
            encoded_bytes: self.estimate_merge_encoded_bytes(retained_count),
            max_disk_bytes,
        };
        let (retained_runs, merged_runs) = self.runs.split_at_mut(retained_count);
        // The new run's filters take their memory.
        merged_runs
            .iter_mut()
            .for_each(|run| run.truncate_filters(0));
        let newest_retained = retained_runs.last();
        let generations = Generations {
            first: newest_retained.map_or(0, |run| run.id.get_last_generation() + 1),
            last: self.next_generation,
        };
        // A tombstone is needed only while an older run may hold its key.
        let changes = merge_changes(&self.memtable, merged_runs, "")
            .filter(|change| retained_count > 0 || !matches!(change, Ok(c) if c.value.is_none()));
        let run = write_run(&self.directory, generations, size, changes)?;
        debug!(
            directory = %self.directory.0.display(),
            run = %run.id,
            merged_run_count = merged_runs.len(),
            encoded_bytes = run.encoded_bytes,
            "flushed the memtable"
        );
        self.runs.truncate(retained_count);
        self.runs.push(run);
        enforce_filter_limit(&mut self.runs);
        self.next_generation += 1;
        self.memtable = Memtable::default();
        self.remove_replaced_files()
    }

    fn remove_replaced_files(&mut self) -> io::Result<()> {
        if let Some(damaged_paths) = &mut self.pending_repair {
            let is_live =
                |path: &PathBuf| self.runs.iter().any(|run| run.copy_paths.contains(path));
            for path in damaged_paths.extract_if(.., |path| !is_live(path)) {
                if let Err(error) = self.directory.quarantine_file(&path) {
                    warn!(path = %path.display(), %error, "cannot quarantine a damaged file");
                }
            }
        }
        let live_files: Vec<FileId> = self.runs.iter().map(|run| run.id).collect();
        self.directory.remove_obsolete_files(&live_files)
    }

    fn list_run_sizes(&self) -> Vec<usize> {
        self.runs.iter().map(|run| run.encoded_bytes).collect()
    }

    /// How many runs a flush retains if disk space is not a constraint.
    fn count_preferred_retained_runs(&self) -> usize {
        if self.pending_repair.is_some() || self.runs.iter().any(Run::is_format_1) {
            return 0;
        }
        count_retained_runs(
            &self.list_run_sizes(),
            self.memtable.estimate_encoded_bytes(),
            self.usage.estimate_encoded_bytes(),
        )
    }

    fn count_retained_runs_within(&self, preferred_count: usize, budget_bytes: u64) -> usize {
        let excluded_count = (preferred_count..self.runs.len())
            .find(|count| self.estimate_merge_disk_bytes(*count) < budget_bytes)
            .unwrap_or(self.runs.len());
        if excluded_count == preferred_count {
            return preferred_count;
        }
        let memtable_bytes = self.memtable.estimate_encoded_bytes();
        count_retained_runs_excluding(&self.list_run_sizes(), memtable_bytes, excluded_count)
    }

    /// The size of the new run before compression.
    fn estimate_merge_encoded_bytes(&self, retained_count: usize) -> usize {
        if retained_count == 0 {
            return self.usage.estimate_encoded_bytes();
        }
        self.list_run_sizes()[retained_count..]
            .iter()
            .sum::<usize>()
            + self.memtable.estimate_encoded_bytes()
    }

    /// The size of both copies of the new run, at the compression ratio of the merged runs.
    fn estimate_merge_disk_bytes(&self, retained_count: usize) -> u64 {
        let merged_runs = &self.runs[retained_count..];
        let file_bytes: u64 = merged_runs.iter().map(|run| run.file_bytes).sum();
        let encoded_bytes: usize = merged_runs.iter().map(|run| run.encoded_bytes).sum();
        let new_encoded_bytes = self.estimate_merge_encoded_bytes(retained_count) as u64;
        2 * new_encoded_bytes * file_bytes / encoded_bytes.max(1) as u64
    }
}

fn is_out_of_space(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded
    )
}
