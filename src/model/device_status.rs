//! The status of one field device.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The health and poll counters of one device of a point input.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct DeviceStatus {
    /// The device's unit id, if its protocol has one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unit: Option<u8>,
    /// The number of configured points.
    pub points: usize,
    /// Null until the first polls have completed.
    #[schema(required)]
    pub online: Option<bool>,
    /// The error of the last poll.
    #[schema(required)]
    pub error: Option<String>,
    pub polls: u64,
    pub failed_polls: u64,
    /// Polls that were skipped because the connection was too busy.
    pub skipped_polls: u64,
    /// The round-trip time of the last answered request.
    #[schema(required)]
    pub round_trip_ms: Option<f64>,
}
