//! The checks that need the whole config: references to points and variables, and cycles.

use std::collections::{HashMap, HashSet};

use super::point::{ComputedPoint, get_computed_devices};
use crate::connector::ConfigSnapshot;
use crate::model::{ConfigIssues, ConfigPath};
use crate::points::gateway_variable::{UnknownFieldError, check_gateway_fields};
use crate::points::{Device, Layers, PointDirectory, PointReference};

#[derive(Debug, thiserror::Error)]
pub(super) enum ReferenceError {
    #[error(transparent)]
    UnknownField(#[from] UnknownFieldError),
    #[error("a point cannot depend on itself, and these form a cycle: {}", points.join(" -> "))]
    Cycle { points: Vec<String> },
}

/// The config paths of one device's points and sources.
pub(super) struct DeviceKeys {
    /// Each layer's path, and the names in its `sources`.
    layers: Vec<(ConfigPath, Vec<String>)>,
    /// By point index: the index of the point's layer, and its index in that layer.
    positions: Vec<(usize, usize)>,
}

impl DeviceKeys {
    pub(super) fn new(device: &Device<ComputedPoint>, layers: Layers<'_, ComputedPoint>) -> Self {
        let mut positions = vec![(0, 0); device.map.points.len()];
        for (layer_index, layer) in layers.0.iter().enumerate() {
            for (index, point) in layer.settings.points.iter().enumerate() {
                if let Some(point_index) = device.point_set().find_index(&point.name) {
                    positions[point_index] = (layer_index, index);
                }
            }
        }
        let layers = layers.0.iter().map(|layer| {
            let names = layer.settings.options.sources.keys();
            (layer.key.clone(), names.cloned().collect())
        });
        Self {
            layers: layers.collect(),
            positions,
        }
    }

    fn get_point_key(&self, point_index: usize) -> ConfigPath {
        let (layer_index, index) = self.positions[point_index];
        self.layers[layer_index].0.join("points").join(index)
    }

    /// The path of the last layer that has `variable` in its `sources`.
    fn find_layer_key(&self, variable: &String) -> Option<ConfigPath> {
        let mut layers = self.layers.iter().rev();
        Some(
            layers
                .find(|(_, names)| names.contains(variable))?
                .0
                .clone(),
        )
    }
}

pub(super) fn check_points(
    input_name: &str,
    devices: &[Device<ComputedPoint>],
    device_keys: &[DeviceKeys],
    snapshot: &ConfigSnapshot,
    issues: &mut ConfigIssues,
) {
    let mut cycle_finder = CycleFinder::default();
    // Points share the sources of their device, and devices those of their profile.
    let mut checked_keys = HashSet::new();
    for (device, keys) in devices.iter().zip(device_keys) {
        for (point_index, point) in device.map.points.iter().enumerate() {
            let point_key = keys.get_point_key(point_index);
            for (index, source) in point.sources.iter().enumerate() {
                let table_key = keys
                    .find_layer_key(&source.variable)
                    .filter(|_| index >= point.own_source_count)
                    .unwrap_or_else(|| point_key.clone());
                let key = table_key.join("sources").join(source.variable.as_str());
                if checked_keys.insert(key.to_string()) {
                    let pattern = (&source.reference).into();
                    snapshot.points.validate_pattern(&pattern, key, issues);
                }
            }
            let reference = PointReference {
                input: input_name.to_owned(),
                device: device.name().to_owned(),
                point: device.point_set().points[point_index].name.to_string(),
            };
            let result = check_gateway_fields(&point.expression, &snapshot.gateway)
                .map_err(ReferenceError::from)
                .and_then(|()| cycle_finder.check_point(reference, &snapshot.points));
            issues.ok_or_record(point_key.join("expr"), result);
        }
    }
}

/// A depth-first search over the computed points of all inputs, which visits each point once.
#[derive(Default)]
struct CycleFinder {
    /// The visited points. One on the current path has its index in the path.
    visited: HashMap<PointReference, Option<usize>>,
}

impl CycleFinder {
    fn check_point(
        &mut self,
        root: PointReference,
        points: &PointDirectory,
    ) -> Result<(), ReferenceError> {
        // Each point on the path, with the sources that have not been followed yet.
        let mut path: Vec<(PointReference, Vec<PointReference>)> = Vec::new();
        let (mut next, mut cycle) = (Some(root), None);
        loop {
            match next.map(|point| (self.visited.get(&point).copied(), point)) {
                Some((Some(Some(index)), point)) if cycle.is_none() => {
                    let members = path[index..].iter().map(|(member, _)| member);
                    cycle = Some(members.chain([&point]).map(ToString::to_string).collect());
                }
                Some((Some(_), _)) => {}
                Some((None, point)) => {
                    if let Some(sources) = list_sources(&point, points) {
                        self.visited.insert(point.clone(), Some(path.len()));
                        path.push((point, sources));
                    }
                }
                None => self
                    .visited
                    .extend(path.pop().map(|(point, _)| (point, None))),
            }
            match path.last_mut() {
                Some((_, sources)) => next = sources.pop(),
                None => {
                    return cycle.map_or(Ok(()), |points| Err(ReferenceError::Cycle { points }));
                }
            }
        }
    }
}

/// `None` unless `reference` is a computed point.
fn list_sources(
    reference: &PointReference,
    points: &PointDirectory,
) -> Option<Vec<PointReference>> {
    let handle = points.find_point(reference)?;
    let device = &get_computed_devices(&*handle.table)?[handle.device_index];
    let sources = device.map.points[handle.point_index].sources.iter();
    Some(sources.map(|source| source.reference.clone()).collect())
}
