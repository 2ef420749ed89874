//! Reading a namespace's directory into memory. Recovery writes nothing.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;

use super::change::decompress_changes;
use super::directory::{Directory, FileId};
use super::merge::Memtable;
use super::mirrored_log::MirroredLog;
use super::run::{Run, enforce_filter_limit};
use super::wal::Wal;
use crate::store::Journal;

#[derive(Default)]
pub(super) struct Recovery {
    /// Oldest first.
    pub runs: Vec<Run>,
    pub memtable: Memtable,
    /// The newest log, if it can be appended to.
    pub wal: Option<Wal>,
    pub next_generation: u64,
    /// Files that are damaged or missing.
    pub damaged_paths: Vec<PathBuf>,
    pub is_data_lost: bool,
    /// The last commit of a log has only one copy.
    pub is_append_interrupted: bool,
    /// An error that may be transient, from a file that was not recovered in full.
    pub read_error: Option<io::Error>,
}

/// Recovers every change that is readable.
pub(crate) fn recover_directory(directory: &Directory) -> io::Result<Recovery> {
    let files = directory.list_committed_files()?;
    let generations = || files.iter().map(|id| id.get_last_generation());
    let mut recovery = Recovery {
        next_generation: generations().max().map_or(0, |last| last + 1),
        ..Recovery::default()
    };
    recovery.open_runs(directory, &files)?;
    if recovery.runs.is_empty() {
        recovery.open_format_1_snapshot(directory, &files)?;
    }
    let newest_run = recovery.runs.last();
    let first_generation = newest_run.map_or(0, |run| run.id.get_last_generation() + 1);
    // Format 1 skipped a generation after each failed write, so a gap proves nothing there.
    if !newest_run.is_some_and(Run::is_format_1) {
        let first_log = generations().filter(|it| *it >= first_generation).min();
        recovery.is_data_lost |= first_log.is_some_and(|it| it != first_generation);
    }
    for &id in &files {
        match id {
            _ if id.get_last_generation() < first_generation => {}
            FileId::Log(generation) => recovery.replay_log(directory, generation)?,
            FileId::Journal(_) => recovery.replay_journal(directory.get_path(id))?,
            FileId::JournalMarker(generation) if !files.contains(&FileId::Journal(generation)) => {
                let journal_path = directory.get_path(FileId::Journal(generation));
                recovery.damaged_paths.push(journal_path);
                recovery.is_data_lost = true;
            }
            _ => {}
        }
    }
    recovery.read_error.take_if(|_| !recovery.is_data_lost);
    Ok(recovery)
}

impl Recovery {
    fn record_loss(&mut self, is_data_lost: bool, read_error: Option<io::Error>) {
        if is_data_lost {
            self.is_data_lost = true;
            self.read_error = read_error.or(self.read_error.take());
        }
    }

    /// Adds a run that is older than those already open.
    fn open_run(&mut self, directory: &Directory, id: FileId) -> io::Result<()> {
        let (run, damage) = Run::open(directory, id)?;
        self.record_loss(damage.is_data_lost, damage.read_error);
        self.damaged_paths.extend(damage.damaged_paths);
        self.runs.insert(0, run);
        enforce_filter_limit(&mut self.runs);
        Ok(())
    }

    /// Skips the inputs of a merge that was interrupted before it deleted them.
    fn open_runs(&mut self, directory: &Directory, files: &BTreeSet<FileId>) -> io::Result<()> {
        let mut first_covered = None;
        for &id in files.iter().rev() {
            if let FileId::Run(generations) = id
                && first_covered.is_none_or(|first| generations.last < first)
            {
                self.open_run(directory, id)?;
                self.is_data_lost |=
                    first_covered.is_some_and(|first| generations.last + 1 != first);
                first_covered = Some(generations.first);
            }
        }
        if let Some(previous_generation) = first_covered.and_then(|first| first.checked_sub(1)) {
            // A format-1 snapshot stays under the runs until there is space to merge it.
            let snapshot = FileId::Snapshot(previous_generation);
            match files.contains(&snapshot) {
                true => self.open_run(directory, snapshot)?,
                false => self.is_data_lost = true,
            }
        }
        Ok(())
    }

    /// Format 1 kept two snapshots and the journals since the older one. This uses the newest
    /// intact snapshot, or else the journals if they are complete, or else the readable blocks of
    /// the newest snapshot.
    fn open_format_1_snapshot(
        &mut self,
        directory: &Directory,
        files: &BTreeSet<FileId>,
    ) -> io::Result<()> {
        let mut newest_damaged = None;
        for &id in files.iter().rev() {
            if let FileId::Snapshot(_) = id {
                let (snapshot, damage) = Run::open(directory, id)?;
                if !damage.is_data_lost {
                    self.runs.push(snapshot);
                    return Ok(());
                }
                self.damaged_paths.extend(damage.damaged_paths);
                self.read_error = damage.read_error.or(self.read_error.take());
                newest_damaged.get_or_insert(snapshot);
            }
        }
        if newest_damaged.is_some() && !files.contains(&FileId::Journal(0)) {
            self.runs.extend(newest_damaged);
            self.is_data_lost = true;
        }
        Ok(())
    }

    fn replay_log(&mut self, directory: &Directory, generation: u64) -> io::Result<()> {
        let mut log = MirroredLog::new(directory, generation);
        let replay = log.replay()?;
        for change in replay.changes {
            self.memtable.insert(change);
        }
        let is_appendable = replay.damaged_paths.is_empty() && !replay.is_append_interrupted;
        self.wal = is_appendable.then_some(Wal::Mirrored(log));
        self.damaged_paths.extend(replay.damaged_paths);
        self.is_append_interrupted |= replay.is_append_interrupted;
        self.record_loss(replay.is_data_lost, replay.read_error);
        Ok(())
    }

    fn replay_journal(&mut self, path: PathBuf) -> io::Result<()> {
        let journal = Journal::read(&path)?;
        let mut is_intact = journal.is_intact;
        for commit in journal.commits {
            let changes = decompress_changes(&commit);
            is_intact &= changes.is_some();
            for change in changes.unwrap_or_default() {
                self.memtable.insert(change);
            }
        }
        if !is_intact {
            self.damaged_paths.push(path);
        }
        self.record_loss(!is_intact, journal.read_error);
        Ok(())
    }
}
