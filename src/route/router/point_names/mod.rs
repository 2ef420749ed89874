//! Warns of a device or a point that a route names, and that no event of its inputs has.
//!
//! A name is reported only if every event that can reach the route is known to lack it. So nothing
//! is reported for a route that also reads another kind of input, or for a payload that an earlier
//! route has replaced.

mod aggregate;
mod names;

use std::collections::BTreeSet;
use std::rc::Rc;

use self::names::{InputNames, Mismatch, suggest_name};
use super::table::Router;
use crate::expr::{Expression, Reference};
use crate::model::{ConfigIssues, ConfigPath};
use crate::points::Catalog;
use crate::route::aggregate::AggregateSettings;
use crate::route::graph::build_route_path;

/// A report shows no more, and each suggestion takes time in proportion to the number of points.
const MAX_WARNINGS: usize = 100;
/// The fields of a point input's events and status events.
const EVENT_FIELDS: [&str; 7] = [
    "device",
    "time",
    "time_unsure",
    "values",
    "bad",
    "online",
    "reason",
];

/// What is known about the events that one input sends along one chain.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Flow<'a> {
    input: usize,
    /// The only device that the filters in the chain select.
    device: Option<&'a str>,
    /// The routes that have aggregated the payload. `None` unless it is a point input's event.
    aggregates: Option<Vec<usize>>,
    is_topic_subject: bool,
}

struct NameChecker<'a> {
    router: &'a Router,
    /// `None` for an input that is not a point input.
    inputs: Vec<Option<InputNames<'a>>>,
    /// The flows that leave each route that has been checked.
    results: Vec<Option<Rc<[Flow<'a>]>>>,
    warnings: ConfigIssues,
}

impl Router {
    /// `catalogs` has an element for each input, which is `None` unless it is a point input.
    pub(crate) fn check_point_names(
        &self,
        catalogs: &[Option<Catalog>],
        issues: &mut ConfigIssues,
    ) {
        let inputs = self
            .topology
            .inputs
            .iter()
            .enumerate()
            .map(|(index, input)| {
                let catalog = catalogs.get(index)?.as_ref()?;
                Some(InputNames::new(&input.name, catalog))
            });
        let mut checker = NameChecker {
            router: self,
            inputs: inputs.collect(),
            results: vec![None; self.routes.len()],
            warnings: ConfigIssues::default(),
        };
        if checker.inputs.iter().any(Option::is_some) {
            (0..self.routes.len()).for_each(|route| drop(checker.check_route(route)));
            issues.0.append(&mut checker.warnings.0);
        }
    }
}

impl<'a> NameChecker<'a> {
    /// Checks a route once, after its parents. Returns the flows that leave it.
    fn check_route(&mut self, index: usize) -> Rc<[Flow<'a>]> {
        if let Some(flows) = &self.results[index] {
            return flows.clone();
        }
        let router = self.router;
        let route = &router.routes[index];
        let settings = &route.settings;
        if !settings.enabled {
            return Rc::default();
        }
        let key = build_route_path(router.get_route_name(index));
        let mut flows = BTreeSet::from_iter(route.links.inputs.iter().map(|&input| Flow {
            input,
            device: None,
            aggregates: self.inputs[input].is_some().then(Vec::new),
            is_topic_subject: router.topology.inputs[input].topic_prefix.is_none(),
        }));
        for &parent in &route.links.parents {
            flows.extend(self.check_route(parent).iter().cloned());
        }
        let mut flows = Vec::from_iter(flows);
        if let Some(filter) = &settings.filter {
            self.check_filter(&key.join("match"), filter, &flows);
            flows.retain_mut(|flow| self.apply_filter(filter, flow));
        }

        let mut parent_flows = Vec::new();
        if let Some(split) = &route.rule.split {
            self.check_expression(&key.join("split"), split, &flows, &[]);
            parent_flows = flows.clone();
            flows.iter_mut().for_each(|flow| flow.aggregates = None);
        }
        if let Some(condition) = route.rule.get_condition() {
            self.check_expression(&key.join("when"), condition, &flows, &parent_flows);
        }
        if let Some(aggregate) = &settings.aggregate {
            self.check_aggregate(&key.join("aggregate"), aggregate, &flows);
            let chains = flows.iter_mut().filter_map(|flow| flow.aggregates.as_mut());
            chains.for_each(|aggregates| aggregates.push(index));
            parent_flows.clear();
        }
        for (key, references) in route.rule.list_template_references(&key) {
            self.check_references(&key, references, &flows, &parent_flows);
        }

        for flow in &mut flows {
            flow.aggregates.take_if(|_| settings.data.is_some());
            flow.is_topic_subject &= settings.topic.is_none();
        }
        self.results[index].insert(flows.into()).clone()
    }

