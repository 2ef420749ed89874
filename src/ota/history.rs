//! Recent activity of inputs, outputs and routes, which a single status does not show.

use std::collections::{BTreeMap, VecDeque};
use std::time::{Duration, Instant};

use super::health::{is_failing, is_stalled};
use crate::model::status::{OutputStatus, RouteStatus, Status};

const SAMPLES_PER_TRIAL: u32 = 8;
const MAX_SAMPLE_INTERVAL: Duration = Duration::from_secs(15);
/// Fewer samples with events do not tell a periodic input from a single burst.
const MIN_ACTIVE_SAMPLES: usize = 3;
const MAX_ACTIVE_SAMPLES: usize = 8;

/// Sampled between trials only, so that a config that is rolled back leaves no gap in it.
pub(super) struct History {
    pub sample_interval: Duration,
    sample_count: u32,
    inputs: BTreeMap<String, InputActivity>,
    outputs: BTreeMap<String, OutputCheckpoint>,
    /// Each route's counters when it was last not failing.
    routes: BTreeMap<String, RouteStatus>,
}

#[derive(Default)]
struct InputActivity {
    received_count: u64,
    /// The indexes of the latest samples in which `received_count` rose, oldest first.
    active_samples: VecDeque<u32>,
}

/// An output's counters when it was last not stalled.
pub(super) struct OutputCheckpoint {
    pub status: OutputStatus,
    pub time: Instant,
}

impl History {
    pub(super) fn new(trial_duration: Duration) -> Self {
        Self {
            sample_interval: (trial_duration / SAMPLES_PER_TRIAL).min(MAX_SAMPLE_INTERVAL),
            sample_count: 0,
            inputs: BTreeMap::new(),
            outputs: BTreeMap::new(),
            routes: BTreeMap::new(),
        }
    }

    /// Call once per `sample_interval`.
    pub(crate) fn record_sample(&mut self, status: &Status) {
        self.sample_count += 1;
        self.inputs
            .retain(|name, _| status.inputs.contains_key(name));
        for (name, input) in &status.inputs {
            let activity = self.inputs.entry(name.clone()).or_default();
            if std::mem::replace(&mut activity.received_count, input.received) != input.received {
                activity.active_samples.push_back(self.sample_count);
            }
            if activity.active_samples.len() > MAX_ACTIVE_SAMPLES {
                activity.active_samples.pop_front();
            }
        }
        self.update_checkpoints(status);
    }

    pub(crate) fn update_checkpoints(&mut self, status: &Status) {
        self.outputs
            .retain(|name, _| status.outputs.contains_key(name));
        for (name, output) in &status.outputs {
            let create_checkpoint = |status| OutputCheckpoint {
                status,
                time: Instant::now(),
            };
            let checkpoint = self
                .outputs
                .entry(name.clone())
                .or_insert_with(|| create_checkpoint(OutputStatus::default()));
            if !is_stalled(&checkpoint.status, output) {
                *checkpoint = create_checkpoint(output.clone());
            }
        }
        self.routes
            .retain(|name, _| status.routes.contains_key(name));
        for (name, route) in &status.routes {
            let checkpoint = self.routes.entry(name.clone()).or_default();
            if !is_failing(checkpoint, route) {
                checkpoint.clone_from(route);
            }
        }
    }

    /// Returns the longest recent interval between an input's events. `None` if it has had too few
    /// events, or has now been silent for more than twice that interval.
    pub(crate) fn get_event_interval(&self, input: &str) -> Option<Duration> {
        let samples = &self.inputs.get(input)?.active_samples;
        let gaps = samples
            .iter()
            .zip(samples.iter().skip(1))
            .map(|(first, next)| next - first);
        let max_gap = gaps.max()?;
        let silence = self.sample_count - samples.back()?;
        (samples.len() >= MIN_ACTIVE_SAMPLES && silence <= 2 * max_gap)
            .then(|| self.sample_interval * max_gap)
    }

    /// Returns the checkpoint since which an output has sent events and delivered none.
    pub(crate) fn find_stall(
        &self,
        name: &str,
        output: &OutputStatus,
    ) -> Option<&OutputCheckpoint> {
        self.outputs
            .get(name)
            .filter(|checkpoint| is_stalled(&checkpoint.status, output))
    }

    /// Whether the route has failed on each of its latest events.
    pub(crate) fn is_route_failing(&self, name: &str, route: &RouteStatus) -> bool {
        self.routes
            .get(name)
            .is_some_and(|checkpoint| is_failing(checkpoint, route))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each `x` of `pattern` is a sample with events. Returns the interval in samples.
    fn measure_interval(pattern: &str) -> Option<u64> {
        let (mut history, mut status) = (History::new(Duration::from_secs(8)), Status::default());
        for symbol in pattern.chars() {
            status.inputs.entry("bus".into()).or_default().received += u64::from(symbol == 'x');
            history.record_sample(&status);
        }
        history
            .get_event_interval("bus")
            .map(|interval| interval.as_secs())
    }

    #[test]
    fn only_an_input_with_recurring_events_has_an_interval() {
        assert_eq!(measure_interval("..xxx"), Some(1));
        assert_eq!(measure_interval("x...x...x....."), Some(4));
        assert_eq!(measure_interval("x.......xxxxxxxx"), Some(1));
        for pattern in ["....", "...xx", "xxxx..."] {
            assert_eq!(measure_interval(pattern), None, "{pattern}");
        }
    }
}
