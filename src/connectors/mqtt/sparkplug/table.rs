//! The devices and metrics that the node has seen in its queue. It outlives connections.
//!
//! Values come only from queued records, so a birth shows what the routes produce. The catalog
//! adds types, units, and the points that have no value yet.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use indexmap::IndexMap;

use super::device::{Device, DeviceSource};
use super::sample::{Content, Sample, SampleError};
use super::topic::sanitize_id;
use super::usage::Usage;
use super::value::SampleValue;
use crate::connector::ConfigSnapshot;

/// The effect of a sample on the current values.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum UpdateMode {
    /// A newer sample replaces them.
    Replace,
    /// It only supplies missing ones, and stays a live sample.
    Define,
}

/// One reading of a sample.
pub(super) struct Update {
    pub metric_index: usize,
    pub value: SampleValue,
    pub is_historical: bool,
}

#[derive(Default)]
pub(super) struct MetricTable {
    /// By device id.
    pub devices: IndexMap<String, Device>,
    snapshot: Arc<ConfigSnapshot>,
    /// The devices of all point inputs, by name.
    sources: HashMap<String, Vec<DeviceSource>>,
    usage: Usage,
}

impl MetricTable {
    pub(super) fn set_max_metrics(&mut self, max_metrics: usize) {
        self.usage.max_metrics = max_metrics;
    }

    /// Shrinks the device's next birth by about `excess_bytes`, and returns whether it has shrunk.
    /// It keeps text values of up to `max_kept_bytes`.
    pub(super) fn shrink_birth(
        &mut self,
        device_index: usize,
        excess_bytes: usize,
        max_kept_bytes: usize,
    ) -> bool {
        let device = &mut self.devices[device_index];
        (self.usage).discard_longest_texts(device, excess_bytes, max_kept_bytes)
    }

    /// Does nothing if `snapshot` is the current one. A device that it lacks becomes offline.
    pub(super) fn apply_config(&mut self, snapshot: Arc<ConfigSnapshot>) {
        if Arc::ptr_eq(&self.snapshot, &snapshot) {
            return;
        }
        self.sources.clear();
        for (input, table) in snapshot.points.list_tables() {
            for descriptor in &table.watch_catalog().borrow().devices {
                let sources = self.sources.entry(descriptor.name.clone()).or_default();
                sources.push(DeviceSource {
                    input: input.to_owned(),
                    descriptor: descriptor.clone(),
                });
            }
        }
        self.snapshot = snapshot;
        for device in self.devices.values_mut() {
            let Some(old) = &device.source else { continue };
            let name = Some(old.descriptor.name.as_str());
            match find_source(&self.sources, &old.descriptor.name, Some(&old.input)) {
                Some((source, id_name)) if id_name.as_deref().or(name) == Some(&device.name) => {
                    device.replace_source(source.clone());
                    self.usage.add_catalog_points(device);
                }
                _ => {
                    (device.source, device.is_removed) = (None, true);
                    device.offline_since.get_or_insert_with(Instant::now);
                }
            }
        }
    }

    /// Copies the health of each device from its input.
    pub(super) fn update_health(&mut self) {
        let mut health = HashMap::new();
        for device in self.devices.values_mut() {
            let Some(source) = &device.source else {
                continue;
            };
            let statuses = health.entry(source.input.clone()).or_insert_with(|| {
                let table = self.snapshot.points.get_table(&source.input);
                let statuses = table.map_or_default(|table| table.list_device_statuses());
                HashMap::<_, _>::from_iter(statuses.into_iter().map(|it| (it.0, it.1.online)))
            });
            match statuses.get(&source.descriptor.name) {
                Some(Some(true)) => device.offline_since = None,
                Some(None) if device.is_write_only() => device.offline_since = None,
                Some(None) => {}
                // A disabled input has no status.
                Some(Some(false)) | None => {
                    device.offline_since.get_or_insert_with(Instant::now);
                }
            }
        }
    }

