//! Read access to the table for the status and the API.

use std::collections::BTreeMap;

use super::{AlarmTable, Evaluation, Instance};
use crate::model::status::{Alarm, AlarmSeverity, PointAlarmStatus};
use crate::model::{AlarmSource, Timestamp};
use crate::points::alarm::state::{Activation, AlarmPhase};
use crate::points::alarm::transition::{MonitoredDevice, REMOVED_MESSAGE, split_key};

#[derive(Debug, Clone, Copy)]
pub(crate) struct InstanceQuery<'a> {
    /// `None` selects every alarm.
    pub alarm: Option<&'a str>,
    pub phase: Option<AlarmPhase>,
    /// A case-insensitive substring of the point's reference.
    pub search: &'a str,
    pub offset: usize,
    pub limit: usize,
}

#[derive(Debug)]
pub(crate) struct InstanceSummary {
    pub alarm: String,
    /// The point's reference.
    pub source: String,
    pub severity: AlarmSeverity,
    pub phase: AlarmPhase,
    /// `Some` if it is active.
    pub since: Option<String>,
}

impl AlarmTable {
    /// The name of each rule that has had a failed evaluation, with the last error.
    pub(crate) fn list_errors(&self) -> impl Iterator<Item = (&str, &str)> {
        let rules = self.rules.iter().zip(&self.errors);
        rules.filter_map(|(rule, error)| Some((rule.name.as_str(), error.as_deref()?)))
    }

    /// The instance counts of each rule, by name.
    pub(crate) fn summarize_rules(&self) -> BTreeMap<String, PointAlarmStatus> {
        let mut statuses = Vec::from_iter(self.rules.iter().map(|rule| PointAlarmStatus {
            enabled: rule.settings.enabled,
            point: rule.settings.point.to_string(),
            severity: rule.settings.severity,
            ..PointAlarmStatus::default()
        }));
        for (_, instance) in self.iter_instances() {
            let status = &mut statuses[usize::from(instance.rule_index)];
            let phase = instance.state.get_phase();
            status.instances += 1;
            status.active += u64::from(phase == AlarmPhase::Active);
            status.pending += u64::from(phase == AlarmPhase::Pending);
            status.failing += u64::from(instance.evaluation == Evaluation::Failed);
        }
        for (status, error) in statuses.iter_mut().zip(&self.errors) {
            status.error = error.clone().filter(|_| status.failing > 0);
        }
        let names = self.rules.iter().map(|rule| rule.name.clone());
        names.zip(statuses).collect()
    }

    /// The number of active instances, and the first `limit` of them by descending severity.
    pub(crate) fn list_active(&self, limit: usize) -> (usize, Vec<Alarm>) {
        let (mut total, mut alarms) = (0, Vec::new());
        for severity in AlarmSeverity::DESCENDING {
            let create_alarm = |name: &str, source, message: &str, activation| Alarm {
                name: name.to_owned(),
                source: AlarmSource::Point(source),
                message: message.to_owned(),
                since: format_since(activation),
                severity: Some(severity),
            };
            for (device, instance) in self.iter_instances() {
                let activation = instance.state.get_activation();
                let Some(activation) = activation.filter(|it| it.severity == severity) else {
                    continue;
                };
                total += 1;
                if total <= limit {
                    let rule = &self.rules[usize::from(instance.rule_index)];
                    let source = device.format_source(instance.point_index);
                    alarms.push(create_alarm(
                        &rule.name,
                        source,
                        rule.get_message(),
                        activation,
                    ));
                }
            }
            for (key, activation) in self.unbound.iter().filter(|it| it.1.severity == severity) {
                total += 1;
                if total <= limit {
                    let (name, source) = split_key(key);
                    alarms.push(create_alarm(
                        name,
                        source.to_owned(),
                        REMOVED_MESSAGE,
                        *activation,
                    ));
                }
            }
        }
        (total, alarms)
    }

    /// The number of matching instances, and one page of them: the active ones, then the pending
    /// ones, then the others.
    pub(crate) fn query_instances(
        &self,
        query: &InstanceQuery<'_>,
    ) -> (usize, Vec<InstanceSummary>) {
        let search = query.search.to_lowercase();
        let is_match = |phase, (device, instance): &(&MonitoredDevice, &Instance)| {
            let name = &self.rules[usize::from(instance.rule_index)].name;
            let format_source = || device.format_source(instance.point_index).to_lowercase();
            instance.state.get_phase() == phase
                && query.alarm.is_none_or(|alarm| alarm == name)
                && (search.is_empty() || format_source().contains(&search))
        };
        let matches = [AlarmPhase::Active, AlarmPhase::Pending, AlarmPhase::Normal]
            .into_iter()
            .filter(|phase| query.phase.is_none_or(|selected| selected == *phase))
            .flat_map(|phase| self.iter_instances().filter(move |it| is_match(phase, it)));
        let (mut total, mut page) = (0, Vec::new());
        for (device, instance) in matches {
            if total >= query.offset && page.len() < query.limit {
                let rule = &self.rules[usize::from(instance.rule_index)];
                let activation = instance.state.get_activation();
                page.push(InstanceSummary {
                    alarm: rule.name.clone(),
                    source: device.format_source(instance.point_index),
                    severity: activation.map_or(rule.settings.severity, |it| it.severity),
                    phase: instance.state.get_phase(),
                    since: activation.map(format_since),
                });
            }
            total += 1;
        }
        (total, page)
    }

    fn iter_instances(&self) -> impl Iterator<Item = (&MonitoredDevice, &Instance)> {
        self.devices
            .iter()
            .flat_map(|it| it.instances.iter().map(|instance| (&*it.device, instance)))
    }
}

fn format_since(activation: Activation) -> String {
    let time = Timestamp {
        wall_ms: activation.since_ms,
        ..Timestamp::default()
    };
    time.to_rfc3339()
}
