//! Alarms, as the status lists them and as their events report them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::model::{AlarmSource, Event, Timestamp};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Alarm {
    /// The alarm type, such as `disconnected` or `queue_full`, or the name of a point alarm.
    pub name: String,
    /// The affected component, such as `outputs.cloud` or `store`, or a point.
    #[schema(value_type = String)]
    pub source: AlarmSource,
    pub message: String,
    #[schema(format = DateTime)]
    pub since: String,
    /// Only a point alarm has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    pub severity: Option<AlarmSeverity>,
}

// The store writes it to disk: only append variants.
#[derive(
    Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, ToSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum AlarmSeverity {
    Info,
    #[default]
    Warning,
    Critical,
}

impl AlarmSeverity {
    pub(crate) const DESCENDING: [Self; 3] = [Self::Critical, Self::Warning, Self::Info];

    pub fn name(self) -> &'static str {
        match self {
            Self::Info => "info",
            Self::Warning => "warning",
            Self::Critical => "critical",
        }
    }
}

/// The state of one `[alarms.NAME]`. Each point that it monitors is one instance.
#[derive(Debug, Clone, Default, Serialize, Deserialize, ToSchema)]
pub struct PointAlarmStatus {
    pub enabled: bool,
    pub point: String,
    pub severity: AlarmSeverity,
    pub instances: u64,
    pub active: u64,
    /// The instances whose `delay` is elapsing.
    pub pending: u64,
    /// The instances on whose last good reading a condition failed.
    pub failing: u64,
    /// The last of those failures.
    #[schema(required)]
    pub error: Option<String>,
}

/// The fields that every event of `gateway.alarms` has.
pub(crate) struct AlarmEvent<'a> {
    pub gateway_id: &'a str,
    pub name: &'a str,
    pub source: &'a str,
    /// `raised` or `cleared`.
    pub state: &'static str,
    pub message: &'a str,
    pub time: Timestamp,
}

impl AlarmEvent<'_> {
    /// If `details` is an object, its fields follow the common ones.
    pub(crate) fn to_event(&self, details: Value) -> Event {
        let mut payload = json!({
            "gateway": self.gateway_id,
            "alarm": self.name,
            "source": self.source,
            "state": self.state,
            "message": self.message,
            "time": self.time.to_rfc3339(),
        });
        if !self.time.is_synchronized() {
            payload["time_unsure"] = true.into();
        }
        if let (Value::Object(payload), Value::Object(details)) = (&mut payload, details) {
            payload.extend(details);
        }
        let topic = format!("tagferry/{}/alarm", self.gateway_id);
        Event {
            timestamp: Some(self.time),
            ..Event::new(topic, payload.to_string())
        }
    }
}
