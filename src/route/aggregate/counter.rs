//! The increase of a counter, across rollovers, resets and repeated readings.

use serde::{Deserialize, Serialize};

use super::sample::SampleTime;
use crate::points::Decimal;

/// A rollover may imply this multiple of the increase that the last rate predicts.
const MAX_ROLLOVER_FACTOR: f64 = 4.0;
/// The same, for the increase from zero that a reset implies. A larger increase may be a spike.
const MAX_RESET_FACTOR: f64 = 16.0;
/// A rollover that implies at most this fraction of the range needs no known rate.
const CERTAIN_ROLLOVER_FRACTION: f64 = 1.0 / 256.0;
/// Shorter intervals say little about the rate, since messages arrive in bursts.
const MIN_INTERVAL_MS: i64 = 100;
/// A counter that stays below its peak for this long has been set to a lower value.
const MAX_DIP_MS: u64 = 60_000;
const REGISTER_BITS: [u32; 3] = [16, 32, 64];
const MAX_DECIMAL_PLACES: i32 = 4;
/// The digit counts of counters that roll over at a power of ten.
const DECIMAL_DIGIT_COUNTS: std::ops::RangeInclusive<i32> = 5..=12;

/// The store writes this to disk.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(super) struct Counter {
    /// The increase in the open window.
    pub delta: Decimal,
    previous: Decimal,
    /// What has been counted too much. Later increases make up for it first.
    excess: Decimal,
    trend: Trend,
    anomaly: Option<Anomaly>,
}

/// The last increase. All zero but `time_ms` if there has been none.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
struct Trend {
    increase: f32,
    per_ms: f32,
    time_ms: i64,
}

/// A change that a later reading may show to have been temporary.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
enum Anomaly {
    /// A rollover or a reset. `base` is the counter's value from which the increase since `peak`
    /// has been counted.
    Restart { peak: Decimal, base: Decimal },
    /// A smaller decrease, as from jitter or redelivered messages.
    Dip { size: Decimal, since_ms: i64 },
    /// The last reading was implausibly far above `base`.
    Spike { base: Decimal, trend: Trend },
}

impl Counter {
    pub(super) fn new(value: Decimal, time_ms: i64) -> Self {
        Self {
            delta: value.subtract(value),
            previous: value,
            excess: Decimal::ZERO,
            trend: Trend {
                increase: 0.0,
                per_ms: 0.0,
                time_ms,
            },
            anomaly: None,
        }
    }

    pub(super) fn add_reading(&mut self, value: Decimal, time: SampleTime) {
        let time_ms = time.wall_ms;
        if time.is_delayed && time_ms < self.trend.time_ms {
            return;
        }
        let previous = std::mem::replace(&mut self.previous, value);
        if value.is_greater_than(previous) {
            self.handle_increase(previous, value, time_ms);
        } else if previous.is_greater_than(value) {
            self.handle_decrease(previous, value, time_ms);
        }
    }

    fn handle_increase(&mut self, previous: Decimal, value: Decimal, time_ms: i64) {
        let (increase, predicted) = (value.subtract(previous), self.trend.predict(time_ms));
        let (jump, trend) = (increase.to_f64(), self.trend);
        match self.anomaly {
            Some(Anomaly::Restart { peak, base }) => {
                let height = peak.subtract(base).to_f64().min(peak.to_f64()).abs();
                let is_near_peak = peak.subtract(value).to_f64() <= height / 10.0;
                if is_near_peak && jump > (height / 2.0).max(2.0 * predicted) {
                    self.anomaly = None;
                    return self
                        .count_change(value.subtract(peak).subtract(previous.subtract(base)));
                }
                self.anomaly.take_if(|_| is_near_peak);
            }
            Some(Anomaly::Dip { size, since_ms }) => {
                if !self.excess.is_greater_than(increase) {
                    self.anomaly = None;
                } else if time_ms.abs_diff(since_ms) >= MAX_DIP_MS {
                    self.anomaly = None;
                    self.count_change(size);
                }
            }
            Some(Anomaly::Spike { .. }) | None => {
                let is_spike = jump > predicted * MAX_RESET_FACTOR && predicted > 0.0;
                let base = previous;
                self.anomaly = is_spike.then_some(Anomaly::Spike { base, trend });
            }
        }
        self.count_change(increase);
        self.trend.record_increase(jump, time_ms);
    }

