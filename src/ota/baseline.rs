//! Establishes what was healthy before a push.
//!
//! A push that waited out an outage arrives as the link returns, perhaps before the uplink has
//! reconnected. Each connector whose health is unknown therefore gets time to succeed or fail.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::health::{CHECK_INTERVAL, compute_settling_time};
use super::history::History;
use crate::model::status::{ConnectorStatus, OutputStatus, Status};
use crate::model::{AlarmSource, ConnectorId};
use crate::runtime::Gateway;

/// Time for two connection attempts.
const MAX_BASELINE_DURATION: Duration = Duration::from_secs(45);
/// The first failure may belong to an attempt that began before the network was back.
const MIN_FAILURE_COUNT: u64 = 2;

#[derive(Default)]
pub(super) struct Baseline {
    pub status: Status,
    /// Outputs that send events and deliver none, whether or not they show as connected.
    pub stalled_outputs: BTreeSet<String>,
    /// Routes that failed on each of their latest events.
    pub failing_routes: BTreeSet<String>,
}

impl Baseline {
    pub(super) async fn measure(
        gateway: &Gateway,
        history: &mut History,
        trial_duration: Duration,
    ) -> Self {
        let (start_time, first) = (Instant::now(), gateway.get_status());
        loop {
            let current = gateway.get_status();
            history.update_checkpoints(&current);
            let probe = Probe {
                first: &first,
                current: &current,
                history,
                is_refusal_final: start_time.elapsed() >= compute_settling_time(trial_duration),
            };
            let undecided = probe.list_undecided();
            if undecided.is_empty()
                || start_time.elapsed() >= trial_duration.min(MAX_BASELINE_DURATION)
            {
                return Self::new(current, history, trial_duration);
            }
            for (id, action) in undecided {
                if action == Action::Retry {
                    gateway.retry_now(id);
                }
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    }

    fn new(status: Status, history: &History, trial_duration: Duration) -> Self {
        // Without a failure, an output on a slow link may only be waiting for its acknowledgement.
        let stalled_outputs = status.outputs.iter().filter(|(name, output)| {
            history.find_stall(name, output).is_some_and(|checkpoint| {
                output.failures > checkpoint.status.failures
                    || output.connector.error.is_some()
                    || checkpoint.time.elapsed() >= trial_duration
            })
        });
        let failing_routes = status
            .routes
            .iter()
            .filter(|(name, route)| history.is_route_failing(name, route));
        Self {
            stalled_outputs: stalled_outputs.map(|(name, _)| name.clone()).collect(),
            failing_routes: failing_routes.map(|(name, _)| name.clone()).collect(),
            status,
        }
    }
}

/// What to do about a connector whose health is still unknown.
#[derive(Debug, PartialEq)]
enum Action {
    Retry,
    Wait,
}

struct Probe<'a> {
    /// The status when the push arrived.
    first: &'a Status,
    current: &'a Status,
    history: &'a History,
    /// An output with a `refused` alarm has had time for another attempt.
    is_refusal_final: bool,
}

impl Probe<'_> {
    fn list_undecided(&self) -> Vec<(ConnectorId, Action)> {
        let inputs = self.current.inputs.iter().filter_map(|(name, input)| {
            let action = check_connector(&self.first.inputs.get(name)?.connector, &input.connector);
            Some((ConnectorId::input(name), action?))
        });
        let outputs = self.current.outputs.iter().filter_map(|(name, output)| {
            Some((ConnectorId::output(name), self.check_output(name, output)?))
        });
        let servers = self.current.servers.iter().filter_map(|(name, server)| {
            let action =
                check_connector(&self.first.servers.get(name)?.connector, &server.connector);
            Some((ConnectorId::server(name), action?))
        });
        inputs.chain(outputs).chain(servers).collect()
    }

