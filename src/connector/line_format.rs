//! The interface of an output whose protocol defines the lines of a batch.

use std::sync::Arc;

use tokio::sync::watch;

use super::{ConfigSnapshot, InvalidRecordError};
use crate::model::Record;
use crate::store::kv::KvStore;

/// An output with a line format receives only batches, compressed with gzip by default.
pub trait LineFormat {
    fn get_content_type(&self) -> &'static str;

    /// `kv` is `None` for a preview, whose encoder must not affect the running output.
    fn create_encoder(
        &self,
        config_snapshot: watch::Receiver<Arc<ConfigSnapshot>>,
        kv: Option<&KvStore>,
    ) -> Box<dyn LineEncoder>;
}

pub trait LineEncoder {
    /// Appends exactly one line. For a record that the protocol cannot express, that line is a
    /// placeholder, which the connector reports in [`super::Response::PartiallyDelivered`].
    fn write_line(
        &mut self,
        record: &Record,
        lines: &mut Vec<u8>,
    ) -> Result<(), InvalidRecordError>;

    /// Called before the lines that were written so far are sent.
    fn flush(&mut self);
}
