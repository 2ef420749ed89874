//! Notification of polls, for components that need every reading.

use std::sync::Arc;

use super::catalog::DeviceDescriptor;
use super::sample::SampleBatch;

pub trait PollObserver: Send + Sync {
    /// Receives each finished poll, including the samples that a deadband suppresses.
    ///
    /// It runs on the input's thread, with the device locked. It must not wait for I/O, or call the
    /// device's [`PointTable`](super::PointTable).
    fn observe_batch(&self, device: &Arc<DeviceDescriptor>, batch: &SampleBatch);
}
