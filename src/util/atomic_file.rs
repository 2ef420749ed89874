//! Atomic, durable file operations: after a power cut, each is either complete or has no effect.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

/// Replaces `path` with `contents`, keeping its owner and mode. A new file has mode 0600.
pub(crate) fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    write_with(path, |file| file.write_all(contents))
}

/// As `write`, for contents that are streamed.
pub(crate) fn write_with<T>(
    path: &Path,
    write_contents: impl FnOnce(&mut File) -> io::Result<T>,
) -> io::Result<T> {
    let staging_path = get_staging_path(path);
    let result = write_staging_file(path, &staging_path, write_contents).and_then(|value| {
        rename(&staging_path, path)?;
        Ok(value)
    });
    if result.is_err() {
        let _ = fs::remove_file(&staging_path);
    }
    result
}

fn write_staging_file<T>(
    path: &Path,
    staging_path: &Path,
    write_contents: impl FnOnce(&mut File) -> io::Result<T>,
) -> io::Result<T> {
    let mut file = File::options()
        .write(true)
        .create(true)
        .truncate(true)
        .mode(0o600)
        .open(staging_path)?;
    if let Ok(old_metadata) = fs::metadata(path) {
        // Only root may change a file's owner, and only root writes other users' files.
        let _ = fchown(&file, Some(old_metadata.uid()), Some(old_metadata.gid()));
        file.set_permissions(old_metadata.permissions())?;
    }
    let value = write_contents(&mut file)?;
    file.sync_all()?;
    Ok(value)
}

/// The temporary file for `path`. Its name is fixed, so interrupted writes leave at most one.
pub(crate) fn get_staging_path(path: &Path) -> PathBuf {
    path.with_added_extension("tmp")
}

/// Renames within one directory, durably.
pub(crate) fn rename(from: &Path, to: &Path) -> io::Result<()> {
    fs::rename(from, to)?;
    sync_parent(to)
}

/// Creates a directory and its missing parents with mode 0700, durably.
pub(crate) fn create_directory(path: &Path) -> io::Result<()> {
    if path.is_empty() || path.is_dir() {
        return Ok(());
    }
    path.parent().map_or(Ok(()), create_directory)?;
    fs::DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(path)?;
    sync_parent(path)
}

/// Syncs the parent directory, which makes the creation, renaming or removal of `path` durable.
pub(crate) fn sync_parent(path: &Path) -> io::Result<()> {
    let parent = path.parent().filter(|parent| !parent.is_empty());
    File::open(parent.unwrap_or(Path::new(".")))?.sync_all()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn failed_write_keeps_the_old_file_and_removes_the_staging_file() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("file");
        write(&path, b"old").unwrap();
        let result: io::Result<()> = write_with(&path, |file| {
            file.write_all(b"half")?;
            Err(io::ErrorKind::StorageFull.into())
        });
        assert!(result.is_err());
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