    fn check_output(&self, name: &str, current: &OutputStatus) -> Option<Action> {
        let first = self.first.outputs.get(name)?;
        if current.connector.connected {
            let may_be_stalled = current.connector.error.is_some()
                || self.history.find_stall(name, current).is_some();
            let is_undecided = may_be_stalled
                && current.queue.queued > 0
                && current.delivered == first.delivered
                && current.failures < first.failures + MIN_FAILURE_COUNT;
            return is_undecided.then_some(Action::Wait);
        }
        let action = check_connector(&first.connector, &current.connector)?;
        let source = AlarmSource::from(ConnectorId::output(name));
        if !self
            .current
            .alarms
            .iter()
            .any(|alarm| alarm.source == source && alarm.name == "refused")
        {
            return Some(action);
        }
        // An output whose records are rejected resends them without restarting.
        if self.is_refusal_final {
            None
        } else if current.bytes_sent > first.bytes_sent {
            Some(Action::Wait)
        } else {
            Some(Action::Retry)
        }
    }
}

fn check_connector(first: &ConnectorStatus, current: &ConnectorStatus) -> Option<Action> {
    if current.connected {
        let devices = current.details.devices.as_ref()?;
        let has_unpolled_device = devices.values().any(|device| device.online.is_none());
        has_unpolled_device.then_some(Action::Wait)
    } else {
        let has_failed = current.restarts >= first.restarts + MIN_FAILURE_COUNT;
        (current.enabled && !has_failed).then_some(Action::Retry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::status::Alarm;

    const TRIAL_DURATION: Duration = Duration::from_mins(2);

    fn create_status(connected: bool, bytes_sent: u64, delivered: u64) -> Status {
        let mut output = OutputStatus {
            bytes_sent,
            delivered,
            ..OutputStatus::default()
        };
        (output.connector.enabled, output.connector.connected) = (true, connected);
        output.queue.queued = 5;
        Status {
            outputs: [("cloud".to_owned(), output)].into(),
            ..Status::default()
        }
    }

    fn create_history(statuses: &[&Status]) -> History {
        let mut history = History::new(TRIAL_DURATION);
        statuses
            .iter()
            .for_each(|status| history.update_checkpoints(status));
        history
    }

    fn check_output(first: &Status, current: &Status, is_refusal_final: bool) -> Option<Action> {
        let probe = Probe {
            first,
            current,
            history: &create_history(&[first, current]),
            is_refusal_final,
        };
        probe.list_undecided().pop().map(|(_, action)| action)
    }

    #[test]
    fn a_refused_output_is_retried_once_and_decided_without_a_restart() {
        let create_refused = |bytes_sent| Status {
            alarms: vec![Alarm {
                severity: None,
                name: "refused".into(),
                source: ConnectorId::output("cloud").into(),
                message: String::new(),
                since: String::new(),
            }],
            ..create_status(false, bytes_sent, 0)
        };
        let (first, resent) = (create_refused(100), create_refused(200));
        assert_eq!(check_output(&first, &first, false), Some(Action::Retry));
        assert_eq!(check_output(&first, &resent, false), Some(Action::Wait));
        assert_eq!(check_output(&first, &resent, true), None);
        let unreachable = create_status(false, 100, 0);
        assert_eq!(
            check_output(&unreachable, &unreachable, true),
            Some(Action::Retry)
        );
    }

    #[test]
    fn a_throttled_output_is_healthy_after_its_next_delivery() {
        let (first, resent) = (create_status(true, 100, 0), create_status(true, 200, 0));
        assert_eq!(check_output(&first, &resent, true), Some(Action::Wait));
        let delivered = create_status(true, 300, 1);
        assert_eq!(check_output(&first, &delivered, true), None);
        let history = create_history(&[&first, &resent, &delivered]);
        let baseline = Baseline::new(delivered, &history, TRIAL_DURATION);
        assert!(baseline.stalled_outputs.is_empty());
    }

    #[test]
    fn an_unacknowledged_output_is_stalled_after_a_failure_or_a_whole_trial() {
        let mut status = create_status(true, 100, 0);
        let history = create_history(&[&status]);
        let count_stalled = |status: &Status, trial_duration| {
            Baseline::new(status.clone(), &history, trial_duration)
                .stalled_outputs
                .len()
        };
        assert_eq!(count_stalled(&status, TRIAL_DURATION), 0);
        assert_eq!(count_stalled(&status, Duration::ZERO), 1);
        status.outputs.get_mut("cloud").unwrap().failures = 1;
        assert_eq!(count_stalled(&status, TRIAL_DURATION), 1);
    }
}
