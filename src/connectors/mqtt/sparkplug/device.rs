//! One Sparkplug device: its metrics, their current values, and its health.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use super::metric_list::MetricList;
use super::payload::{Metric, MetricType, PropertyValue};
use super::sample::Position;
use super::value::{SampleValue, get_catalog_type};
use crate::points::{DeviceDescriptor, PointDescriptor, list_path_prefixes};

const UNSYNCHRONIZED_PROPERTY: &str = "time_unsure";
const QUALITY_PROPERTY: &str = "Quality";
const QUALITY_BAD: u32 = 0;
const QUALITY_GOOD: u32 = 192;
const QUALITY_STALE: u32 = 500;

#[derive(Default)]
pub(super) struct Device {
    /// The name from which its id derives.
    pub name: String,
    /// `None` unless it belongs to a point input of this gateway.
    pub source: Option<DeviceSource>,
    /// A config change has removed its `source`, so its queued samples do not revive it.
    pub is_removed: bool,
    pub metrics: MetricList,
    /// Its last birth lacks a metric, or has another type or property for one.
    pub has_outdated_birth: bool,
    /// `metrics` has every point of `source`, and not only the writable ones.
    pub has_all_points: bool,
    /// A sample has had a value in a list or a nested object.
    pub has_nested_metrics: bool,
    /// The host has its DBIRTH, and no DDEATH after that.
    pub is_born: bool,
    pub offline_since: Option<Instant>,
    /// The position of its newest record.
    pub position: Option<Position>,
    /// Its newest record has a good value.
    pub has_good_value: bool,
    /// A good value was sent since the last health check.
    pub is_active: bool,
}

#[derive(Clone)]
pub(super) struct DeviceSource {
    pub input: String,
    pub descriptor: Arc<DeviceDescriptor>,
}

pub(super) struct MetricState {
    pub alias: u32,
    /// `None` until the catalog or a good value determines it.
    pub datatype: Option<MetricType>,
    /// The newest value, and its time.
    pub current: Option<(SampleValue, u64)>,
    /// A sample at or before this position is historical.
    pub position: Option<Position>,
    /// The host last got a live value that was not good.
    pub is_shown_bad: bool,
    /// The host last got a value whose time was flagged.
    pub is_shown_unsynchronized: bool,
}

impl DeviceSource {
    pub(super) fn find_point(&self, name: &str) -> Option<&PointDescriptor> {
        let point_set = &self.descriptor.point_set;
        Some(&point_set.points[point_set.find_index(name)?])
    }
}

impl Device {
    /// Whether it has no polled point, so that no sample will cause its birth.
    pub(super) fn is_write_only(&self) -> bool {
        (self.source.as_ref()).is_some_and(|source| source.descriptor.point_set.groups.is_empty())
    }

    /// The indexes of the metrics whose paths start at one of `parent_names`. A configured point
    /// has no parent, whatever its name is.
    pub(super) fn list_nested_metrics(&self, parent_names: &HashSet<String>) -> Vec<usize> {
        let is_nested = |name: &str| {
            let mut parents = list_path_prefixes(name).skip(1);
            parents.any(|parent| parent_names.contains(parent))
                && (self.source.as_ref()).is_none_or(|it| it.find_point(name).is_none())
        };
        let metrics = self.metrics.list_names();
        Vec::from_iter(metrics.filter_map(|(name, index)| is_nested(name).then_some(index)))
    }

    /// Applies a config change. A metric whose point has another type starts again without a value.
    pub(super) fn replace_source(&mut self, source: DeviceSource) {
        let describe = |source: Option<&DeviceSource>, name: &str| {
            let point = source?.find_point(name)?;
            Some((point.data_type, point.units.clone(), point.write.is_some()))
        };
        let mut retyped_metrics = Vec::new();
        for (name, index) in self.metrics.list_names() {
            let old = describe(self.source.as_ref(), name);
            let new = describe(Some(&source), name);
            self.has_outdated_birth |= old != new;
            if let Some((data_type, ..)) = new
                && old.is_none_or(|old| old.0 != data_type)
            {
                retyped_metrics.push((index, get_catalog_type(data_type)));
            }
        }
        for (index, datatype) in retyped_metrics {
            let metric = &mut self.metrics[index];
            (metric.datatype, metric.current) = (datatype, None);
        }
        (self.metrics).replace_point_set(source.descriptor.point_set.clone());
        (self.source, self.is_removed) = (Some(source), false);
    }

