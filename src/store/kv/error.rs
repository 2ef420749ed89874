//! Errors and damage reports.

use std::path::PathBuf;
use std::{fmt, io};

use super::change::{Limits, Usage};

#[derive(Debug, thiserror::Error)]
pub enum KvError {
    #[error("cannot read or write {}: {source}", directory.display())]
    Io {
        directory: PathBuf,
        source: io::Error,
    },
    /// Returned for a limited time, after which the unreadable data is treated as lost.
    #[error("cannot read {} in full: {source}", directory.display())]
    Unreadable {
        directory: PathBuf,
        source: io::Error,
    },
    #[error(
        "{} would hold {} keys and {} bytes; the limits are {} keys and {} bytes",
        directory.display(), usage.key_count, usage.bytes, limits.max_keys, limits.max_bytes
    )]
    LimitExceeded {
        directory: PathBuf,
        /// The usage that the rejected batch would have caused.
        usage: Usage,
        limits: Limits,
    },
    #[error("{} was opened read-only", directory.display())]
    ReadOnly { directory: PathBuf },
}

impl From<KvError> for io::Error {
    fn from(error: KvError) -> Self {
        let kind = match &error {
            KvError::Io { source, .. } | KvError::Unreadable { source, .. } => source.kind(),
            KvError::LimitExceeded { .. } => io::ErrorKind::QuotaExceeded,
            KvError::ReadOnly { .. } => io::ErrorKind::ReadOnlyFilesystem,
        };
        Self::new(kind, error)
    }
}

/// The result of opening a namespace that had damaged or missing files.
#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Damage {
    pub directory: PathBuf,
    pub recovered_key_count: usize,
    /// False if the other files made up for the damaged ones.
    pub is_data_lost: bool,
}

impl fmt::Display for Damage {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let outcome = if self.is_data_lost {
            "some keys may be missing or out of date"
        } else {
            "nothing was lost"
        };
        write!(
            formatter,
            "found damage in {} and recovered {} keys; {outcome}. The storage may be failing",
            self.directory.display(),
            self.recovered_key_count
        )
    }
}
