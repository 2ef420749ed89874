//! Errors in the settings of one point.

use std::error::Error;

use crate::points::catalog::LimitError;

#[derive(Debug, thiserror::Error)]
pub enum PointConfigError {
    #[error("give the point a name")]
    EmptyName,
    #[error("there is already a point `{name}`; rename one")]
    DuplicateName { name: String },
    #[error("the shortest interval is \"1ms\"")]
    IntervalTooShort,
    #[error("no group `{name}` in `groups`; {suggestion}")]
    UnknownGroup { name: String, suggestion: String },
    #[error("`deadband` is {deadband}; give a number that is not negative")]
    InvalidDeadband { deadband: f64 },
    #[error("a deadband means reporting on change; remove it or `report`")]
    DeadbandWithReportAlways,
    #[error("a write limit is {limit}; give a finite number")]
    NonFiniteLimit { limit: f64 },
    #[error("`min` is above `max` ({min} > {max}); swap them")]
    MinAboveMax { min: f64, max: f64 },
    #[error("set `repeat` to the interval at which the value is written again, such as \"1s\"")]
    MissingRepeatInterval,
    #[error("`fallback` is refused: the point {0}")]
    FallbackOutOfRange(LimitError),
    /// An error that the driver found at `key`.
    #[error("{error}")]
    Driver {
        key: &'static str,
        error: Box<dyn Error + Send + Sync>,
    },
}

impl PointConfigError {
    /// The key of the point at which the error is reported.
    pub fn key(&self) -> &'static str {
        match self {
            Self::EmptyName | Self::DuplicateName { .. } => "name",
            Self::IntervalTooShort => "interval",
            Self::UnknownGroup { .. } => "group",
            Self::InvalidDeadband { .. } | Self::DeadbandWithReportAlways => "deadband",
            Self::NonFiniteLimit { .. }
            | Self::MinAboveMax { .. }
            | Self::MissingRepeatInterval
            | Self::FallbackOutOfRange(_) => "write",
            Self::Driver { key, .. } => key,
        }
    }
}