    /// Narrows `flow` to the events that `filter` selects. Returns false if there are none.
    fn apply_filter(&self, filter: &'a str, flow: &mut Flow<'a>) -> bool {
        match self.inputs[flow.input]
            .as_ref()
            .map(|it| it.match_filter(filter))
        {
            None | Some(Ok(None)) => true,
            Some(Ok(Some(device))) => *flow.device.get_or_insert(device) == device,
            Some(Err(_)) => false,
        }
    }

    /// `None` unless there is a flow, and all are from point inputs.
    fn list_inputs(&self, flows: &[Flow<'a>]) -> Option<Vec<&InputNames<'a>>> {
        if flows.is_empty() || self.warnings.0.len() >= MAX_WARNINGS {
            return None;
        }
        let inputs = flows.iter().map(|flow| self.inputs[flow.input].as_ref());
        inputs.collect()
    }

    /// As `list_inputs`, if the payload of every flow is a point input's event.
    fn list_payload_inputs(&self, flows: &[Flow<'a>]) -> Option<Vec<&InputNames<'a>>> {
        let is_known = flows.iter().all(|flow| flow.aggregates.is_some());
        self.list_inputs(flows).filter(|_| is_known)
    }

    fn check_filter(&mut self, key: &ConfigPath, filter: &str, flows: &[Flow<'a>]) -> Option<()> {
        // The wildcards of another protocol have a warning of their own.
        let has_foreign_wildcard = filter.split(['/', '.']).any(|it| matches!(it, "*" | ">"));
        let inputs = self.list_inputs(flows).filter(|_| !has_foreign_wildcard)?;
        let mismatches = inputs
            .iter()
            .map(|it| Some((it.match_filter(filter).err()?, it)));
        let mismatches = mismatches.collect::<Option<Vec<_>>>()?;
        let &(nearest, input) = mismatches.iter().max_by_key(|(mismatch, _)| *mismatch)?;
        let nearest_inputs = mismatches
            .iter()
            .filter(|it| it.0 == nearest)
            .map(|it| it.1);
        let mut levels = filter.split('/');
        let reason = match nearest {
            Mismatch::Input => format!(
                "a subject starts with the name of its input; {}",
                suggest_name(levels.next()?, nearest_inputs.map(|input| input.name()))
            ),
            Mismatch::Device => {
                let device = levels.nth(1)?;
                let devices = nearest_inputs.flat_map(|input| input.list_devices());
                format!(
                    "there is no device `{device}`; {}",
                    suggest_name(device, devices)
                )
            }
            Mismatch::Levels => format!(
                "subjects are `{0}/<device>` and `{0}/<device>/status`, and points are in the payload",
                input.name()
            ),
        };
        let message = format!("`{filter}` matches no event: {reason}");
        self.warnings.add_warning(key.clone(), message);
        Some(())
    }

    /// `parent_flows` describe `msg.parent`, and are empty if nothing is known about it.
    fn check_expression(
        &mut self,
        key: &ConfigPath,
        expression: &Expression,
        flows: &[Flow<'a>],
        parent_flows: &[Flow<'a>],
    ) {
        self.check_references(key, expression.references(), flows, parent_flows);
        for comparison in expression.list_comparisons() {
            let path = Vec::from_iter(comparison.operand.path.iter().map(String::as_str));
            let payload_flows = select_payload_flows(&path, flows, parent_flows);
            let literal = comparison.literal;
            match (&path[..], comparison.is_key_test) {
                (["msg", _, "values" | "bad"], true) => {
                    self.check_point(key, literal, payload_flows)
                }
                (["msg", _, "device"], false) => self.check_device(key, literal, payload_flows),
                (["msg", "subject"], false) => self.check_filter(key, literal, flows),
                (["msg", "topic"], false) if flows.iter().all(|flow| flow.is_topic_subject) => {
                    self.check_filter(key, literal, flows)
                }
                _ => None,
            };
        }
    }

    fn check_references(
        &mut self,
        key: &ConfigPath,
        references: &[Reference],
        flows: &[Flow<'a>],
        parent_flows: &[Flow<'a>],
    ) {
        // A field that is both tested and read has two references.
        for path in BTreeSet::from_iter(references.iter().map(|it| &it.path)) {
            let path = Vec::from_iter(path.iter().map(String::as_str));
            let flows = select_payload_flows(&path, flows, parent_flows);
            match path[..] {
                [_, _, "values" | "bad", point, ..] => self.check_point(key, point, flows),
                [_, _, field, ..] if !EVENT_FIELDS.contains(&field) => {
                    self.report_unknown_field(key, field, flows)
                }
                _ => None,
            };
        }
    }

    fn check_device(&mut self, key: &ConfigPath, device: &str, flows: &[Flow<'a>]) -> Option<()> {
        let inputs = self.list_payload_inputs(flows)?;
        if !inputs.iter().any(|input| input.has_device(device)) {
            let devices = inputs.iter().flat_map(|input| input.list_devices());
            let message = format!(
                "there is no device `{device}`; {}",
                suggest_name(device, devices)
            );
            self.warnings.add_warning(key.clone(), message);
        }
        Some(())
    }

    fn check_point(&mut self, key: &ConfigPath, point: &str, flows: &[Flow<'a>]) -> Option<()> {
        if !self.has_point(point, flows)? {
            let inputs = self.list_inputs(flows)?;
            let points = (inputs.iter().zip(flows)).flat_map(|(input, flow)| {
                input.list_points(flow.device, &self.list_aggregates(flow))
            });
            let suggestion = suggest_name(point, points);
            let message = format!("no event of this route has a point `{point}`; {suggestion}");
            self.warnings.add_warning(key.clone(), message);
        }
        Some(())
    }

    fn report_unknown_field(
        &mut self,
        key: &ConfigPath,
        field: &str,
        flows: &[Flow<'a>],
    ) -> Option<()> {
        let suggestion = match self.has_point(field, flows)? {
            true => format!("did you mean `values.{field}`?"),
            false => suggest_name(field, EVENT_FIELDS.into_iter()),
        };
        let message = format!("no event of this route has a field `{field}`; {suggestion}");
        self.warnings.add_warning(key.clone(), message);
        Some(())
    }

    /// `None` if that cannot be determined.
    fn has_point(&self, point: &str, flows: &[Flow<'a>]) -> Option<bool> {
        let mut pairs = self.list_payload_inputs(flows)?.into_iter().zip(flows);
        Some(
            pairs.any(|(input, flow)| {
                input.has_point(flow.device, &self.list_aggregates(flow), point)
            }),
        )
    }

    fn list_aggregates(&self, flow: &Flow<'a>) -> Vec<&'a AggregateSettings> {
        let (routes, indexes) = (&self.router.routes, flow.aggregates.iter().flatten());
        Vec::from_iter(indexes.filter_map(|&index| routes[index].settings.aggregate.as_ref()))
    }
}

/// The flows that describe the payload in which `path` starts, if it starts in one.
fn select_payload_flows<'s, 'a>(
    path: &[&str],
    flows: &'s [Flow<'a>],
    parent_flows: &'s [Flow<'a>],
) -> &'s [Flow<'a>] {
    match path {
        ["msg", "data", ..] => flows,
        ["msg", "parent", ..] => parent_flows,
        _ => &[],
    }
}
