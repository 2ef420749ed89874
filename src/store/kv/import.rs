//! The one-time import of a value that format 1 kept in a file of its own.

use std::io;
use std::path::Path;

use tracing::{debug, warn};

use super::namespace::Namespace;
use crate::util::redundant_file;

impl Namespace {
    /// Returns the value of `key`, or else the contents of the format-1 file at `path`.
    ///
    /// The file and its `.spare` are removed only once the value is durable in the namespace. If
    /// it cannot be stored, as on a full disk, it is still returned and the next call retries.
    pub(crate) fn import_file(&self, key: &str, path: &Path) -> Option<Vec<u8>> {
        let read_file = || redundant_file::read_without_repair(path).ok();
        let value = match self.get(key) {
            Ok(Some(value)) => value,
            Ok(None) if self.is_read_only() => return read_file(),
            Ok(None) => {
                let value = read_file()?;
                if let Err(error) = self.put(key, &value) {
                    warn!(path = %path.display(), %error, "cannot import a format-1 file");
                    return Some(value);
                }
                debug!(path = %path.display(), "imported a format-1 file");
                value
            }
            Err(error) => {
                warn!(key, %error, "cannot read from the key-value store");
                return read_file();
            }
        };
        if !self.is_read_only()
            && let Err(error) = remove_imported_file(path)
        {
            warn!(path = %path.display(), %error, "cannot remove an imported file");
        }
        Some(value)
    }
}

/// Durably removes a format-1 file and its `.spare`, if they exist.
pub(crate) fn remove_imported_file(path: &Path) -> io::Result<()> {
    redundant_file::remove(path)
}
