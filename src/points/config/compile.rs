//! Validates the settings of one point and builds its descriptor.

use std::time::Duration;

use serde_json::Value as Json;

use super::driver::{DriverPoint, Layers, PointSettingsOf};
use super::error::PointConfigError;
use super::settings::{ReportMode, WriteSettings};
use crate::model::{ConfigDuration, format_suggestion};
use crate::points::catalog::{PointDescriptor, RepeatPolicy, WriteLimits, WritePolicy};
use crate::points::decimal::Decimal;

const MIN_INTERVAL: ConfigDuration = ConfigDuration::from_millis(1);

/// Checks everything but `group`. See [`DriverPoint::compile`] for `layers` and `own_layers`.
pub fn compile_point<P: DriverPoint>(
    settings: &PointSettingsOf<P>,
    layers: Layers<'_, P>,
    own_layers: Layers<'_, P>,
) -> Result<(PointDescriptor, P), PointConfigError> {
    if settings.name.trim().is_empty() {
        return Err(PointConfigError::EmptyName);
    }
    check_interval(settings.interval)?;
    let point = P::compile(settings, layers, own_layers)?;
    let write = settings.write.as_ref().map(WriteSettings::compile_policy);
    let write = write.transpose()?;
    if let Some(policy) = &write
        && !point.is_scaled_at_runtime()
    {
        check_fallback(policy)?;
    }
    let descriptor = PointDescriptor {
        name: settings.name.as_str().into(),
        data_type: point.data_type(),
        units: settings.units.as_deref().map(Box::from),
        deadband: resolve_deadband(settings, layers)?.map(Box::new),
        write: write.map(Box::new),
        group_index: None,
        json_key: format!("{}:", Json::from(settings.name.as_str())).into(),
    };
    Ok((descriptor, point))
}

/// Fails if `fallback` is outside the write limits.
pub(super) fn check_fallback(policy: &WritePolicy) -> Result<(), PointConfigError> {
    let fallback = policy
        .repeat
        .as_ref()
        .and_then(|repeat| repeat.fallback.as_ref());
    fallback
        .map_or(Ok(()), |fallback| policy.limits.check_value(fallback))
        .map_err(PointConfigError::FallbackOutOfRange)
}

pub fn check_interval(interval: Option<ConfigDuration>) -> Result<(), PointConfigError> {
    match interval {
        Some(interval) if interval < MIN_INTERVAL => Err(PointConfigError::IntervalTooShort),
        _ => Ok(()),
    }
}

/// The point's own interval, else its group's, else `None`.
pub(super) fn resolve_interval<P: DriverPoint>(
    point: &PointSettingsOf<P>,
    layers: Layers<'_, P>,
) -> Result<Option<Duration>, PointConfigError> {
    let group_interval = point.group.as_deref().map(|name| {
        let interval = layers.get_value(|device| Some(device.groups.get(name)?.interval));
        interval.ok_or_else(|| {
            let names = layers
                .0
                .iter()
                .flat_map(|layer| layer.settings.groups.keys());
            PointConfigError::UnknownGroup {
                name: name.to_owned(),
                suggestion: format_suggestion(name, names.map(String::as_str)),
            }
        })
    });
    let interval = point.interval.or(group_interval.transpose()?);
    check_interval(interval)?;
    Ok(interval.map(|interval| interval.0))
}

fn resolve_deadband<P: DriverPoint>(
    point: &PointSettingsOf<P>,
    layers: Layers<'_, P>,
) -> Result<Option<Decimal>, PointConfigError> {
    let Some(deadband) = point.deadband else {
        let mode = point.report.or(layers.get_value(|device| device.report));
        return Ok((mode == Some(ReportMode::OnChange)).then_some(Decimal::ZERO));
    };
    let decimal = Decimal::from_float(deadband)
        .filter(|_| deadband >= 0.0)
        .ok_or(PointConfigError::InvalidDeadband { deadband })?;
    match point.report {
        Some(ReportMode::Always) => Err(PointConfigError::DeadbandWithReportAlways),
        _ => Ok(Some(decimal)),
    }
}

impl<W> WriteSettings<W> {
    /// Validates the common keys, except that `fallback` is within the limits.
    pub fn compile_policy(&self) -> Result<WritePolicy, PointConfigError> {
        let to_decimal =
            |limit| Decimal::from_float(limit).ok_or(PointConfigError::NonFiniteLimit { limit });
        let limits = WriteLimits {
            min: self.min.map(to_decimal).transpose()?,
            max: self.max.map(to_decimal).transpose()?,
        };
        if let Some((min, max)) = self.min.zip(self.max).filter(|(min, max)| min > max) {
            return Err(PointConfigError::MinAboveMax { min, max });
        }
        let repeat = match self.repeat {
            Some(ConfigDuration(interval)) if !interval.is_zero() => Some(RepeatPolicy {
                interval,
                max_duration: self.repeat_for.map_or(Duration::MAX, |duration| duration.0),
                fallback: self.get_fallback_value(),
            }),
            None if self.repeat_for.is_none() && self.fallback.is_none() => None,
            _ => return Err(PointConfigError::MissingRepeatInterval),
        };
        Ok(WritePolicy { limits, repeat })
    }

    /// `fallback` as the JSON value that a command would contain.
    pub fn get_fallback_value(&self) -> Option<Json> {
        self.fallback.map(|value| match value as i64 {
            integer if integer as f64 == value => integer.into(),
            _ => value.into(),
        })
    }
}
