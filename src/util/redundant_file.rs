//! Plain files with a checksummed backup copy, `NAME.spare`. An intact backup takes precedence.
//!
//! Use [`crate::store::kv`] instead, unless the file is needed outside the running gateway. Two
//! are: other `tagferry` commands read the config's writable copy, and the flashing tool and
//! users delete the instance id by name.

use std::path::{Path, PathBuf};
use std::{fs, io};

use tracing::warn;

use crate::util::atomic_file;

/// As `atomic_file::write`. The old backup is removed first, so a power cut leaves no stale one.
pub fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    remove_backup(path)?;
    atomic_file::write(path, contents)?;
    write_backup(path, contents);
    Ok(())
}

/// Reads the file, and repairs it or its backup from the other.
pub(crate) fn read(path: &Path) -> io::Result<Vec<u8>> {
    let primary = fs::read(path);
    let Some(backup) = read_backup(path) else {
        return primary.inspect(|contents| write_backup(path, contents));
    };
    if primary.as_ref().ok() != Some(&backup) {
        let _ = fs::rename(path, path.with_added_extension("damaged"));
        warn!(path = %path.display(), "the file is damaged, edited or missing; using its backup");
        if let Err(error) = atomic_file::write(path, &backup) {
            warn!(path = %path.display(), %error, "cannot restore the file from its backup");
        }
    }
    Ok(backup)
}

/// Returns what [`read`] would, and writes nothing.
pub(crate) fn read_without_repair(path: &Path) -> io::Result<Vec<u8>> {
    read_backup(path).map_or_else(|| fs::read(path), Ok)
}

/// Durably removes the file and its backup, if they exist.
pub(crate) fn remove(path: &Path) -> io::Result<()> {
    remove_backup(path)?;
    remove_if_present(path)
}

fn remove_backup(path: &Path) -> io::Result<()> {
    remove_if_present(&get_backup_path(path))
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    // On a read-only filesystem, removing a missing file fails with EROFS instead of ENOENT.
    match fs::symlink_metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        _ => fs::remove_file(path).and_then(|()| atomic_file::sync_parent(path)),
    }
}

fn get_backup_path(path: &Path) -> PathBuf {
    path.with_added_extension("spare")
}

/// Ignores errors, such as a full disk: the next [`read`] retries.
fn write_backup(path: &Path, contents: &[u8]) {
    let _ = atomic_file::write(
        &get_backup_path(path),
        &[&compute_checksum(contents), contents].concat(),
    );
}

fn read_backup(path: &Path) -> Option<Vec<u8>> {
    let backup = fs::read(get_backup_path(path)).ok()?;
    let (expected, contents) = backup.split_first_chunk()?;
    (*expected == compute_checksum(contents)).then(|| contents.to_vec())
}

/// An inverted CRC-32, so that four zero bytes are not a valid backup of an empty file.
fn compute_checksum(contents: &[u8]) -> [u8; 4] {
    (!crc32fast::hash(contents)).to_le_bytes()
}
