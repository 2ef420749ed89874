//! Replaces the table's instances with those of a new config, and carries their state over.

use std::collections::HashMap;
use std::mem::take;
use std::sync::Arc;

use indexmap::IndexMap;

use super::{AlarmTable, DeviceInstances, Evaluation, Instance, find_instances, get_address};
use crate::model::Timestamp;
use crate::points::alarm::rule::AlarmRule;
use crate::points::alarm::state::AlarmState;
use crate::points::alarm::transition::{MonitoredDevice, TransitionKind};
use crate::points::{DeviceDescriptor, PointDirectory};

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum BindMode {
    /// Also confirms a trial that is running.
    Permanent,
    Trial,
    Rollback,
}

/// A point that an enabled rule monitors.
pub(crate) struct PointMatch<'a> {
    pub rule_index: u16,
    pub input: &'a str,
    pub device: Arc<DeviceDescriptor>,
    pub device_index: usize,
    pub point_index: usize,
}

/// One item per instance that `rules` have among `points`.
pub(crate) fn list_matches<'a>(
    rules: &'a [AlarmRule],
    points: &'a PointDirectory,
) -> impl Iterator<Item = PointMatch<'a>> {
    let enabled_rules = rules.iter().zip(0..).filter(|(it, _)| it.settings.enabled);
    enabled_rules.flat_map(|(rule, rule_index)| {
        let handles = points.list_matches(&rule.settings.point);
        handles.map(move |(input, handle)| PointMatch {
            rule_index,
            input,
            device: handle.device,
            device_index: handle.device_index,
            point_index: handle.point_index,
        })
    })
}

impl AlarmTable {
    /// Replaces the instances with one for each of `matches`, which refer to `rules`.
    ///
    /// An active instance that no longer exists is cleared at `time`, except during a trial, or if
    /// `is_retained` returns true for its key.
    pub(crate) fn bind_rules<'a>(
        &mut self,
        rules: &Arc<[AlarmRule]>,
        matches: impl Iterator<Item = PointMatch<'a>>,
        mode: BindMode,
        time: Timestamp,
        is_retained: impl Fn(&str) -> bool,
    ) {
        if mode == BindMode::Permanent {
            self.confirm_trial();
        }
        let mut devices = create_instances(rules, matches, mode == BindMode::Trial);
        let old_rule_indexes = self.find_unchanged_rules(rules);
        for device in &mut devices {
            self.move_unchanged_instances(device, &old_rule_indexes);
        }
        self.unbind_activations();
        self.devices = devices;
        self.bind_activations();

        let get_old_error =
            |old_index: &Option<u16>| self.errors[usize::from((*old_index)?)].clone();
        self.errors = old_rule_indexes.iter().map(get_old_error).collect();
        self.rules = rules.clone();
        let addresses = self
            .devices
            .iter()
            .map(|it| get_address(&it.device.descriptor));
        self.device_indexes = addresses.zip(0..).collect();
        let instance_counts = self.devices.iter().map(|it| it.instances.len());
        self.queue.set_instance_count(instance_counts.sum());

        if mode != BindMode::Trial {
            let time = Arc::new(time);
            for (key, activation) in self.unbound.extract_if(.., |key, _| !is_retained(key)) {
                self.queue.push(TransitionKind::Removed {
                    key: key.into(),
                    severity: activation.severity,
                    time: time.clone(),
                });
            }
        }
    }

    fn confirm_trial(&mut self) {
        for DeviceInstances { device, instances } in &mut self.devices {
            for instance in instances.iter_mut().filter(|it| it.is_on_trial) {
                if let AlarmState::Active(activation) = &mut instance.state
                    && activation.is_provisional
                {
                    *activation = activation.to_confirmed();
                    let key = device.format_key(instance.rule_index, instance.point_index);
                    let entry = Box::new((key, *activation));
                    self.queue.push(TransitionKind::Confirmed(entry));
                }
            }
        }
    }

    /// For each of `rules`, the index of the current rule with the same name and conditions.
    fn find_unchanged_rules(&self, rules: &[AlarmRule]) -> Vec<Option<u16>> {
        let old_indexes: HashMap<_, u16> = self.rules.iter().map(|it| &it.name).zip(0..).collect();
        let find_index = |rule: &AlarmRule| {
            let index = *old_indexes.get(&rule.name)?;
            rule.has_same_conditions(&self.rules[usize::from(index)])
                .then_some(index)
        };
        rules.iter().map(find_index).collect()
    }

    /// An instance with the same conditions on the same running input also keeps a pending delay.
    fn move_unchanged_instances(
        &mut self,
        new: &mut DeviceInstances,
        old_rule_indexes: &[Option<u16>],
    ) {
        let Some(&index) = self
            .device_indexes
            .get(&get_address(&new.device.descriptor))
        else {
            return;
        };
        let old_instances = &mut self.devices[index].instances;
        for instance in &mut new.instances {
            let range = find_instances(old_instances, instance.point_index as usize);
            let candidates = &mut old_instances[range];
            if let Some(old_rule_index) = old_rule_indexes[usize::from(instance.rule_index)]
                && let Ok(index) =
                    candidates.binary_search_by_key(&old_rule_index, |it| it.rule_index)
            {
                instance.state = take(&mut candidates[index].state);
                instance.evaluation = candidates[index].evaluation;
                instance.is_on_trial = false;
            }
        }
    }

    fn unbind_activations(&mut self) {
        for DeviceInstances { device, instances } in take(&mut self.devices) {
            for instance in instances {
                if let Some(activation) = instance.state.get_activation() {
                    let key = device.format_key(instance.rule_index, instance.point_index);
                    self.unbound.insert(key, activation);
                }
            }
        }
    }

    fn bind_activations(&mut self) {
        for DeviceInstances { device, instances } in &mut self.devices {
            for instance in instances {
                if self.unbound.is_empty() {
                    return;
                }
                let key = device.format_key(instance.rule_index, instance.point_index);
                if let Some(activation) = self.unbound.remove(&key) {
                    instance.state = AlarmState::Active(activation);
                }
            }
        }
    }
}

fn create_instances<'a>(
    rules: &Arc<[AlarmRule]>,
    matches: impl Iterator<Item = PointMatch<'a>>,
    is_on_trial: bool,
) -> Vec<DeviceInstances> {
    let mut devices = IndexMap::new();
    for point in matches {
        let entry = devices.entry(get_address(&point.device));
        let entry = entry.or_insert_with(|| DeviceInstances {
            device: Arc::new(MonitoredDevice {
                input: point.input.into(),
                descriptor: point.device,
                rules: rules.clone(),
            }),
            instances: Vec::new(),
        });
        entry.instances.push(Instance {
            state: AlarmState::Normal,
            point_index: point.point_index as u32,
            rule_index: point.rule_index,
            evaluation: Evaluation::Unknown,
            is_on_trial,
        });
    }
    for DeviceInstances { instances, .. } in devices.values_mut() {
        instances.sort_unstable_by_key(|it| (it.point_index, it.rule_index));
        instances.shrink_to_fit();
    }
    let mut devices: Vec<_> = devices.into_values().collect();
    devices.shrink_to_fit();
    devices
}
