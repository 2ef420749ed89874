//! The message rate of an output whose destination throttles.
//!
//! One signal of throttling may be an accident, so pacing starts with the second. The rate then
//! starts just under what the destination accepted in the last second, and grows ever faster until
//! the next signal.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use super::Attempt;
use crate::connector::Ticket;

/// The span over which deliveries are counted, and the least time between two changes of the rate.
const PERIOD: Duration = Duration::from_secs(1);
const BUCKET: Duration = Duration::from_millis(50);
/// Unused allowance is kept for this long, which makes up for timers that fire late.
const BURST: Duration = Duration::from_millis(20);
const INITIAL_GROWTH: f64 = 0.004;
/// The first rate is a guess: a burst says little about a limit with a small bucket.
const GROWTH_OF_GUESS: f64 = 0.25;
/// Pacing ends once the rate is this multiple of the rate at which it was last lowered.
const RELEASE_FACTOR: f64 = 1000.0;
const MIN_RATE: f64 = 1.0 / 60.0;
/// Below this rate, the count for one `PERIOD` is too coarse to be an estimate.
const COARSE_RATE: f64 = 4.0;
/// Failures that go on through this many decreases, to half the rate, do not depend on it.
const MAX_DESCENT_STEPS: u32 = 4;
/// Pacing that interruptions have lowered this often, each time before it had recovered, starts anew.
const MAX_EARLY_INTERRUPTIONS: u32 = 4;
const SUSPENSION_TIME: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Signal {
    /// The destination asked for a lower rate.
    Throttle,
    /// It discarded a message. That takes seconds to find out, so pacing starts with the first.
    Discard,
    /// A disconnect or a failure, for which throttling is one possible cause.
    Interruption,
}

impl Signal {
    /// An interruption costs a reconnect or a pause, so the rate keeps further from the limit.
    fn get_decrease_factor(self) -> f64 {
        match self {
            Self::Throttle | Self::Discard => 0.94,
            Self::Interruption => 0.75,
        }
    }

    /// The factor by which each step of growth exceeds the last.
    fn get_acceleration(self) -> f64 {
        match self {
            Self::Throttle | Self::Discard => 1.3,
            Self::Interruption => 1.15,
        }
    }

    /// A signal after a longer run of deliveries does not start pacing.
    fn get_max_run(self) -> Duration {
        match self {
            Self::Throttle | Self::Discard => Duration::from_secs(60),
            Self::Interruption => Duration::from_secs(10),
        }
    }
}

#[derive(Debug, Clone)]
struct Pace {
    signal: Signal,
    /// Messages per second.
    rate: f64,
    /// The rate after the last decrease.
    lowered_rate: f64,
    growth: f64,
    descent: Descent,
    early_interruption_count: u32,
    changed_at: Instant,
    lowered_at: Instant,
    next_send: Instant,
}

/// Consecutive signals, each at a lower rate than the one before.
#[derive(Debug, Clone, Copy, Default)]
struct Descent {
    first_rate: f64,
    last_rate: f64,
    step_count: u32,
}

impl Descent {
    /// A run of one delivery shows a rate far over a limit, and is no step.
    fn extend(self, rate: f64, run: Run) -> Self {
        let is_lower = rate < self.last_rate;
        Self {
            first_rate: if is_lower { self.first_rate } else { rate },
            last_rate: rate,
            step_count: (self.step_count + u32::from(run.count > 1)) * u32::from(is_lower),
        }
    }

    fn is_futile(self) -> bool {
        self.step_count >= MAX_DESCENT_STEPS && self.last_rate < self.first_rate / 2.0
    }
}

/// The deliveries since the last signal.
#[derive(Debug, Clone, Copy)]
struct Run {
    first_sent_at: Instant,
    count: u64,
}

#[derive(Debug, Clone, Copy)]
struct LastSignal {
    signal: Signal,
    /// Failures of earlier tickets belong to this signal.
    next_ticket: Ticket,
}

#[derive(Debug, Clone, Default)]
pub(super) struct Pacer {
    pace: Option<Pace>,
    run: Option<Run>,
    last_signal: Option<LastSignal>,
    suspended_until: Option<Instant>,
    /// Delivery counts by the time of sending, for the latest `PERIOD`.
    deliveries: VecDeque<(Instant, u32)>,
}

