//! Tumbling windows for routes with `aggregate`, with no I/O and no clock. docs/aggregation.md
//! describes the behaviour.
//!
//! ```text
//! Router ─▶ Sample ─▶ Aggregator ─▶ ClosedWindow ─▶ Router
//! ```
//!
//! A *series* is one point of one device in one route. A device has one open window at a time.

mod aggregator;
mod counter;
mod device;
mod sample;
mod series;
mod settings;
#[cfg(test)]
mod tests;
mod window;

pub(crate) use aggregator::{Aggregator, BYTES_PER_SERIES, Step};
pub(crate) use device::ClosedWindow;
pub(crate) use sample::Sample;
pub(super) use sample::{PayloadError, check_payload};
pub(crate) use settings::{AggregateSettings, Function};
pub(super) use window::shift_timestamp;
