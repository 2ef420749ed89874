//! Evaluates the points of one input, each after the points of that input that it depends on.

use std::sync::Arc;
use std::time::Instant;

use super::evaluate::{EvaluationError, SourceReading, to_source_reading};
use super::point::{ComputedPoint, get_computed_devices};
use crate::connector::ConfigSnapshot;
use crate::points::{CurrentReading, Device, PointHandle, PointReference};

/// A device index and a point index.
pub(super) type PointId = (usize, usize);
/// Reads a source of the given point from another input.
pub(super) type ReadSource<'a> =
    dyn Fn(&ComputedPoint, &PointReference, &PointHandle) -> CurrentReading + 'a;

/// The points of one input, with their sources resolved in one config.
pub(super) struct Graph {
    input_name: String,
    snapshot: Arc<ConfigSnapshot>,
    /// By device index and point index.
    nodes: Vec<Vec<Node>>,
}

pub(super) struct Node {
    /// One for each source of the point.
    bindings: Box<[Binding]>,
    evaluated_at: Option<Instant>,
    pub reading: SourceReading,
    /// Why the expression failed, if it did.
    pub error: Option<Box<EvaluationError>>,
}

pub(super) enum Binding {
    SameInput(PointId),
    OtherInput(PointHandle),
    Disabled,
}

fn get_devices<'a>(snapshot: &'a ConfigSnapshot, input_name: &str) -> &'a [Device<ComputedPoint>] {
    let table = snapshot.points.get_table(input_name);
    table
        .and_then(|table| get_computed_devices(&**table))
        .unwrap_or_default()
}

impl Graph {
    /// The graph is empty unless `input_name` is an enabled computed input.
    pub(super) fn new(input_name: &str, snapshot: Arc<ConfigSnapshot>) -> Self {
        let bind = |reference: &PointReference| match snapshot.points.find_point(reference) {
            Some(handle) if reference.input == input_name => {
                Binding::SameInput((handle.device_index, handle.point_index))
            }
            Some(handle) => Binding::OtherInput(handle),
            None => Binding::Disabled,
        };
        let create_node = |point: &ComputedPoint| Node {
            bindings: point.sources.iter().map(|it| bind(&it.reference)).collect(),
            evaluated_at: None,
            reading: None,
            error: None,
        };
        let devices = get_devices(&snapshot, input_name).iter();
        Self {
            input_name: input_name.to_owned(),
            nodes: devices
                .map(|device| device.map.points.iter().map(create_node).collect())
                .collect(),
            snapshot,
        }
    }

    /// Reuses every result that was evaluated at or after `due_at`, so the polls that are due
    /// together evaluate each point once. The traversal is iterative, since a chain has no limit.
    pub(super) fn evaluate_node(
        &mut self,
        root: PointId,
        due_at: Instant,
        now: Instant,
        read_source: &ReadSource<'_>,
    ) -> &Node {
        let devices = get_devices(&self.snapshot, &self.input_name);
        // Each point has a flag that says whether its dependencies have been evaluated.
        let mut stack = vec![(root, false)];
        while let Some((id @ (device_index, point_index), is_ready)) = stack.pop() {
            let node = &mut self.nodes[device_index][point_index];
            if !is_ready {
                if node.evaluated_at < Some(due_at) {
                    stack.push((id, true));
                    stack.extend(node.bindings.iter().filter_map(|binding| match binding {
                        Binding::SameInput(dependency) => Some((*dependency, false)),
                        _ => None,
                    }));
                }
                continue;
            }
            let point = &devices[device_index].map.points[point_index];
            let bindings = self.nodes[device_index][point_index].bindings.iter();
            let readings = bindings
                .zip(&point.sources)
                .map(|(binding, source)| match binding {
                    Binding::SameInput((device, point)) => {
                        self.nodes[*device][*point].reading.clone()
                    }
                    Binding::OtherInput(handle) => {
                        to_source_reading(Some(read_source(point, &source.reference, handle)))
                    }
                    Binding::Disabled => to_source_reading(None),
                });
            let result = point.evaluate(&Vec::from_iter(readings), &self.snapshot.gateway);
            let node = &mut self.nodes[device_index][point_index];
            node.evaluated_at = Some(now.max(due_at));
            (node.reading, node.error) = match result {
                Ok(reading) => (reading, None),
                Err(error) => (Some(Err(error.to_quality())), Some(Box::new(error))),
            };
        }
        &self.nodes[root.0][root.1]
    }
}

/// Evaluates the point `reference` of a validated config as a running gateway would, with no I/O.
/// `read_source` supplies the points of other inputs. Returns `None` if it is not a computed point,
/// and [`CurrentReading::Pending`] if a source is.
pub fn evaluate_point(
    snapshot: &Arc<ConfigSnapshot>,
    reference: &PointReference,
    read_source: &dyn Fn(&PointReference) -> CurrentReading,
) -> Option<CurrentReading> {
    let handle = snapshot.points.find_point(reference)?;
    get_computed_devices(&*handle.table)?;
    let (id, now) = ((handle.device_index, handle.point_index), Instant::now());
    let mut graph = Graph::new(&reference.input, snapshot.clone());
    let node = graph.evaluate_node(id, now, now, &|_, source, _| read_source(source));
    let reading = node.reading.clone();
    Some(reading.map_or(CurrentReading::Pending, CurrentReading::Available))
}
