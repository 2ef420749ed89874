//! The names that can occur in the events that reach a route.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::sync::Arc;

use crate::model::format_suggestion;
use crate::points::{Catalog, PointSet, list_path_prefixes};
use crate::route::aggregate::{AggregateSettings, Function};

/// Bounds the cost of a suggestion, since each `aggregate` in a chain multiplies the names.
const MAX_CANDIDATES: usize = 100_000;
/// With more valid names than this, a message gives only the nearest one.
const MAX_LISTED_NAMES: usize = 12;
const STATUS_LEVEL: &str = "status";

/// The devices and points of one point input.
pub(super) struct InputNames<'a> {
    name: &'a str,
    /// `None` for a disabled device, whose points are unknown.
    devices: BTreeMap<&'a str, Option<&'a PointSet>>,
    /// Each distinct one of `devices`.
    point_sets: Vec<&'a PointSet>,
    all_points: BTreeSet<&'a str>,
}

/// Why a filter matches no subject of a point input. A later variant is a nearer miss.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Mismatch {
    Input,
    Device,
    Levels,
}

impl<'a> InputNames<'a> {
    pub(super) fn new(name: &'a str, catalog: &'a Catalog) -> Self {
        let omitted = catalog.omitted_devices.iter().map(|name| (&**name, None));
        let devices = (catalog.devices.iter()).map(|it| (&*it.name, Some(&*it.point_set)));
        let mut visited_sets = HashSet::new();
        let point_sets: Vec<_> = (catalog.devices.iter())
            .filter(|device| visited_sets.insert(Arc::as_ptr(&device.point_set)))
            .map(|device| &*device.point_set)
            .collect();
        let all_points = point_sets.iter().flat_map(|&it| &it.points);
        Self {
            name,
            devices: omitted.chain(devices).collect(),
            all_points: all_points.map(|point| &*point.name).collect(),
            point_sets,
        }
    }

    pub(super) fn name(&self) -> &'a str {
        self.name
    }

    pub(super) fn has_device(&self, name: &str) -> bool {
        self.devices.contains_key(name)
    }

    pub(super) fn list_devices(&self) -> impl Iterator<Item = &'a str> {
        self.devices.keys().copied()
    }

    /// Compares `filter` with `<input>/<device>` and `<input>/<device>/status`. Returns the device
    /// that it selects, or `None` for all.
    pub(super) fn match_filter<'f>(&self, filter: &'f str) -> Result<Option<&'f str>, Mismatch> {
        let levels = Vec::from_iter(filter.splitn(3, '/'));
        let device = match levels[..] {
            ["#"] => return Ok(None),
            [input, ..] if input != "+" && input != self.name => return Err(Mismatch::Input),
            [_, "+" | "#", ..] => None,
            [_, device, ..] if self.has_device(device) => Some(device),
            [_, _, ..] => return Err(Mismatch::Device),
            _ => return Err(Mismatch::Levels),
        };
        match levels.get(2).map(|rest| rest.trim_suffix("/#")) {
            None | Some(STATUS_LEVEL | "+" | "#") => Ok(device),
            Some(_) => Err(Mismatch::Levels),
        }
    }

    /// Whether the events of `device`, or of any device, can have the point `name` after they have
    /// passed `aggregates`.
    pub(super) fn has_point(
        &self,
        device: Option<&str>,
        aggregates: &[&AggregateSettings],
        name: &str,
    ) -> bool {
        let Some((last, earlier)) = aggregates.split_last() else {
            return match device {
                Some(device) => self.devices[device].is_none_or(|it| it.find_index(name).is_some()),
                None => self.all_points.contains(name),
            };
        };
        name.rsplit_once('_').is_some_and(|(point, function)| {
            let mut functions = last.get_functions(point).iter();
            functions.any(|it| it.name() == function) && self.has_path(device, earlier, point)
        })
    }

    /// As `has_point`, but `path` may also name an element of an array point.
    pub(super) fn has_path(
        &self,
        device: Option<&str>,
        aggregates: &[&AggregateSettings],
        path: &str,
    ) -> bool {
        match aggregates {
            [] => list_path_prefixes(path).any(|name| self.has_point(device, &[], name)),
            _ => self.has_point(device, aggregates, path),
        }
    }

    /// A point of `device`, or of any device, that is reported only on change, and a function of
    /// `settings` that needs all its samples.
    pub(super) fn find_undersampled_point(
        &self,
        device: Option<&str>,
        settings: &AggregateSettings,
    ) -> Option<(&'a str, Function)> {
        let point_sets = match device {
            Some(device) => self.devices[device].as_slice(),
            None => &self.point_sets,
        };
        let filtered_sets = point_sets.iter().filter(|it| it.heartbeat.is_some());
        let points = filtered_sets.flat_map(|&point_set| &point_set.points);
        points
            .filter(|point| point.deadband.is_some() && point.is_polled())
            .find_map(|point| {
                let mut functions = settings.list_nested_functions(&point.name);
                Some((&*point.name, *functions.find(|it| it.needs_every_sample())?))
            })
    }

    /// The names for which `has_point` is true.
    pub(super) fn list_points(
        &self,
        device: Option<&str>,
        aggregates: &[&AggregateSettings],
    ) -> Vec<String> {
        let points = match device.and_then(|device| self.devices[device]) {
            Some(point_set) => {
                Vec::from_iter(point_set.points.iter().map(|it| it.name.to_string()))
            }
            None => Vec::from_iter(self.all_points.iter().map(ToString::to_string)),
        };
        aggregates.iter().fold(points, |points, settings| {
            let results = points.iter().flat_map(|point| {
                let functions = settings.get_functions(point).iter();
                functions.map(move |function| format!("{point}_{}", function.name()))
            });
            results.take(MAX_CANDIDATES).collect()
        })
    }
}

/// As `format_suggestion`, but it never lists a large number of names.
pub(super) fn suggest_name<T: AsRef<str> + Ord>(
    misspelled: &str,
    names: impl Iterator<Item = T>,
) -> String {
    let names = BTreeSet::from_iter(names.take(MAX_CANDIDATES));
    let names = names.iter().map(AsRef::as_ref);
    if names.len() <= MAX_LISTED_NAMES {
        return format_suggestion(misspelled, names);
    }
    let misspelled = misspelled.to_lowercase();
    let scored = names.map(|name| {
        (
            strsim::jaro_winkler(&misspelled, &name.to_lowercase()),
            name,
        )
    });
    let nearest = scored.max_by(|a, b| a.0.total_cmp(&b.0));
    format!("did you mean `{}`?", nearest.map_or("", |(_, name)| name))
}