    /// Adds what is new in `sample`, replaces `updates` with its readings, and returns the index
    /// of its device.
    pub(super) fn apply_sample(
        &mut self,
        sample: &Sample<'_>,
        mode: UpdateMode,
        updates: &mut Vec<Update>,
    ) -> Result<usize, SampleError> {
        updates.clear();
        let device_index = self.find_or_add_device(sample)?;
        let (device, usage) = (&mut self.devices[device_index], &mut self.usage);
        let (time_ms, position) = (sample.get_time_ms(), sample.position);
        let create_update = |metric_index, value| Update {
            metric_index,
            value,
            is_historical: false,
        };
        let mut bad_names = None::<HashSet<String>>;
        // Only a valid sample changes metrics, values and types: an invalid one becomes a dead letter.
        let (mut projected_usage, mut new_names) = (usage.clone(), Vec::new());
        let has_nested_values = sample.visit_values(|name, value| {
            if !device.has_all_points
                && (device.source.as_ref()).is_some_and(|it| it.find_point(name).is_some())
            {
                device.has_all_points = true;
                usage.add_catalog_points(device);
            }
            let metric_index = match device.metrics.find_index(name) {
                Some(index) => index,
                None => {
                    projected_usage.reserve_metric(device, name)?;
                    new_names.push((updates.len(), name.to_owned()));
                    usize::MAX
                }
            };
            if device.has_nested_metrics && !value.is_good() {
                bad_names.get_or_insert_default().insert(name.to_owned());
            }
            updates.push(create_update(metric_index, value));
            Ok(())
        })?;
        for (update_index, name) in new_names {
            // A JSON object can repeat a name.
            updates[update_index].metric_index = match device.metrics.find_index(&name) {
                Some(index) => index,
                None => usage.add_metric(device, &name)?,
            };
        }
        device.has_nested_metrics |= has_nested_values;
        // The host would keep the last elements of a bad array as good values.
        if let Some(bad_names) = bad_names {
            let updated_indexes: HashSet<_> = updates.iter().map(|it| it.metric_index).collect();
            for index in device.list_nested_metrics(&bad_names) {
                if !updated_indexes.contains(&index) {
                    updates.push(create_update(index, SampleValue::Bad));
                }
            }
        }
        for update in updates.iter_mut() {
            let metric = &mut device.metrics[update.metric_index];
            device.has_outdated_birth |= metric.widen_type(&update.value);
            update.is_historical = metric.position.is_some_and(|it| !position.is_after(it));
            if !update.is_historical && (mode == UpdateMode::Replace || metric.current.is_none()) {
                usage.set_current(metric, &update.value, time_ms);
            }
        }
        if mode == UpdateMode::Replace {
            for update in updates.iter().filter(|update| !update.is_historical) {
                device.metrics[update.metric_index].position = Some(position);
            }
            if device.position.is_none_or(|it| position.is_after(it)) {
                record_newest_sample(device, sample, updates);
            }
        }
        Ok(device_index)
    }

    /// Another name for the sample's device if a local device has its own, so that they stay apart.
    fn qualify_received_name(&self, sample: &Sample<'_>) -> Option<String> {
        let is_local_name = |name: &str| {
            let source = (name.split_once('/'))
                .and_then(|(input, name)| find_source(&self.sources, name, Some(input)));
            self.sources.contains_key(name) || source.is_some_and(|(_, id_name)| id_name.is_some())
        };
        let (input, mut id_name) = (sample.input?, None::<String>);
        loop {
            let name = id_name.as_deref().unwrap_or(&sample.device_name);
            if !is_local_name(name) {
                return id_name;
            }
            id_name = Some(qualify_name(input, name));
        }
    }

    fn find_or_add_device(&mut self, sample: &Sample<'_>) -> Result<usize, SampleError> {
        let point_input = sample.input.filter(|_| !sample.is_named_by_topic);
        let (source, id_name) = match find_source(&self.sources, &sample.device_name, point_input) {
            Some((source, id_name)) => (Some(source), id_name),
            None => (None, self.qualify_received_name(sample)),
        };
        let name = id_name.as_deref().unwrap_or(&sample.device_name);
        let id = sanitize_id(name);
        let index = match self.devices.get_index_of(&*id) {
            Some(index) => index,
            None => {
                if source.is_none() {
                    self.usage.reserve_device(name)?;
                }
                let device = Device {
                    name: name.to_owned(),
                    ..Device::default()
                };
                self.devices.insert_full(id.into_owned(), device).0
            }
        };
        let device = &mut self.devices[index];
        if device.name != name {
            let (name, other_name) = (name.to_owned(), device.name.clone());
            return Err(SampleError::DuplicateId { name, other_name });
        }
        if let Some(source) = source.filter(|_| device.source.is_none()) {
            device.replace_source(source.clone());
            self.usage.add_catalog_points(device);
        }
        Ok(index)
    }
}

fn record_newest_sample(device: &mut Device, sample: &Sample<'_>, updates: &[Update]) {
    device.position = Some(sample.position);
    device.has_good_value = updates.iter().any(|update| update.value.is_good());
    // The input of a local device knows its health sooner than the queue does.
    match sample.content {
        Content::Status { is_online: false } if device.source.is_none() => {
            device.offline_since.get_or_insert_with(Instant::now);
        }
        _ if device.has_good_value && device.source.is_none() && !device.is_removed => {
            device.offline_since = None
        }
        _ => {}
    }
}

/// The device `name` of `input`, and its qualified name if another input has such a device too.
fn find_source<'a>(
    sources: &'a HashMap<String, Vec<DeviceSource>>,
    name: &str,
    input: Option<&str>,
) -> Option<(&'a DeviceSource, Option<String>)> {
    let (input, candidates) = (input?, sources.get(name)?);
    let source = candidates.iter().find(|source| source.input == input)?;
    Some((
        source,
        (candidates.len() > 1).then(|| qualify_name(input, name)),
    ))
}

fn qualify_name(input: &str, name: &str) -> String {
    format!("{input}/{name}")
}