    /// The metrics of its DBIRTH. One that has no value yet gets the time `now_ms`.
    pub(super) fn list_birth_metrics(&mut self, allows_writes: bool, now_ms: u64) -> Vec<Metric> {
        let build_metric = |(name, index): (&str, usize)| {
            let state = &self.metrics[index];
            let mut metric = match &state.current {
                Some((value, time_ms)) => state.build_metric(value, *time_ms),
                None => state.build_null_metric(QUALITY_STALE, now_ms),
            };
            metric.name = Some(name.to_owned());
            metric.datatype = Some(state.get_birth_type() as u32);
            let point = self.source.as_ref().and_then(|it| it.find_point(name));
            if let Some(units) = point.and_then(|point| point.units.as_deref()) {
                metric.add_property("engUnit", PropertyValue::String(units.to_owned()));
            }
            let is_writable = allows_writes && point.is_some_and(|point| point.write.is_some());
            metric.add_property("readOnly", PropertyValue::Boolean(!is_writable));
            metric
        };
        let metrics = Vec::from_iter(self.metrics.list_names().map(build_metric));
        let indexes = Vec::from_iter(self.metrics.list_names().map(|(_, index)| index));
        for (index, metric) in indexes.into_iter().zip(&metrics) {
            self.metrics[index].is_shown_bad = metric.is_null;
        }
        metrics
    }
}

impl MetricState {
    pub(super) fn get_birth_type(&self) -> MetricType {
        self.datatype.unwrap_or(MetricType::Double)
    }

    /// Widens the type for `value` if needed, and returns whether the type in a birth has changed.
    pub(super) fn widen_type(&mut self, value: &SampleValue) -> bool {
        let birth_type = self.get_birth_type();
        if value.is_good() {
            self.datatype = Some(value.select_type(self.datatype));
        }
        self.get_birth_type() != birth_type
    }

    /// A metric for a DDATA.
    pub(super) fn build_update(
        &mut self,
        value: &SampleValue,
        time_ms: u64,
        is_historical: bool,
    ) -> Metric {
        let mut metric = self.build_metric(value, time_ms);
        metric.is_historical = is_historical;
        if !is_historical {
            // Good is the default, but a host may keep a property until it is replaced.
            if self.is_shown_bad && !metric.is_null {
                metric.add_property(QUALITY_PROPERTY, PropertyValue::Int(QUALITY_GOOD));
            }
            self.is_shown_bad = metric.is_null;
        }
        metric
    }

    /// Sets `time_unsure` on `update`, or clears it once after a flagged one.
    pub(super) fn flag_time(&mut self, update: &mut Metric, is_unsynchronized: bool) {
        if is_unsynchronized || self.is_shown_unsynchronized {
            let value = PropertyValue::Boolean(is_unsynchronized);
            update.add_property(UNSYNCHRONIZED_PROPERTY, value);
        }
        self.is_shown_unsynchronized = is_unsynchronized;
    }

    fn build_metric(&self, value: &SampleValue, time_ms: u64) -> Metric {
        match value.encode(self.get_birth_type()) {
            None => self.build_null_metric(QUALITY_BAD, time_ms),
            value => Metric {
                alias: Some(self.alias.into()),
                timestamp: Some(time_ms),
                value,
                ..Metric::default()
            },
        }
    }

    fn build_null_metric(&self, quality: u32, time_ms: u64) -> Metric {
        let mut metric = Metric {
            alias: Some(self.alias.into()),
            timestamp: Some(time_ms),
            is_null: true,
            ..Metric::default()
        };
        metric.add_property(QUALITY_PROPERTY, PropertyValue::Int(quality));
        metric
    }
}
