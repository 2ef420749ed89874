//! Timestamps, including those taken before the wall clock is synchronized.

use chrono::{DateTime, SecondsFormat};
use serde::{Deserialize, Serialize};

/// Follows a quoted time in JSON that the gateway writes while its clock is unsynchronized.
/// Correcting the time removes it.
pub const UNSYNCHRONIZED_MARKER: &str = r#","time_unsure":true"#;

/// The store writes this to disk.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Timestamp {
    /// Milliseconds since the Unix epoch.
    pub wall_ms: i64,
    /// Present if the wall clock was unsynchronized.
    #[serde(rename = "unsure")]
    pub unsynchronized: Option<Uptime>,
}

/// An instant on the monotonic clock of one boot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Uptime {
    pub boot: u64,
    pub ms: i64,
}

impl Timestamp {
    pub fn is_synchronized(&self) -> bool {
        self.unsynchronized.is_none()
    }

    /// For example `2027-01-02T12:00:00.000Z`.
    pub fn to_rfc3339(&self) -> String {
        DateTime::from_timestamp_millis(self.wall_ms)
            .unwrap_or_default()
            .to_rfc3339_opts(SecondsFormat::Millis, true)
    }
}
