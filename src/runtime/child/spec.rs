//! The description of a supervised connector.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use crate::config::ValidatedConfig;
use crate::connector::StatusReporter;
use crate::runtime::worker::RunFactory;
use crate::util::backoff::Backoff;

/// What a child actor needs to run its connector.
pub(crate) struct ChildSpec {
    pub reporter: StatusReporter,
    pub backoff: Backoff,
    /// The secret and certificate files that a run reads. A change to one ends the restart delay.
    pub files: BTreeSet<PathBuf>,
    /// Returns the running config.
    pub get_config: Box<dyn Fn() -> Arc<ValidatedConfig>>,
    /// Creates one run, which should exit when the token is cancelled.
    pub create_run: Box<dyn Fn(CancellationToken) -> RunFactory>,
}
