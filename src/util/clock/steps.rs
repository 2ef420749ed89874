//! The steps of a trusted wall clock, which must not count towards an event's age.
//!
//! A synchronized timestamp holds only a wall time. The steps divide time into periods, each with
//! a range of wall times, so a timestamp's period determines the steps that came after it. If a
//! backward step makes two periods contain the timestamp, the lower age is used.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::ClockReading;

/// Slewing moves the wall clock and the monotonic clock alike, so only a step changes their
/// offset. Smaller steps add up until they exceed this.
pub(crate) const MIN_STEP_MS: i64 = 1000;
const MAX_STEPS: usize = 256;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct StepHistory {
    /// The reading that began the current period.
    baseline: Option<Baseline>,
    /// Oldest first, and kept across boots.
    steps: VecDeque<Step>,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Baseline {
    boot_id: u64,
    reading: ClockReading,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
struct Step {
    /// Positive for a forward step.
    size_ms: i64,
    /// The latest wall time that a timestamp from before the step can have.
    previous_end_ms: i64,
    /// The earliest wall time that a timestamp from after the step can have.
    next_start_ms: i64,
}

impl StepHistory {
    pub(super) const fn new() -> Self {
        Self {
            baseline: None,
            steps: VecDeque::new(),
        }
    }

    /// The wall clock minus the monotonic clock in the current period.
    pub(super) fn get_offset_ms(&self) -> Option<i64> {
        self.baseline
            .map(|baseline| baseline.reading.get_offset_ms())
    }

    /// Records a trusted reading, and returns whether the history changed. `is_continuous` means
    /// that every earlier timestamp was checked against this history. After a restart that is
    /// unknown: the previous process may have detected a step and exited before saving it.
    pub(super) fn record_reading(
        &mut self,
        boot_id: u64,
        now: ClockReading,
        is_continuous: bool,
    ) -> bool {
        if let Some(Baseline { reading, .. }) = self.baseline.filter(|it| it.boot_id == boot_id) {
            let size_ms = now.get_offset_ms() - reading.get_offset_ms();
            if size_ms.abs() <= MIN_STEP_MS {
                return false;
            }
            if self.steps.len() >= MAX_STEPS {
                self.steps.pop_front();
            }
            self.steps.push_back(Step {
                size_ms,
                previous_end_ms: now.wall_ms - size_ms,
                next_start_ms: match is_continuous {
                    true => now.wall_ms,
                    false => reading.wall_ms + size_ms,
                },
            });
        }
        self.baseline = Some(Baseline {
            boot_id,
            reading: now,
        });
        true
    }

    /// The lowest age that `timestamp_ms` can have at the wall time `now_ms`.
    pub(super) fn get_age_ms(&self, timestamp_ms: i64, now_ms: i64) -> i64 {
        let mut lowest_age_ms = None::<i64>;
        // For a timestamp that is in no period, as after a reboot with another time.
        let mut fallback_age_ms = None;
        // From the newest period to the oldest. `present_ms` is `now_ms` without the later steps.
        let (mut present_ms, mut end_ms) = (now_ms, now_ms);
        for step in self.steps.iter().rev().map(Some).chain([None]) {
            let start_ms = step.map_or(i64::MIN, |step| step.next_start_ms - MIN_STEP_MS);
            let age_at_end_ms = present_ms - end_ms;
            let may_precede_evicted_steps = step.is_none() && self.steps.len() >= MAX_STEPS;
            let age_ms = match may_precede_evicted_steps {
                true => Some(age_at_end_ms),
                false => ((start_ms..=end_ms + MIN_STEP_MS).contains(&timestamp_ms))
                    .then(|| present_ms - timestamp_ms),
            };
            lowest_age_ms = lowest_age_ms.into_iter().chain(age_ms).min();
            if timestamp_ms > end_ms {
                fallback_age_ms.get_or_insert(age_at_end_ms);
            }
            if let Some(step) = step {
                (present_ms, end_ms) = (present_ms - step.size_ms, step.previous_end_ms);
            }
        }
        lowest_age_ms.or(fallback_age_ms).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const DAY_MS: i64 = 86_400_000;

    /// A gateway whose clock can be stepped.
    struct Simulation {
        history: StepHistory,
        boot_id: u64,
        now: ClockReading,
    }

    impl Simulation {
        fn new() -> Self {
            let mut simulation = Self {
                history: StepHistory::new(),
                boot_id: 1,
                now: ClockReading {
                    wall_ms: 20_000 * DAY_MS,
                    uptime_ms: 0,
                },
            };
            simulation.take_timestamp();
            simulation
        }

        fn advance_time(&mut self, duration_ms: i64) {
            self.now.wall_ms += duration_ms;
            self.now.uptime_ms += duration_ms;
        }

        fn step_clock(&mut self, size_ms: i64, is_continuous: bool) {
            self.now.wall_ms += size_ms;
            self.history
                .record_reading(self.boot_id, self.now, is_continuous);
        }

        fn take_timestamp(&mut self) -> i64 {
            self.step_clock(0, true);
            self.now.wall_ms
        }

        fn get_age_ms(&self, timestamp_ms: i64) -> i64 {
            self.history.get_age_ms(timestamp_ms, self.now.wall_ms)
        }
    }

    #[test]
    fn a_step_changes_no_age_in_this_boot_or_the_next() {
        for size_ms in [30 * DAY_MS, -30 * DAY_MS] {
            for is_continuous in [true, false] {
                let mut simulation = Simulation::new();
                let before = simulation.take_timestamp();
                simulation.advance_time(5000);
                simulation.step_clock(size_ms, is_continuous);
                simulation.advance_time(2000);
                let after = simulation.take_timestamp();
                simulation.advance_time(DAY_MS);
                (simulation.boot_id, simulation.now.uptime_ms) = (2, 0);
                simulation.take_timestamp();
                assert_eq!(simulation.get_age_ms(before), DAY_MS + 7000);
                assert_eq!(simulation.get_age_ms(after), DAY_MS);
            }
        }
    }

    #[test]
    fn unsaved_step_does_not_increase_the_age_of_later_timestamps() {
        let mut simulation = Simulation::new();
        simulation.advance_time(5000);
        simulation.now.wall_ms -= 30 * DAY_MS;
        let timestamp_ms = simulation.now.wall_ms;
        simulation.advance_time(9000);
        simulation.step_clock(0, false);
        assert_eq!(simulation.get_age_ms(timestamp_ms), 9000);
    }

    proptest! {
        /// Includes sequences with more than `MAX_STEPS` steps.
        #[test]
        fn no_age_is_overestimated(
            clock_changes in prop::collection::vec((0..DAY_MS, -40..40_i64, any::<bool>()), 1..400),
        ) {
            let mut simulation = Simulation::new();
            let mut timestamps = Vec::new();
            for (duration_ms, step_days, is_continuous) in clock_changes {
                timestamps.push((simulation.take_timestamp(), simulation.now.uptime_ms));
                simulation.advance_time(duration_ms);
                simulation.step_clock(step_days * DAY_MS, is_continuous);
            }
            prop_assert!(simulation.history.steps.len() <= MAX_STEPS);
            for (timestamp_ms, uptime_ms) in timestamps.into_iter().step_by(7) {
                let true_age_ms = simulation.now.uptime_ms - uptime_ms;
                prop_assert!(simulation.get_age_ms(timestamp_ms) <= true_age_ms);
            }
        }
    }
}
