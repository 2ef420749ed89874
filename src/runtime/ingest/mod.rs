//! Group commit: inputs push appends to the [`IngestQueue`], and one actor commits them in batches.

mod actor;
mod budget;
mod queue;
#[cfg(test)]
mod tests;

pub(crate) use actor::IngestHandle;
pub(crate) use budget::Permit;
pub(crate) use queue::{IngestQueue, PendingAppend};
