//! The read side of a generation: through sled, or by salvage if sled cannot return every commit.
//!
//! Opening a database makes sled overwrite everything after the first invalid message, write a
//! snapshot and sync. So sled opens a copy on tmpfs: the original stays intact for salvage, and
//! recovery neither writes to the flash nor needs a writable disk.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use tracing::{info, warn};

use super::chunk::{CommitAssembler, Entry};
use super::layout::{self, CHUNKS_PER_TREE, LOG_FILE};
use super::log_check::{self, LogError};
use super::{catch_sled_panic, salvage};
use crate::store::{disk, frame};

const TMPFS_DIRECTORY: &str = "/dev/shm";

type Commits = BTreeMap<u64, Vec<Entry>>;

#[derive(Default)]
pub(crate) struct Contents {
    /// The complete commits, by serial.
    pub commits: Commits,
    /// The highest serial of any commit, complete or torn.
    pub last_serial: u64,
}

/// Why a generation was not read through sled.
#[derive(Debug, thiserror::Error)]
pub(super) enum SalvageReason {
    #[error("the generation has format 1")]
    Format1,
    #[error("the log has no complete commit")]
    NoCommit,
    #[error(transparent)]
    InvalidLog(#[from] LogError),
    #[error("cannot copy the log to {}: {error}", directory.display())]
    CopyFailed {
        directory: PathBuf,
        error: io::Error,
    },
    #[error("sled cannot read the log: {0}")]
    SledFailed(io::Error),
    #[error("sled returned {actual_count} commits, and the frame scan found {expected_count}")]
    CommitsMissing {
        actual_count: usize,
        expected_count: usize,
    },
}

/// Reads the generation at `path` without modifying it, and logs the method that was used.
pub(crate) fn read_generation(path: &Path) -> io::Result<Contents> {
    let (contents, salvage_reason) = read_with_fallback(path, Path::new(TMPFS_DIRECTORY))?;
    let (path, commit_count) = (path.display(), contents.commits.range(1..).count());
    match salvage_reason {
        None => info!(%path, commit_count, "recovered a WAL generation through sled"),
        Some(reason @ SalvageReason::Format1) => {
            info!(%path, commit_count, %reason, "recovered a WAL generation by salvage");
        }
        Some(reason) => {
            warn!(%path, commit_count, %reason, "recovered a WAL generation by salvage")
        }
    }
    Ok(contents)
}

/// Also returns the reason if salvage was used. sled's copy is made in `tmpfs_directory`.
pub(crate) fn read_with_fallback(
    path: &Path,
    tmpfs_directory: &Path,
) -> io::Result<(Contents, Option<SalvageReason>)> {
    let log_path = layout::get_log_path(path);
    // After a kill, the last commit may be only in the page cache.
    let _ = File::open(&log_path)?.sync_data();
    let reason = match layout::is_format_1(path) {
        true => SalvageReason::Format1,
        false => match read_through_sled(path, fs::read(&log_path)?, tmpfs_directory) {
            Ok(contents) => return Ok((contents, None)),
            Err(reason) => reason,
        },
    };
    let log = fs::read(&log_path)?;
    let commits = salvage::scan_frames(layout::parse_salt(path), &log).commits;
    let contents = Contents {
        last_serial: commits.get_last_serial(),
        commits: commits.decode_commits(),
    };
    Ok((contents, Some(reason)))
}

/// sled can succeed with commits missing, so its result is cross-checked with the frame scan.
fn read_through_sled(
    path: &Path,
    log: Vec<u8>,
    tmpfs_directory: &Path,
) -> Result<Contents, SalvageReason> {
    let salt = layout::parse_salt(path);
    let scan = salvage::scan_frames(salt, &log);
    let expected_serials = scan.commits.list_complete_serials();
    if expected_serials.is_empty() {
        return Err(SalvageReason::NoCommit);
    }
    let (last_serial, chunk_count) = (scan.commits.get_last_serial(), scan.committed_chunk_count);
    // A torn last commit is left out, because its writes can reach the disk in any order.
    let committed_log = &log[..scan.committed_bytes];
    log_check::check_log(committed_log, chunk_count)?;
    let copy = DatabaseCopy::create(path, committed_log, tmpfs_directory).map_err(|error| {
        let directory = tmpfs_directory.to_owned();
        SalvageReason::CopyFailed { directory, error }
    })?;
    drop(scan);
    drop(log);

    let values =
        catch_sled_panic(|| copy.read_values(chunk_count)).map_err(SalvageReason::SledFailed)?;
    let mut assembler = CommitAssembler::default();
    for body in values
        .iter()
        .filter_map(|value| frame::parse_body(salt, value))
    {
        assembler.insert_chunk(body);
    }
    let commits = assembler.decode_commits();
    if !commits.keys().eq(&expected_serials) {
        return Err(SalvageReason::CommitsMissing {
            actual_count: commits.len(),
            expected_count: expected_serials.len(),
        });
    }
    Ok(Contents {
        commits,
        last_serial,
    })
}

/// A private sled directory that is deleted on drop.
struct DatabaseCopy {
    directory: PathBuf,
}

impl DatabaseCopy {
    fn create(generation_path: &Path, log: &[u8], parent_directory: &Path) -> io::Result<Self> {
        // The name identifies the generation, so a copy left by a kill is replaced at the next
        // start, and a crash loop cannot fill the memory.
        let metadata = fs::metadata(generation_path)?;
        let name = format!("tagferry-wal-{:x}-{:x}", metadata.dev(), metadata.ino());
        let directory = parent_directory.join(name);
        disk::remove_path(&directory);
        // Fails if the path exists, so another user cannot supply the directory.
        DirBuilder::new().mode(0o700).create(&directory)?;
        let copy = Self { directory };
        fs::write(copy.directory.join(LOG_FILE), log)?;
        Ok(copy)
    }

    /// The values of the keys `0..key_count`, in order.
    fn read_values(self, key_count: u32) -> io::Result<Vec<sled::IVec>> {
        let db = layout::build_sled_config(&self.directory).open()?;
        let mut values = Vec::new();
        for first_key in (0..key_count).step_by(CHUNKS_PER_TREE as usize) {
            let keys = first_key.to_be_bytes()..(first_key + CHUNKS_PER_TREE).to_be_bytes();
            for value in layout::open_tree(&db, first_key)?.range(keys).values() {
                values.push(value?);
            }
            // Frees the pages that sled has evicted from its cache.
            sled::pin().flush();
        }
        Ok(values)
    }
}

impl Drop for DatabaseCopy {
    fn drop(&mut self) {
        disk::remove_path(&self.directory);
    }
}
