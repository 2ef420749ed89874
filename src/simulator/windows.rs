//! The simulated clock, and the windows that it closes.

use super::{Effect, SampleEvent, Simulator};
use crate::model::Timestamp;
use crate::route::aggregate::{AggregateSettings, Aggregator, Sample, Step};

/// Bounds the time and the memory of a simulation whose events are far apart.
const MAX_DEADLINES: usize = 100_000;

#[derive(Debug, thiserror::Error)]
#[error("windows ended more than {MAX_DEADLINES} times; let the events span less time")]
pub(crate) struct TooManyWindowsError;

impl Simulator<'_> {
    /// Closes windows as a gateway does while its clock runs to `end_ms`, including the windows in
    /// which a device was silent.
    pub(crate) fn advance_clock(&mut self, end_ms: i64) -> Result<(), TooManyWindowsError> {
        while let Some(deadline_ms) = self.find_deadline_ms().filter(|it| *it <= end_ms) {
            self.deadline_count += 1;
            (self.deadline_count <= MAX_DEADLINES).ok_or(TooManyWindowsError)?;
            self.now.wall_ms = deadline_ms;
            let now = self.now;
            self.close_windows(|aggregator, device, settings| {
                aggregator.close_if_due(device, settings, (now, now))
            });
        }
        Ok(())
    }

    /// Closes every window that ends by `end_ms`, without the grace period for late samples.
    pub(crate) fn finish_at(&mut self, end_ms: i64) -> Result<(), TooManyWindowsError> {
        self.advance_clock(end_ms)?;
        self.now.wall_ms = end_ms;
        let now = self.now;
        self.close_windows(|aggregator, device, settings| {
            let wall_ms = end_ms.saturating_add(settings.get_grace_ms());
            let after_grace = Timestamp { wall_ms, ..now };
            aggregator.close_if_due(device, settings, (after_grace, after_grace))
        });
        Ok(())
    }

    /// Closes every window that has a sample.
    pub(crate) fn close_open_windows(&mut self) {
        let now = self.now;
        self.close_windows(|aggregator, device, settings| {
            aggregator.close_early(device, settings, now)
        });
    }

    pub(super) fn add_to_window(&mut self, sample: Sample) -> Effect {
        let route = &sample.origin.route;
        let Some(settings) = self.config.router.find_aggregate(route) else {
            return Effect::Aggregated;
        };
        let origin = route.to_string();
        let sample = Sample {
            stored_at: self.now,
            ..sample
        };
        let step = (self.aggregator).add_sample(self.next_sample_seq, &sample, settings);
        self.next_sample_seq += 1;
        let refused_count = step.refused_count;
        self.route_closed_window(step);
        match refused_count {
            0 => Effect::Aggregated,
            _ => Effect::Failed {
                origin,
                reason: format!(
                    "aggregate: {refused_count} new series are over the limit of {}",
                    self.config.budget.max_series
                ),
            },
        }
    }

    fn find_deadline_ms(&mut self) -> Option<i64> {
        let aggregates = self.config.router.list_aggregates();
        aggregates
            .filter_map(|(route, settings)| {
                self.aggregator.find_deadline_ms(route, settings, self.now)
            })
            .min()
    }

    /// Calls `close` for each device of each route, with the routes of a chain in order.
    fn close_windows(
        &mut self,
        close: impl Fn(&mut Aggregator, (&str, usize), &AggregateSettings) -> Step,
    ) {
        for (route, settings) in self.config.router.list_aggregates() {
            for device_index in 0..self.aggregator.count_devices(route) {
                let step = close(&mut self.aggregator, (route, device_index), settings);
                self.route_closed_window(step);
            }
            self.aggregator.remove_idle_devices(route, settings);
        }
    }

    fn route_closed_window(&mut self, step: Step) {
        let mut inputs = self.config.topology.inputs.iter();
        if let Some(closed) = step.closed
            && let Some(input) = inputs.position(|input| input.name == closed.input)
        {
            self.route_event(SampleEvent {
                input,
                timestamp: closed.event.timestamp.unwrap_or(self.now),
                event: closed.event,
            });
        }
    }
}
