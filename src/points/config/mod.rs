//! The config keys that all drivers share, and their compilation into a [`PointMap`].
//!
//! A device, a point and a `write` table each mix common keys with the driver's own, which are
//! called its *options*.

mod compile;
mod deserialize;
mod driver;
mod error;
mod map;
mod settings;

pub use compile::{check_interval, compile_point};
pub use deserialize::DeferredPoint;
pub use driver::{DeviceSettingsOf, DriverPoint, InputSettingsOf, Layer, Layers, PointSettingsOf};
pub use error::PointConfigError;
pub use map::{PointMap, Profile};
pub use settings::{
    DeviceSettings, DriverOptions, InputSettings, NoOptions, PointSettings, ReportMode,
    WriteSettings,
};
