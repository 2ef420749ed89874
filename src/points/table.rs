//! Read access to an input's points for other components.

use std::any::Any;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value as Json};
use tokio::sync::watch;
use utoipa::ToSchema;

use super::catalog::Catalog;
use super::freshness::ReadingState;
use super::observer::PollObserver;
use super::value::Reading;
use crate::model::{DeviceStatus, Timestamp};

/// The devices and points of one input. No method waits for I/O.
pub trait PointTable: Any + Send + Sync {
    /// The channel closes once a config change has replaced or removed the input.
    fn watch_catalog(&self) -> watch::Receiver<Catalog>;

    /// The latest reading of one point. `None` if the point is unknown or has not been read.
    fn get_reading(&self, device_name: &str, point_name: &str) -> Option<(Timestamp, Reading)>;

    /// Takes indexes into the catalog, and panics if one is out of range.
    fn get_reading_state(&self, device_index: usize, point_index: usize) -> ReadingState;

    /// As [`Self::get_reading_state`], for several points with no poll stored between them. A
    /// confirmed write replaces a good reading until the point is polled again.
    fn get_reading_states(&self, device_index: usize, point_indexes: &[usize])
    -> Vec<ReadingState>;

    /// The numbers that a point reports as text, each with its label. Panics if an index is out of
    /// range.
    fn get_labels(&self, device_index: usize, point_index: usize) -> &[(i128, String)];

    /// Replaces the observer of one device. Panics if `device_index` is not in the catalog.
    fn set_observer(&self, device_index: usize, observer: Arc<dyn PollObserver>);

    /// Reports every point at its next poll, even if it has not changed.
    fn request_full_report(&self);

    /// Each device's name and status, in config order.
    fn list_device_statuses(&self) -> Vec<(String, DeviceStatus)>;

    /// One page of the points that match `query`, in config order.
    fn query_values(&self, query: &ValuesQuery<'_>) -> ValuesPage;
}

#[derive(Debug, Clone, Copy)]
pub struct ValuesQuery<'a> {
    /// `None` selects every device.
    pub device: Option<&'a str>,
    /// A case-insensitive substring of the point's name.
    pub search: &'a str,
    pub offset: usize,
    pub limit: usize,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct ValuesPage {
    /// The number of matching points on all pages.
    pub total: usize,
    pub points: Vec<LatestValue>,
}

/// `value`, `bad` and `time` are `None` until the point has been read.
#[derive(Debug, Serialize, ToSchema)]
pub struct LatestValue {
    pub device: String,
    pub name: String,
    /// The driver's addressing keys, such as `table` and `address`.
    #[serde(flatten)]
    #[schema(value_type = Object)]
    pub address: Map<String, Json>,
    /// The driver's name for the point's type.
    #[serde(rename = "type")]
    pub type_name: String,
    #[schema(required, value_type = Value)]
    pub value: Option<Json>,
    #[schema(required)]
    pub bad: Option<String>,
    #[schema(required, format = DateTime)]
    pub time: Option<String>,
    #[schema(required)]
    pub units: Option<String>,
    pub writable: bool,
    #[schema(required)]
    pub min: Option<f64>,
    #[schema(required)]
    pub max: Option<f64>,
}
