//! The error of a commit, which every sender in the commit receives.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

#[derive(Debug, Clone, thiserror::Error)]
pub enum CommitError {
    #[error("events could not be stored: cannot write to {}: {error}", directory.display())]
    WriteFailed {
        directory: PathBuf,
        error: Arc<io::Error>,
    },
    #[error("events could not be stored: the store has stopped")]
    Stopped,
}
