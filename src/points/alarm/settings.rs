//! The settings of `[alarms.NAME]`.

use schemars::JsonSchema;
use serde::Deserialize;

use crate::model::ConfigDuration;
use crate::model::status::AlarmSeverity;
use crate::points::PointPattern;

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AlarmSettings {
    /// Set to false to disable the alarm, which clears it wherever it is active.
    #[serde(default = "default_enabled")]
    pub enabled: bool,
    /// The point to monitor, as `input/device/point`. A `+` in place of a name matches every name, and each matching point has its own state.
    pub point: PointPattern,
    /// Raises the alarm when this CEL condition is true, such as `value > 80`. It can also read `gateway.vars`.
    pub raise: String,
    /// Clears the alarm when this CEL condition is true and `raise` is false, such as `value < 75`. Default: when `raise` is false.
    pub clear: Option<String>,
    /// How long `raise` must be true at every poll before the alarm is raised.
    #[serde(default)]
    pub delay: ConfigDuration,
    /// The `severity` in the alarm's events and in the status.
    #[serde(default)]
    pub severity: AlarmSeverity,
    /// The `message` in the alarm's events and in the status, as plain text. Default: the `raise` condition.
    pub message: Option<String>,
}

fn default_enabled() -> bool {
    true
}
