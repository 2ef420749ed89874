//! The points of all inputs of one config, for components that refer to them by name.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use indexmap::IndexMap;

use super::catalog::{DeviceDescriptor, PointDescriptor};
use super::freshness::CurrentReading;
use super::reference::{PointPattern, PointReference, matches_level};
use super::table::PointTable;
use crate::model::{ConfigIssues, ConfigPath, format_suggestion};

/// Why a reference or a pattern selects no point that is being polled.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum LookupError {
    #[error("no point input `{name}`; {suggestion}")]
    UnknownInput { name: String, suggestion: String },
    #[error("the input `{name}` receives messages and has no points")]
    NotPointInput { name: String },
    #[error("no device `{name}` for `{pattern}`; {suggestion}")]
    UnknownDevice {
        pattern: String,
        name: String,
        suggestion: String,
    },
    #[error("no point matches `{pattern}`; {suggestion}")]
    UnknownPoint { pattern: String, suggestion: String },
    #[error("`{pattern}` has `poll = false`, so it never has a value")]
    NotPolled { pattern: String },
    #[error("`{pattern}` has no value while its input or device is disabled")]
    Disabled { pattern: String },
    #[error("`{pattern}` cannot be checked, because the points of its input are not all known")]
    Unchecked { pattern: String },
}

#[derive(Default)]
pub struct PointDirectory {
    inputs: IndexMap<String, InputEntry>,
}

enum InputEntry {
    Points(InputPoints),
    NoPoints,
    /// Its points are not all known.
    Unchecked,
}

struct InputPoints {
    table: Arc<dyn PointTable>,
    is_enabled: bool,
    /// In the order of the catalog.
    devices: IndexMap<String, Arc<DeviceDescriptor>>,
    omitted_devices: Vec<String>,
}

/// Constant-time access to one point. It is valid until the next config change.
#[derive(Clone)]
pub struct PointHandle {
    pub table: Arc<dyn PointTable>,
    pub device: Arc<DeviceDescriptor>,
    pub device_index: usize,
    pub point_index: usize,
    resolved_at: Instant,
}

impl PointHandle {
    pub fn descriptor(&self) -> &PointDescriptor {
        &self.device.point_set.points[self.point_index]
    }

    /// `max_age` replaces the default rule for staleness.
    pub fn get_current_reading(&self, max_age: Option<Duration>, now: Instant) -> CurrentReading {
        self.table
            .get_reading_state(self.device_index, self.point_index)
            .into_current_reading(max_age, self.resolved_at, now)
    }

    /// As [`Self::get_current_reading`], for pairs of a point and its `max_age`. The points of one
    /// device are read at one instant, so a poll is included either wholly or not at all.
    pub fn get_current_readings(
        points: &[(&Self, Option<Duration>)],
        now: Instant,
    ) -> Vec<CurrentReading> {
        let get_device = |position: &usize| Arc::as_ptr(&points[*position].0.device);
        let mut positions = Vec::from_iter(0..points.len());
        positions.sort_by_key(get_device);
        let mut readings = vec![CurrentReading::Pending; points.len()];
        for group in positions.chunk_by(|left, right| get_device(left) == get_device(right)) {
            let first = points[group[0]].0;
            let point_indexes = Vec::from_iter(group.iter().map(|it| points[*it].0.point_index));
            let states = first
                .table
                .get_reading_states(first.device_index, &point_indexes);
            for (&position, state) in group.iter().zip(states) {
                let (handle, max_age) = points[position];
                readings[position] = state.into_current_reading(max_age, handle.resolved_at, now);
            }
        }
        readings
    }

    /// The numbers that the point reports as text, each with its label.
    pub fn labels(&self) -> &[(i128, String)] {
        self.table.get_labels(self.device_index, self.point_index)
    }
}

impl InputPoints {
    fn create_handle(&self, device_index: usize, point_index: usize) -> PointHandle {
        PointHandle {
            table: self.table.clone(),
            device: self.devices[device_index].clone(),
            device_index,
            point_index,
            resolved_at: Instant::now(),
        }
    }

    /// Includes points that are not polled.
    fn list_matches(&self, pattern: &PointPattern) -> impl Iterator<Item = PointHandle> {
        let device_indexes = select_indexes(&pattern.device, self.devices.len(), |name| {
            self.devices.get_index_of(name)
        });
        device_indexes.flat_map(move |device_index| {
            let point_set = &self.devices[device_index].point_set;
            select_indexes(&pattern.point, point_set.points.len(), |name| {
                point_set.find_index(name)
            })
            .map(move |point_index| self.create_handle(device_index, point_index))
        })
    }
}

/// All of `0..count` for a wildcard, and otherwise the index of the name, if it has one.
fn select_indexes(
    level: &Option<String>,
    count: usize,
    find_index: impl FnOnce(&str) -> Option<usize>,
) -> std::ops::Range<usize> {
    level.as_deref().map_or(0..count, |name| {
        find_index(name).map_or(0..0, |index| index..index + 1)
    })
}

impl PointDirectory {
    /// `table` is `None` for an input that is not a point input.
    pub fn add_input(&mut self, name: &str, table: Option<Arc<dyn PointTable>>, is_enabled: bool) {
        let entry = table.map_or(InputEntry::NoPoints, |table| {
            let catalog = table.watch_catalog().borrow().clone();
            let devices = catalog.devices.into_iter();
            InputEntry::Points(InputPoints {
                table,
                is_enabled,
                devices: devices.map(|it| (it.name.clone(), it)).collect(),
                omitted_devices: catalog.omitted_devices,
            })
        });
        self.inputs.insert(name.to_owned(), entry);
    }

