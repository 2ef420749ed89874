//! The errors of a dead-letter retry.

use std::io;
use std::time::Duration;

use crate::connector::{ConnectorError, DirectSendError};
use crate::store::CommitError;

/// Ends the whole retry.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RetryError {
    #[error("a pushed config is on trial; retry once it is confirmed or rolled back")]
    TrialInProgress,
    #[error("cannot read the dead letters: {0}")]
    Read(io::Error),
    #[error(transparent)]
    Commit(#[from] CommitError),
    #[error("input `{input}` is not a listener")]
    NotAListener { input: String },
    #[error("the listener `{listener}` did not respond within {timeout:?}")]
    ListenerTimeout { listener: String, timeout: Duration },
    #[error(transparent)]
    Worker(#[from] ConnectorError),
    #[error("the retry task was cancelled")]
    Cancelled,
}

/// Why one dead letter is kept. The retry continues with the next.
#[derive(Debug, thiserror::Error)]
pub(super) enum LetterError {
    #[error("`{name}` is no longer in the config")]
    NotConfigured { name: String },
    #[error("the payload was too large to keep")]
    PayloadOmitted,
    #[error("the queue of `{output}` is full")]
    QueueFull { output: String },
    #[error("{reason}")]
    RouteFailed { reason: String },
    #[error("the listener `{listener}` cannot publish it: {error}")]
    Publish {
        listener: String,
        error: DirectSendError,
    },
}
