//! Changes of alarm state that await their commit, with their events and their stored form.

use std::collections::VecDeque;
use std::sync::Arc;

use serde_json::{Value as Json, json};

use super::rule::AlarmRule;
use super::state::{Activation, Change};
use crate::model::status::{AlarmEvent, AlarmSeverity};
use crate::model::{Event, Timestamp};
use crate::points::{DeviceDescriptor, Value};

pub(super) const REMOVED_MESSAGE: &str = "the alarm or its point is disabled or not in the config";

/// A device that has alarm instances.
pub(super) struct MonitoredDevice {
    pub input: Box<str>,
    pub descriptor: Arc<DeviceDescriptor>,
    /// The rules that its instances refer to by index.
    pub rules: Arc<[AlarmRule]>,
}

impl MonitoredDevice {
    pub(super) fn get_point_name(&self, point_index: u32) -> &str {
        &self.descriptor.point_set.points[point_index as usize].name
    }

    pub(super) fn format_source(&self, point_index: u32) -> String {
        let point = self.get_point_name(point_index);
        format!("{}/{}/{point}", self.input, self.descriptor.name)
    }

    /// The key of an instance in the store: `alarm/input/device/point`.
    pub(super) fn format_key(&self, rule_index: u16, point_index: u32) -> String {
        let name = &self.rules[usize::from(rule_index)].name;
        format!("{name}/{}", self.format_source(point_index))
    }
}

/// Returns the alarm's name and the point's reference.
pub(crate) fn split_key(key: &str) -> (&str, &str) {
    key.split_once('/').unwrap_or((key, ""))
}

/// What the transitions of one poll have in common.
pub(super) struct TransitionContext {
    pub device: Arc<MonitoredDevice>,
    pub time: Timestamp,
}

#[derive(Clone)]
pub(crate) struct Transition(pub(super) TransitionKind);

#[derive(Clone)]
pub(super) enum TransitionKind {
    Changed {
        context: Arc<TransitionContext>,
        rule_index: u16,
        point_index: u32,
        change: Change,
        value: Value,
    },
    /// Stores the activation of a key again, once it has stopped being provisional.
    Confirmed(Box<(String, Activation)>),
    /// Clears an active instance that the config does not have.
    Removed {
        key: Box<str>,
        severity: AlarmSeverity,
        time: Arc<Timestamp>,
    },
}

impl Transition {
    /// The instance's key, and the state to store. `None` deletes the key.
    pub(crate) fn to_entry(&self) -> (String, Option<Activation>) {
        match &self.0 {
            TransitionKind::Removed { key, .. } => (key.to_string(), None),
            TransitionKind::Confirmed(entry) => (entry.0.clone(), Some(entry.1)),
            TransitionKind::Changed {
                context,
                rule_index,
                point_index,
                change,
                ..
            } => {
                let activation = match *change {
                    Change::Raised {
                        severity,
                        is_provisional,
                    } => Some(Activation {
                        since_ms: context.time.wall_ms,
                        severity,
                        is_provisional,
                    }),
                    _ => None,
                };
                let key = context.device.format_key(*rule_index, *point_index);
                (key, activation)
            }
        }
    }

    /// The event for `gateway.alarms`. `None` if only the stored state changes.
    pub(crate) fn to_event(&self, gateway_id: &str) -> Option<Event> {
        let create_event = |name: &str, source: &str, state, message: &str, time, details| {
            let fields = AlarmEvent {
                gateway_id,
                name,
                source,
                state,
                message,
                time,
            };
            fields.to_event(details)
        };
        Some(match &self.0 {
            TransitionKind::Confirmed(_) => return None,
            TransitionKind::Removed {
                key,
                severity,
                time,
            } => {
                let (name, source) = split_key(key);
                let details = json!({ "severity": severity, "value": null });
                create_event(name, source, "cleared", REMOVED_MESSAGE, **time, details)
            }
            TransitionKind::Changed {
                context,
                rule_index,
                point_index,
                change,
                value,
            } => {
                let (state, severity) = match change {
                    Change::Raised { severity, .. } => ("raised", severity),
                    Change::Cleared { severity } => ("cleared", severity),
                    Change::Confirmed => return None,
                };
                let rule = &context.device.rules[usize::from(*rule_index)];
                let source = context.device.format_source(*point_index);
                let details = json!({ "severity": severity, "value": value.to_json() });
                let (message, time) = (rule.get_message(), context.time);
                create_event(&rule.name, &source, state, message, time, details)
            }
        })
    }

    /// Excludes the context, which is counted once per device.
    fn estimate_memory_bytes(&self) -> usize {
        size_of::<Self>()
            + match &self.0 {
                TransitionKind::Removed { key, .. } => key.len(),
                TransitionKind::Confirmed(entry) => size_of_val(&**entry) + entry.0.len(),
                TransitionKind::Changed {
                    value: value @ Value::Other(_),
                    ..
                } => size_of::<Json>() + value.to_string().len(),
                TransitionKind::Changed { .. } => 0,
            }
    }
}

/// The transitions that are not yet committed, oldest first.
#[derive(Default)]
pub(super) struct TransitionQueue {
    transitions: VecDeque<Transition>,
    size_bytes: usize,
    limit_bytes: usize,
}

impl TransitionQueue {
    /// For instances that change state again before their last transition is committed.
    pub(super) const RESERVE_BYTES: usize = 64 << 10;

    /// Every instance can then change state at the same time.
    pub(super) fn set_instance_count(&mut self, instance_count: usize) {
        self.limit_bytes = Self::RESERVE_BYTES + instance_count * size_of::<Transition>();
    }

    pub(super) fn has_capacity(&self) -> bool {
        self.size_bytes < self.limit_bytes
    }

    pub(super) fn is_empty(&self) -> bool {
        self.transitions.is_empty()
    }

    /// Does not check the limit, because a config change cannot defer its transitions.
    pub(super) fn push(&mut self, kind: TransitionKind) {
        let (transition, length) = (Transition(kind), self.transitions.len());
        if length == self.transitions.capacity() && self.has_capacity() {
            // Doubling the capacity could exceed the limit.
            let free_count = (self.limit_bytes - self.size_bytes).div_ceil(size_of::<Transition>());
            self.transitions.reserve_exact(free_count.min(length + 1));
        }
        self.size_bytes += transition.estimate_memory_bytes();
        self.transitions.push_back(transition);
    }

    /// Copies the oldest transitions: at most `max_count`, and about `RESERVE_BYTES`.
    pub(super) fn peek_batch(&self, max_count: usize) -> Vec<Transition> {
        let mut batch_bytes = 0;
        let batch = self.transitions.iter().take(max_count).take_while(|it| {
            let has_capacity = batch_bytes < Self::RESERVE_BYTES;
            batch_bytes += it.estimate_memory_bytes();
            has_capacity
        });
        batch.cloned().collect()
    }

    pub(super) fn remove_oldest(&mut self, count: usize) {
        for transition in self.transitions.drain(..count) {
            self.size_bytes -= transition.estimate_memory_bytes();
        }
        if self.transitions.is_empty() {
            self.transitions.shrink_to_fit();
        }
    }
}
