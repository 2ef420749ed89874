//! Decides whether a point's latest reading is current. It reads no clock.
//!
//! Age alone does not make a reading stale, because one pass over a slow bus can take many
//! intervals. An input that still completes requests will replace the reading or mark it as bad.

use std::time::{Duration, Instant};

use super::value::Reading;

/// A reading is overdue after this many poll intervals, and an input is stalled after this many
/// times the duration of its last request.
const OVERDUE_FACTOR: u32 = 3;
const MIN_STALL_TIMEOUT: Duration = Duration::from_secs(5);
/// Applies before a point's first reading, and includes the time to connect.
const MIN_FIRST_READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, PartialEq)]
pub enum CurrentReading {
    /// The input has started and has not read the point yet.
    Pending,
    /// The last good value is too old, or the first reading is overdue.
    Stale,
    Available(Reading),
}

/// The last request that an input completed, with a response or an error.
#[derive(Debug, Clone, Copy)]
pub struct PollActivity {
    /// In the future during a delay before the first poll.
    pub completed_at: Instant,
    pub duration: Duration,
}

/// A point's latest reading, and the facts that its freshness depends on.
#[derive(Debug, Clone)]
pub struct ReadingState {
    pub reading: Option<Reading>,
    /// The end of the last poll that covered the point.
    pub polled_at: Option<Instant>,
    pub interval: Duration,
    pub activity: Option<PollActivity>,
}

impl ReadingState {
    /// `max_age` replaces the default rule for a good value. The wait for a first reading starts no
    /// earlier than `observed_since`.
    pub(super) fn into_current_reading(
        self,
        max_age: Option<Duration>,
        observed_since: Instant,
        now: Instant,
    ) -> CurrentReading {
        let get_age = |time| now.saturating_duration_since(time);
        let is_stalled = |min_timeout: Duration| {
            self.activity.is_none_or(|activity| {
                get_age(activity.completed_at) > min_timeout.max(activity.duration * OVERDUE_FACTOR)
            })
        };
        let age = self.polled_at.map_or(Duration::ZERO, get_age);
        let is_stale = match (&self.reading, max_age) {
            (None, _) => {
                get_age(observed_since) > MIN_FIRST_READ_TIMEOUT
                    && is_stalled(MIN_FIRST_READ_TIMEOUT)
            }
            (Some(Err(_)), _) => false,
            (Some(Ok(_)), Some(max_age)) => age > max_age,
            (Some(Ok(_)), None) => {
                age > self.interval * OVERDUE_FACTOR && is_stalled(MIN_STALL_TIMEOUT)
            }
        };
        match self.reading {
            _ if is_stale => CurrentReading::Stale,
            Some(reading) => CurrentReading::Available(reading),
            None => CurrentReading::Pending,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::points::{BadQuality, Value};

    #[test]
    fn a_reading_is_stale_if_it_is_overdue_and_its_input_is_stalled() {
        let (start, seconds) = (Instant::now(), Duration::from_secs);
        let (good, bad) = (Some(Ok(Value::Bool(true))), Some(Err(BadQuality::Timeout)));
        // Times are in seconds since the poll: the interval, the end and the duration of the last
        // request, `max_age`, and the current time.
        for (case, reading, interval, request, max_age, now, is_stale) in [
            ("short stall", &good, 1, (0, 0), None, 5, false),
            ("stalled input", &good, 1, (0, 0), None, 6, true),
            ("slow bus", &good, 1, (58, 1), None, 60, false),
            ("slow device", &good, 1, (0, 8), None, 9, false),
            ("long interval", &good, 60, (0, 0), None, 180, false),
            ("long interval, stalled", &good, 60, (0, 0), None, 181, true),
            ("slow bus, max_age", &good, 1, (58, 1), Some(30), 60, true),
            ("stalled, max_age", &good, 1, (0, 0), Some(30), 30, false),
            ("bad", &bad, 1, (0, 0), Some(1), 60, false),
            ("connecting", &None, 1, (0, 0), Some(1), 10, false),
            ("never connects", &None, 3600, (0, 0), None, 11, true),
            (
                "first pass of a slow bus",
                &None,
                1,
                (58, 1),
                None,
                60,
                false,
            ),
        ] {
            let state = ReadingState {
                reading: reading.clone(),
                polled_at: reading.is_some().then_some(start),
                interval: seconds(interval),
                activity: Some(PollActivity {
                    completed_at: start + seconds(request.0),
                    duration: seconds(request.1),
                }),
            };
            let expected = match reading {
                _ if is_stale => CurrentReading::Stale,
                Some(reading) => CurrentReading::Available(reading.clone()),
                None => CurrentReading::Pending,
            };
            let actual =
                state.into_current_reading(max_age.map(seconds), start, start + seconds(now));
            assert_eq!(actual, expected, "{case}");
        }
    }
}
