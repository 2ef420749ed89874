//! The names of the files in a namespace's directory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::{fmt, fs, io};

use crate::store::{disk, space};
use crate::util::atomic_file;

const QUARANTINE_DIRECTORY: &str = "damaged";

/// An inclusive range of generations. Ranges sort by their last generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Generations {
    pub last: u64,
    pub first: u64,
}

/// A file name without its extensions. The number is a generation.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum FileId {
    Run(Generations),
    /// A mirrored write-ahead log.
    Log(u64),
    /// A sled write-ahead log, which is a directory.
    Journal(u64),
    /// An empty file beside each journal, by which a deleted journal is detected.
    JournalMarker(u64),
    /// The only kind of run in format 1.
    Snapshot(u64),
}

impl FileId {
    fn parse(path: &Path) -> Option<Self> {
        let (kind, numbers) = path.file_prefix()?.to_str()?.split_once('-')?;
        Some(match kind {
            "run" => {
                let (first, last) = numbers.split_once('-')?;
                let (first, last) = (first.parse().ok()?, last.parse().ok()?);
                Self::Run(Generations { first, last })
            }
            "log" => Self::Log(numbers.parse().ok()?),
            "journal" => Self::Journal(numbers.parse().ok()?),
            "witness" => Self::JournalMarker(numbers.parse().ok()?),
            "snapshot" => Self::Snapshot(numbers.parse().ok()?),
            _ => return None,
        })
    }

    pub(crate) fn get_last_generation(self) -> u64 {
        match self {
            Self::Run(generations) => generations.last,
            Self::Log(generation)
            | Self::Journal(generation)
            | Self::JournalMarker(generation)
            | Self::Snapshot(generation) => generation,
        }
    }

    fn get_kind_name(self) -> &'static str {
        match self {
            Self::Run(_) => "run",
            Self::Log(_) => "log",
            Self::Journal(_) => "journal",
            Self::JournalMarker(_) => "witness",
            Self::Snapshot(_) => "snapshot",
        }
    }
}

impl fmt::Display for FileId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-", self.get_kind_name())?;
        if let Self::Run(generations) = self {
            write!(formatter, "{}-", generations.first)?;
        }
        write!(formatter, "{}", self.get_last_generation())
    }
}

/// A namespace's directory, which does not exist before the first write.
#[derive(Clone)]
pub(super) struct Directory(pub PathBuf);

impl Directory {
    pub(super) fn create(&self) -> io::Result<()> {
        atomic_file::create_directory(&self.0)
    }

    /// The disk space that a merge may use.
    pub(super) fn get_merge_budget_bytes(&self) -> u64 {
        disk::get_total_and_free_bytes(&self.0).map_or(u64::MAX, |(total_bytes, free_bytes)| {
            space::compute_merge_budget_bytes(total_bytes, free_bytes)
        })
    }

    pub(crate) fn get_path(&self, id: FileId) -> PathBuf {
        self.0.join(id.to_string())
    }

    /// The paths of the two copies of a run or a mirrored log, in the order they are written.
    pub(crate) fn get_copy_paths(&self, id: FileId) -> [PathBuf; 2] {
        ["a", "b"].map(|extension| self.get_path(id).with_extension(extension))
    }

    /// Omits a file whose write was interrupted before its last copy got its final name.
    pub(crate) fn list_committed_files(&self) -> io::Result<BTreeSet<FileId>> {
        let paths = self.list_paths()?;
        let is_committed = |id: &FileId| {
            let [_, second_copy] = self.get_copy_paths(*id);
            [second_copy, self.get_path(*id)].iter().all(|path| {
                paths.contains(path) || !paths.contains(&atomic_file::get_staging_path(path))
            })
        };
        let ids = paths.iter().filter_map(|path| FileId::parse(path));
        Ok(ids.filter(is_committed).collect())
    }

    /// Removes every run, log and staging file that does not belong to one of `live_files`.
    pub(crate) fn remove_obsolete_files(&self, live_files: &[FileId]) -> io::Result<()> {
        // In name order, so the first copy of an uncommitted run goes before the staging file
        // that marks it as uncommitted.
        for path in self.list_paths()? {
            if FileId::parse(&path).is_some_and(|id| !live_files.contains(&id)) {
                disk::remove_path(&path);
            }
        }
        Ok(())
    }

    /// Keeps a damaged file for inspection, replacing the previous one of its kind.
    pub(crate) fn quarantine_file(&self, path: &Path) -> io::Result<()> {
        let Some(id) = FileId::parse(path).filter(|_| path.exists()) else {
            return Ok(());
        };
        let quarantine = self.0.join(QUARANTINE_DIRECTORY);
        atomic_file::create_directory(&quarantine)?;
        let destination = quarantine.join(id.get_kind_name());
        disk::remove_path(&destination);
        fs::rename(path, destination)
    }

    fn list_paths(&self) -> io::Result<BTreeSet<PathBuf>> {
        match disk::list_directory(&self.0) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(BTreeSet::new()),
            paths => paths.map(BTreeSet::from_iter),
        }
    }
}