    fn handle_decrease(&mut self, previous: Decimal, value: Decimal, time_ms: i64) {
        let decrease = previous.subtract(value);
        if let Some(Anomaly::Spike { base, trend }) = self.anomaly
            && !base.is_greater_than(value)
            && decrease.is_greater_than(value.subtract(base))
        {
            // A window that has closed on the spike keeps it.
            let remainder = self.delta.subtract(previous.subtract(base));
            if !Decimal::ZERO.is_greater_than(remainder) {
                self.delta = remainder;
            }
            (self.anomaly, self.trend) = (None, trend);
            return self.count_change(value.subtract(base));
        }
        let predicted = self.trend.predict(time_ms);
        let base = if let Some(range) = find_rollover_range(previous, value, predicted) {
            previous.subtract(range)
        } else if decrease.to_f64() > previous.to_f64().abs() / 2.0 {
            let max_increase = match predicted > 0.0 {
                true => predicted * MAX_RESET_FACTOR,
                false => previous.to_f64() * CERTAIN_ROLLOVER_FRACTION,
            };
            let is_from_zero = (0.0..=max_increase).contains(&value.to_f64());
            if is_from_zero { Decimal::ZERO } else { value }
        } else {
            let (size, since_ms) = match self.anomaly {
                Some(Anomaly::Dip { since_ms, size }) => (size, since_ms),
                _ => (Decimal::ZERO, time_ms),
            };
            self.excess = self.excess.add_decimal(decrease);
            let is_deeper = self.excess.is_greater_than(size);
            let size = if is_deeper { self.excess } else { size };
            return self.anomaly = Some(Anomaly::Dip { size, since_ms });
        };
        if matches!(self.anomaly, Some(Anomaly::Dip { .. })) {
            self.excess = Decimal::ZERO;
        }
        let peak = previous;
        self.anomaly = Some(Anomaly::Restart { peak, base });
        self.count_change(value.subtract(base));
    }

    /// Adds `change` to the delta, or to the excess as far as the delta would fall.
    fn count_change(&mut self, change: Decimal) {
        let net_change = change.subtract(self.excess);
        if Decimal::ZERO.is_greater_than(net_change) {
            self.excess = Decimal::ZERO.subtract(net_change);
        } else {
            (self.delta, self.excess) = (self.delta.add_decimal(net_change), Decimal::ZERO);
        }
    }
}

impl Trend {
    fn record_increase(&mut self, increase: f64, time_ms: i64) {
        let interval_ms = (time_ms - self.time_ms).max(MIN_INTERVAL_MS);
        *self = Self {
            increase: increase as f32,
            per_ms: increase as f32 / interval_ms as f32,
            time_ms,
        };
    }

    /// The increase that is expected by `time_ms`.
    fn predict(self, time_ms: i64) -> f64 {
        f64::from((self.per_ms * (time_ms - self.time_ms) as f32).max(self.increase))
    }
}

/// The range of a counter that has plausibly rolled over from `previous` to `value`.
fn find_rollover_range(previous: Decimal, value: Decimal, predicted: f64) -> Option<Decimal> {
    let max_places = match previous.has_decimal_point() {
        true => MAX_DECIMAL_PLACES,
        false => 0,
    };
    let binary_ranges = REGISTER_BITS.into_iter().flat_map(|bits| {
        (0..=max_places)
            .map(move |places| Decimal::from_integer(1 << bits).scale_by_power_of_ten(-places))
    });
    let decimal_ranges = DECIMAL_DIGIT_COUNTS.map(|it| Decimal::ONE.scale_by_power_of_ten(it));
    let decrease = previous.subtract(value);
    binary_ranges.chain(decimal_ranges).find(|&range| {
        let (increase, size) = (range.subtract(decrease).to_f64(), range.to_f64());
        let max_increase = (predicted * MAX_ROLLOVER_FACTOR).max(size * CERTAIN_ROLLOVER_FRACTION);
        range.is_greater_than(previous)
            && increase > 0.0
            && increase <= max_increase.min(size / 2.0)
    })
}
