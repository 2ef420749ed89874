//! The settings structs. `D`, `P` and `W` are a driver's options for a device, a point and a write.

use std::ops::{Deref, DerefMut};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::model::ConfigDuration;

/// A struct of driver-specific keys. It must not use `flatten`, and needs no `deny_unknown_fields`.
pub trait DriverOptions: Clone + Default + Serialize + DeserializeOwned + JsonSchema {}

impl<T: Clone + Default + Serialize + DeserializeOwned + JsonSchema> DriverOptions for T {}

// For a driver without keys of its own. A doc comment would become part of the schema.
#[derive(Debug, Clone, Default, PartialEq, Deserialize, Serialize, JsonSchema)]
pub struct NoOptions {}

#[derive(Deserialize, JsonSchema)]
#[serde(bound = "DeviceSettings<D, P, W>: DeserializeOwned")]
#[schemars(bound = "D: DriverOptions, P: DriverOptions, W: DriverOptions")]
pub struct InputSettings<D, P, W> {
    /// The devices on this connection, by the name used in their events and in commands.
    #[serde(default)]
    pub devices: IndexMap<String, DeviceSettings<D, P, W>>,
    /// The number of consecutive polls without a response after which a device is offline.
    #[serde(default = "default_offline_after")]
    pub offline_after: u32,
    /// The longest interval between probes of an offline device while other devices are online.
    #[serde(default = "default_max_probe_interval")]
    pub max_probe_interval: ConfigDuration,
}

fn default_offline_after() -> u32 {
    2
}

fn default_max_probe_interval() -> ConfigDuration {
    ConfigDuration::from_secs(30)
}

/// A device, or a profile, which holds defaults for the devices that name it.
#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
#[schemars(
    deny_unknown_fields,
    bound = "D: DriverOptions, P: DriverOptions, W: DriverOptions"
)]
pub struct DeviceSettings<D, P, W> {
    /// A profile, built in or under `[profiles]`, that supplies points and defaults.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<String>,
    /// Set to false to stop polling and writing the device but keep its settings.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = true))]
    pub enabled: Option<bool>,
    /// A free-text description.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The poll interval.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = "1s"))]
    pub interval: Option<ConfigDuration>,
    #[serde(flatten)]
    pub options: D,
    /// Whether a point is reported at every poll, or only when it changes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = "always"))]
    pub report: Option<ReportMode>,
    /// The interval at which points that are reported on change are reported even if unchanged.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(extend("default" = "5m"))]
    pub heartbeat: Option<ConfigDuration>,
    /// Named poll intervals that points select with `group`.
    #[serde(default, skip_serializing_if = "IndexMap::is_empty")]
    pub groups: IndexMap<String, GroupSettings>,
    /// The values to poll; one with the name of a profile's point replaces it.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub points: Vec<PointSettings<P, W>>,
}

#[derive(Debug, Clone, PartialEq, Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct GroupSettings {
    /// The poll interval of the group's points.
    pub interval: ConfigDuration,
}

/// One value in a device.
#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
#[schemars(deny_unknown_fields, bound = "P: DriverOptions, W: DriverOptions")]
pub struct PointSettings<P, W> {
    /// The key of the value in events and commands.
    pub name: String,
    #[serde(flatten)]
    pub options: P,
    /// The unit of measurement, for display.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub units: Option<String>,
    /// A free-text description.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub description: Option<String>,
    /// The poll interval of this point; by default that of its group or device.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<ConfigDuration>,
    /// The entry in the device's `groups` whose interval this point uses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// Set to false for a write-only point.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub poll: Option<bool>,
    /// When to report this point; by default as its device does.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub report: Option<ReportMode>,
    /// Report only when the value differs from the last reported one by more than this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub deadband: Option<f64>,
    /// Lets commands set this point, which is otherwise read-only.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write: Option<WriteSettings<W>>,
}

/// A driver accesses its options like the common keys, as they appear in the config.
impl<P, W> Deref for PointSettings<P, W> {
    type Target = P;

    fn deref(&self) -> &P {
        &self.options
    }
}

impl<P, W> DerefMut for PointSettings<P, W> {
    fn deref_mut(&mut self) -> &mut P {
        &mut self.options
    }
}

impl<P: Default, W: Default> From<P> for PointSettings<P, W> {
    fn from(options: P) -> Self {
        Self {
            options,
            ..Self::default()
        }
    }
}

/// How a point is written.
#[derive(Debug, Clone, Default, PartialEq, Serialize, JsonSchema)]
#[schemars(deny_unknown_fields, bound = "W: DriverOptions")]
pub struct WriteSettings<W> {
    /// The lowest value that a command may set, after scaling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min: Option<f64>,
    /// The highest value that a command may set, after scaling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max: Option<f64>,
    #[serde(flatten)]
    pub options: W,
    /// Repeat the last commanded value at this interval, for a device with a watchdog.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat: Option<ConfigDuration>,
    /// Stop repeating a commanded value after this duration.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repeat_for: Option<ConfigDuration>,
    /// The value to repeat while there is no commanded value.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<f64>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ReportMode {
    Always,
    OnChange,
}
