//! The protocol-neutral point model. `docs/points.md` describes its behaviour.
//!
//! A *point* is one named value in a *device*. A *driver* addresses, reads and writes points in
//! one protocol. Everything that is the same for all drivers is here; `connector::PointInput` runs
//! it together with a driver.
//!
//! | Module | Job |
//! |---|---|
//! | `decimal`, `value`, `quality_name` | Values and their quality |
//! | `conversion` | Scaling and labels |
//! | `catalog` | Descriptors of devices and points |
//! | `config` | The common config keys, and their merge with a profile |
//! | `scheduler`, `poll`, `health` | When to poll, the result of a poll, offline detection |
//! | `notification`, `source_clock` | What a subscription delivers instead of polls; the offset of its timestamps |
//! | `sample`, `report`, `latest` | The event, the deadband filter, the latest values |
//! | `device`, `table`, `device_table` | One device's state; read access for other components |
//! | `reference`, `directory`, `freshness` | Names of points across inputs; their lookup; staleness |
//! | `gateway_variable` | The check of `gateway.vars` in an expression over points |
//! | `observer`, `alarm` | Notification of every poll; alarms on values |
//! | `command` | Write commands, their results, deduplication and repeats |

pub mod alarm;
pub(crate) mod audit;
mod catalog;
mod command;
mod config;
mod conversion;
mod decimal;
mod device;
mod device_table;
mod directory;
mod freshness;
pub(crate) mod gateway_variable;
mod health;
mod latest;
mod notification;
mod observer;
mod poll;
mod quality_name;
mod readings;
mod reference;
mod report;
mod sample;
mod scheduler;
mod source_clock;
mod table;
mod value;

pub use audit::AuditLog;
pub use catalog::{
    Catalog, DeviceDescriptor, LimitError, PointDescriptor, PointSet, PollGroup, RepeatPolicy,
    WriteLimits, WritePolicy,
};
pub use command::{
    CommandError, CommandJournal, CommandKey, CommandOrigin, JournalEntry, RepeatedWrite,
    WriteCommand, WriteProgress, WriteRequest, WriteResult, WriteStatus, parse_command_id,
};
pub use config::{
    DeferredPoint, DeviceSettings, DeviceSettingsOf, DriverOptions, DriverPoint, InputSettings,
    InputSettingsOf, Layer, Layers, NoOptions, PointConfigError, PointMap, PointSettings,
    PointSettingsOf, Profile, ReportMode, WriteSettings, check_interval, compile_point,
};
pub use conversion::{ConversionError, Labels, Scaling, UnknownLabelError};
pub use decimal::Decimal;
pub use device::{Device, PollOutcome};
pub use device_table::DeviceTable;
pub use directory::{LookupError, PointDirectory, PointHandle};
pub use freshness::{CurrentReading, PollActivity, ReadingState};
pub use health::{DeviceHealth, OfflinePolicy};
pub use latest::LatestValues;
pub use notification::{
    CycleEnd, MAX_PUBLISH_INTERVAL, NotificationBatch, SourceSample, SubscribedRange,
};
pub use observer::PollObserver;
pub use poll::{Poll, PollError};
pub use quality_name::QualityName;
pub(crate) use readings::{
    FlattenError, JsonReading, PATH_SEPARATOR, Readings, list_path_prefixes,
};
pub use reference::{PointPattern, PointReference, ReferenceSyntaxError};
pub use report::ReportFilter;
pub use sample::{Sample, SampleBatch};
pub use scheduler::PollScheduler;
pub use source_clock::SourceClock;
pub use table::{LatestValue, PointTable, ValuesPage, ValuesQuery};
pub use value::{BadQuality, DataType, Reading, Value};