    /// For an input whose points are not all known, as after an error in its settings.
    pub fn add_unchecked_input(&mut self, name: &str) {
        self.inputs.insert(name.to_owned(), InputEntry::Unchecked);
    }

    /// The name and table of each point input, also of a disabled one.
    pub fn list_tables(&self) -> impl Iterator<Item = (&str, &Arc<dyn PointTable>)> {
        self.list_point_inputs(&None)
            .map(|(name, points)| (name, &points.table))
    }

    /// `None` unless `input` is an enabled point input.
    pub fn get_table(&self, input: &str) -> Option<&Arc<dyn PointTable>> {
        match self.inputs.get(input)? {
            InputEntry::Points(points) if points.is_enabled => Some(&points.table),
            _ => None,
        }
    }

    /// `None` unless the point is being polled. [`Self::check_pattern`] gives the reason.
    pub fn find_point(&self, reference: &PointReference) -> Option<PointHandle> {
        let (_, handle) = self.list_matches(&reference.into()).next()?;
        Some(handle)
    }

    /// As [`Self::find_point`], and also finds a point with `poll = false`.
    pub fn find_configured_point(&self, reference: &PointReference) -> Option<PointHandle> {
        let pattern = PointPattern::from(reference);
        let (_, points) = self.list_point_inputs(&pattern.input).next()?;
        points
            .list_matches(&pattern)
            .next()
            .filter(|_| points.is_enabled)
    }

    /// The matching points that are being polled, in config order, each with its input's name.
    pub fn list_matches<'a>(
        &'a self,
        pattern: &'a PointPattern,
    ) -> impl Iterator<Item = (&'a str, PointHandle)> {
        self.list_point_inputs(&pattern.input)
            .filter(|(_, points)| points.is_enabled)
            .flat_map(|(name, points)| points.list_matches(pattern).map(move |it| (name, it)))
            .filter(|(_, handle)| handle.descriptor().is_polled())
    }

    /// Records the result of [`Self::check_pattern`] at `key`. A disabled point is a warning.
    pub fn validate_pattern(
        &self,
        pattern: &PointPattern,
        key: ConfigPath,
        issues: &mut ConfigIssues,
    ) {
        match self.check_pattern(pattern) {
            Ok(()) | Err(LookupError::Unchecked { .. }) => {}
            Err(error @ LookupError::Disabled { .. }) => issues.add_warning(key, error.to_string()),
            Err(error) => issues.add_error(key, error.to_string()),
        }
    }

    /// Succeeds if `pattern` matches at least one point that is being polled.
    pub fn check_pattern(&self, pattern: &PointPattern) -> Result<(), LookupError> {
        if self.list_matches(pattern).next().is_some() {
            return Ok(());
        }
        let text = pattern.to_string();
        let is_unchecked = |(name, entry): (&String, &InputEntry)| {
            matches!(entry, InputEntry::Unchecked) && matches_level(&pattern.input, name)
        };
        if self.inputs.iter().any(is_unchecked) {
            return Err(LookupError::Unchecked { pattern: text });
        }
        let inputs: Vec<_> = self
            .list_point_inputs(&pattern.input)
            .map(|it| it.1)
            .collect();
        if let Some(name) = pattern.input.clone().filter(|_| inputs.is_empty()) {
            let names = self.list_point_inputs(&None).map(|(name, _)| name);
            return Err(match self.inputs.contains_key(&name) {
                true => LookupError::NotPointInput { name },
                false => LookupError::UnknownInput {
                    suggestion: format_suggestion(&name, names),
                    name,
                },
            });
        }
        Err(describe_mismatch(pattern, &inputs))
    }

    fn list_point_inputs(
        &self,
        level: &Option<String>,
    ) -> impl Iterator<Item = (&str, &InputPoints)> + use<'_> {
        let indexes = select_indexes(level, self.inputs.len(), |name| {
            self.inputs.get_index_of(name)
        });
        indexes.filter_map(|index| match self.inputs.get_index(index)? {
            (name, InputEntry::Points(points)) => Some((name.as_str(), points)),
            _ => None,
        })
    }
}

/// `inputs` are those that `pattern` selects, and none is polling a matching point.
fn describe_mismatch(pattern: &PointPattern, inputs: &[&InputPoints]) -> LookupError {
    let text = pattern.to_string();
    let omitted_names = || inputs.iter().flat_map(|input| &input.omitted_devices);
    let matches = || inputs.iter().flat_map(|input| input.list_matches(pattern));
    if omitted_names().any(|name| matches_level(&pattern.device, name))
        || matches().any(|handle| handle.descriptor().is_polled())
    {
        return LookupError::Disabled { pattern: text };
    }
    if matches().next().is_some() {
        return LookupError::NotPolled { pattern: text };
    }
    let devices = || inputs.iter().flat_map(|input| input.devices.values());
    let selected_devices = || devices().filter(|it| matches_level(&pattern.device, &it.name));
    match &pattern.device {
        Some(name) if selected_devices().next().is_none() => {
            let names = devices().map(|device| &device.name).chain(omitted_names());
            LookupError::UnknownDevice {
                pattern: text,
                name: name.clone(),
                suggestion: format_suggestion(name, BTreeSet::from_iter(names.map(String::as_str))),
            }
        }
        _ => {
            let points = selected_devices().flat_map(|device| &device.point_set.points);
            let names = BTreeSet::from_iter(points.map(|point| &*point.name));
            LookupError::UnknownPoint {
                pattern: text,
                suggestion: format_suggestion(pattern.point.as_deref().unwrap_or_default(), names),
            }
        }
    }
}