impl Pacer {
    pub(crate) fn is_active(&self) -> bool {
        self.pace.is_some()
    }

    pub(crate) fn get_next_send(&self) -> Option<Instant> {
        self.pace.as_ref().map(|pace| pace.next_send)
    }

    /// For interruptions that turned out to have another cause than the rate.
    pub(crate) fn reset_interruptions(&mut self) {
        if self
            .last_signal
            .is_some_and(|last| last.signal == Signal::Interruption)
        {
            self.reset();
        }
    }

    pub(super) fn reset(&mut self) {
        (self.pace, self.last_signal) = (None, None);
    }

    pub(crate) fn record_send(&mut self, now: Instant) {
        if let Some(pace) = &mut self.pace {
            let start = pace.next_send.max(now.checked_sub(BURST).unwrap_or(now));
            pace.next_send = start + Duration::from_secs_f64(1.0 / pace.rate);
        }
    }

    pub(crate) fn record_delivery(&mut self, sent_at: Instant, now: Instant) {
        let first_run = Run {
            first_sent_at: sent_at,
            count: 0,
        };
        self.run.get_or_insert(first_run).count += 1;
        match self.deliveries.back_mut() {
            Some((start, count)) if sent_at < *start + BUCKET => *count += 1,
            _ => {
                self.deliveries
                    .retain(|(start, _)| *start + PERIOD > sent_at);
                self.deliveries.push_back((sent_at, 1));
            }
        }
        if let Some(pace) = &mut self.pace
            && now >= pace.changed_at + PERIOD
        {
            pace.rate *= 1.0 + pace.growth;
            pace.growth = (pace.growth * pace.signal.get_acceleration()).min(1.0);
            pace.changed_at = now;
            if pace.rate > pace.lowered_rate * RELEASE_FACTOR {
                self.reset();
            }
        }
    }

    pub(crate) fn record_signal(
        &mut self,
        signal: Signal,
        failed: &Attempt,
        next_ticket: Ticket,
        now: Instant,
    ) {
        let is_repeat = self
            .last_signal
            .is_some_and(|last| failed.ticket < last.next_ticket)
            || self
                .pace
                .as_ref()
                .is_some_and(|pace| now < pace.lowered_at + PERIOD);
        // With no delivery since the last signal, a lower rate would not help either.
        let Some(run) = self.run.take_if(|_| !is_repeat) else {
            return;
        };
        let run_duration = failed.sent_at.saturating_duration_since(run.first_sent_at);
        let previous = self.last_signal.replace(LastSignal {
            signal,
            next_ticket,
        });
        if (previous.is_none() && signal != Signal::Discard) || self.suspended_until >= Some(now) {
            return;
        }
        let descent = self
            .pace
            .as_ref()
            .map_or_default(|pace| pace.descent.extend(pace.rate, run));
        if descent.is_futile() {
            self.suspended_until = Some(now + SUSPENSION_TIME);
            return self.reset();
        }
        let early_interruption_count = self.pace.as_ref().map_or(0, |pace| {
            let is_early = run.count > 2 && pace.rate < pace.lowered_rate * 1.2;
            pace.early_interruption_count + u32::from(is_early && signal == Signal::Interruption)
        });
        if early_interruption_count >= MAX_EARLY_INTERRUPTIONS {
            return self.reset();
        }
        let factor = signal.get_decrease_factor();
        let accepted: f64 = self.deliveries.iter().map(|(_, n)| f64::from(*n)).sum();
        let rate = match &self.pace {
            None if run_duration > signal.get_max_run() => return,
            None => accepted * factor,
            Some(pace) if pace.rate < COARSE_RATE && run.count == 1 => pace.rate / 2.0,
            // A short run may have met only the end of a limiter's period.
            Some(pace) if run_duration < PERIOD => {
                (accepted * factor).clamp(pace.rate / 2.0, pace.rate * factor)
            }
            Some(pace) => accepted.min(pace.rate) * factor,
        }
        .max(MIN_RATE);
        let is_guess = self.pace.is_none();
        self.pace = Some(Pace {
            signal,
            rate,
            lowered_rate: rate,
            growth: if is_guess {
                GROWTH_OF_GUESS
            } else {
                INITIAL_GROWTH
            },
            descent,
            early_interruption_count,
            changed_at: now,
            lowered_at: now,
            next_send: now + Duration::from_secs_f64(1.0 / rate),
        });
    }
}
