//! The state of every alarm instance, and its update from polls.

pub(super) mod bind;
mod summary;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

pub(crate) use bind::{BindMode, list_matches};
pub(crate) use summary::{InstanceQuery, InstanceSummary};

use super::rule::{AlarmRule, ConditionResult};
use super::state::{Activation, AlarmState, Change, Observation};
use super::transition::{
    MonitoredDevice, Transition, TransitionContext, TransitionKind, TransitionQueue,
};
use crate::points::latest::CompactReading;
use crate::points::{DeviceDescriptor, Reading, SampleBatch};

/// Its states include the transitions that are still in its queue.
#[derive(Default)]
pub(crate) struct AlarmTable {
    /// In config order, including the disabled rules.
    rules: Arc<[AlarmRule]>,
    /// For each rule, the message of its last failed evaluation.
    errors: Vec<Option<String>>,
    /// In the order in which the rules match them.
    devices: Vec<DeviceInstances>,
    /// Indexes into `devices`, by the address of the descriptor. A restarted input has new
    /// descriptors, so a late poll of its previous run matches nothing.
    device_indexes: HashMap<usize, usize>,
    /// By key, the activations that have no instance in the running config and are not yet cleared.
    unbound: BTreeMap<String, Activation>,
    queue: TransitionQueue,
    evaluation_buffer: Vec<u8>,
}

struct DeviceInstances {
    device: Arc<MonitoredDevice>,
    /// Sorted by point index, and then by rule index.
    instances: Vec<Instance>,
}

#[derive(Clone, Copy)]
struct Instance {
    state: AlarmState,
    point_index: u32,
    rule_index: u16,
    evaluation: Evaluation,
    is_on_trial: bool,
}

/// The result for the last good reading.
#[derive(Clone, Copy, PartialEq)]
enum Evaluation {
    Unknown,
    /// A poll that has the same reading reuses the result.
    Cached(CompactReading, ConditionResult),
    Failed,
}

const _: () = assert!(AlarmTable::BYTES_PER_INSTANCE <= 80);

fn get_address(descriptor: &Arc<DeviceDescriptor>) -> usize {
    Arc::as_ptr(descriptor).addr()
}

impl AlarmTable {
    /// An instance, and one uncommitted transition.
    pub(crate) const BYTES_PER_INSTANCE: usize = size_of::<Instance>() + size_of::<Transition>();
    /// For a device with instances, including the overhead of its allocations and its index entry.
    pub(crate) const BYTES_PER_DEVICE: usize = size_of::<DeviceInstances>()
        + size_of::<MonitoredDevice>()
        + size_of::<TransitionContext>()
        + 16 * size_of::<usize>();
    pub(crate) const BASE_BYTES: usize = TransitionQueue::RESERVE_BYTES;

    /// `activations` are the stored entries, which `bind_rules` assigns to instances.
    pub(crate) fn from_stored(activations: BTreeMap<String, Activation>) -> Self {
        Self {
            unbound: activations,
            ..Self::default()
        }
    }

    /// Applies one poll of the device that has `descriptor`.
    pub(crate) fn apply_batch(
        &mut self,
        descriptor: &Arc<DeviceDescriptor>,
        batch: &SampleBatch,
        monotonic_ms: u64,
    ) {
        let Some(&device_index) = self.device_indexes.get(&get_address(descriptor)) else {
            return;
        };
        let DeviceInstances { device, instances } = &mut self.devices[device_index];
        let mut context = None;
        for sample in &batch.samples {
            let range = find_instances(instances, sample.point_index);
            for instance in &mut instances[range] {
                let rule_index = usize::from(instance.rule_index);
                let settings = &self.rules[rule_index].settings;
                let observation = Observation {
                    condition_result: instance.evaluate_reading(
                        device,
                        &sample.reading,
                        &mut self.evaluation_buffer,
                        &mut self.errors[rule_index],
                    ),
                    monotonic_ms,
                    wall_ms: batch.time.wall_ms,
                    is_on_trial: instance.is_on_trial,
                };
                let (state, change) = instance.state.apply_observation(
                    observation,
                    settings.delay.0,
                    settings.severity,
                );
                if change.is_some() && !self.queue.has_capacity() {
                    // The state is unchanged, so a later poll repeats the transition.
                    continue;
                }
                if let (Some(Change::Confirmed), AlarmState::Active(activation)) = (change, state) {
                    let key = device.format_key(instance.rule_index, instance.point_index);
                    self.queue
                        .push(TransitionKind::Confirmed(Box::new((key, activation))));
                } else if let (Some(change), Ok(value)) = (change, &sample.reading) {
                    let context = context.get_or_insert_with(|| {
                        let (device, time) = (device.clone(), batch.time);
                        Arc::new(TransitionContext { device, time })
                    });
                    self.queue.push(TransitionKind::Changed {
                        context: context.clone(),
                        rule_index: instance.rule_index,
                        point_index: instance.point_index,
                        change,
                        value: value.clone(),
                    });
                }
                instance.state = state;
            }
        }
    }

    pub(crate) fn has_transitions(&self) -> bool {
        !self.queue.is_empty()
    }

    /// The oldest uncommitted transitions, which remain until `remove_transitions`.
    pub(crate) fn peek_transitions(&self, max_count: usize) -> Vec<Transition> {
        self.queue.peek_batch(max_count)
    }

    /// Call it once the oldest `count` transitions are committed.
    pub(crate) fn remove_transitions(&mut self, count: usize) {
        self.queue.remove_oldest(count);
    }
}

/// The indexes in `instances` of those that monitor `point_index`.
fn find_instances(instances: &[Instance], point_index: usize) -> std::ops::Range<usize> {
    let start = instances.partition_point(|it| (it.point_index as usize) < point_index);
    let matches = instances[start..]
        .iter()
        .take_while(|it| it.point_index as usize == point_index);
    start..start + matches.count()
}

impl Instance {
    /// Returns `None` if `reading` is bad, or a condition fails. A failure sets `error_message`.
    fn evaluate_reading(
        &mut self,
        device: &MonitoredDevice,
        reading: &Reading,
        buffer: &mut Vec<u8>,
        error_message: &mut Option<String>,
    ) -> Option<ConditionResult> {
        let value = reading.as_ref().ok()?;
        let compact_reading = CompactReading::from_reading(reading);
        if let Evaluation::Cached(cached_reading, condition_result) = self.evaluation
            && Some(cached_reading) == compact_reading
        {
            return Some(condition_result);
        }
        match device.rules[usize::from(self.rule_index)].evaluate_value(value, buffer) {
            Ok(condition_result) => {
                self.evaluation = compact_reading.map_or(Evaluation::Unknown, |it| {
                    Evaluation::Cached(it, condition_result)
                });
                Some(condition_result)
            }
            Err(error) => {
                let source = device.format_source(self.point_index);
                *error_message = Some(format!("{source}: {error}"));
                self.evaluation = Evaluation::Failed;
                None
            }
        }
    }
}
