//! Estimates the error of a source's clock, so that its timestamps can be corrected.

use std::time::Duration;

use crate::model::Timestamp;

/// An offset is kept while it is this close to the measurements, so that jitter does not change it.
const OFFSET_TOLERANCE_MS: i64 = 2000;
/// How long before the detection of a clock step its last earlier changes can have been sampled.
const MAX_SAMPLE_DELAY_MS: i64 = 10_000;

/// Compares the time in each response of a source with the gateway's clock.
#[derive(Debug, Clone, Copy, Default)]
pub struct SourceClock {
    max_offset_ms: i64,
    offset_ms: i64,
    /// Whether `offset_ms` is from a response, so that a different one means a step.
    is_measured: bool,
    /// The offset before the last step of either clock, and the gateway's time at its detection.
    last_step: Option<(i64, i64)>,
}

impl SourceClock {
    /// An offset of up to `max_offset` is not corrected.
    pub fn new(max_offset: Duration) -> Self {
        Self {
            max_offset_ms: max_offset.as_millis().try_into().unwrap_or(i64::MAX),
            ..Self::default()
        }
    }

    /// How far the source's clock is ahead, or zero if its timestamps are to be kept. It is a
    /// whole number of seconds, so that a change that is sent twice usually gets one time.
    pub fn offset_ms(&self) -> i64 {
        self.offset_ms
    }

    /// Converts a time of the source to the gateway's clock.
    pub(super) fn correct_time(&self, source_ms: i64) -> i64 {
        let earlier_time_ms = self.last_step.and_then(|(offset_ms, detected_at_ms)| {
            let age_ms = detected_at_ms - (source_ms - offset_ms);
            (-OFFSET_TOLERANCE_MS..=MAX_SAMPLE_DELAY_MS)
                .contains(&age_ms)
                .then_some(source_ms - offset_ms)
        });
        earlier_time_ms.unwrap_or(source_ms - self.offset_ms)
    }

    /// Records a response that has the time `source_ms` and was read at `received_at`,
    /// `round_trip` after its request was sent.
    pub fn record_response(
        &mut self,
        source_ms: i64,
        received_at: Timestamp,
        round_trip: Duration,
    ) {
        self.last_step.take_if(|(_, detected_at_ms)| {
            // After a backward step, the source's clock passes the same times again.
            (received_at.wall_ms - *detected_at_ms).abs() > MAX_SAMPLE_DELAY_MS
        });
        let was_measured = std::mem::replace(&mut self.is_measured, received_at.is_synchronized());
        if !self.is_measured {
            self.offset_ms = 0;
            return;
        }
        // The source read its clock at some time during the round trip, so a slow link or a
        // stalled gateway widens the range of possible offsets and is not taken for one.
        let min_ms = source_ms - received_at.wall_ms;
        let max_ms = min_ms + round_trip.as_millis() as i64;
        let get_error_ms = |offset_ms: i64| (offset_ms.clamp(min_ms, max_ms) - offset_ms).abs();
        if self.offset_ms != 0 && get_error_ms(self.offset_ms) <= OFFSET_TOLERANCE_MS {
            return;
        }
        let offset_ms = match get_error_ms(0) > self.max_offset_ms {
            // A source may delay a response, but reads its clock just before it sends it.
            true => (min_ms + 500).div_euclid(1000) * 1000,
            false => 0,
        };
        if was_measured && (offset_ms - self.offset_ms).abs() > 3 * MAX_SAMPLE_DELAY_MS {
            self.last_step = Some((self.offset_ms, received_at.wall_ms));
        }
        self.offset_ms = offset_ms;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Uptime;

    const NOW: Timestamp = Timestamp {
        wall_ms: 1_800_000_000_000,
        unsynchronized: None,
    };

    /// Each response has its time relative to `NOW`, and its round trip, in milliseconds.
    fn list_offsets<const N: usize>(responses: [(i64, u64); N]) -> [i64; N] {
        let mut clock = SourceClock::new(Duration::from_secs(60));
        responses.map(|(difference_ms, round_trip_ms)| {
            let round_trip = Duration::from_millis(round_trip_ms);
            clock.record_response(NOW.wall_ms + difference_ms, NOW, round_trip);
            clock.offset_ms()
        })
    }

    #[test]
    fn only_an_offset_over_the_limit_is_corrected() {
        assert_eq!(
            list_offsets([
                (60_000, 5),
                (-60_000, 5),
                (-3_600_020, 30),
                (10, 5),
                (61_400, 5)
            ]),
            [0, 0, -3_600_000, 0, 61_000]
        );
    }

    #[test]
    fn a_delayed_response_neither_starts_nor_changes_a_correction() {
        assert_eq!(
            list_offsets([(-300_000, 301_000), (120_000, 5), (-180_000, 301_000)]),
            [0, 120_000, 120_000]
        );
    }

    #[test]
    fn the_offset_ignores_jitter_and_follows_drift() {
        assert_eq!(
            list_offsets([(61_000, 5), (59_500, 5), (62_900, 5), (64_000, 5)]),
            [61_000, 61_000, 61_000, 64_000]
        );
    }

    #[test]
    fn a_change_from_just_before_a_step_gets_the_earlier_offset() {
        const HOUR_MS: i64 = 3_600_000;
        let mut clock = SourceClock::new(Duration::from_secs(60));
        for offset_ms in [2 * HOUR_MS, HOUR_MS] {
            clock.record_response(NOW.wall_ms + offset_ms, NOW, Duration::ZERO);
        }
        let before_step_ms = NOW.wall_ms + 2 * HOUR_MS - 500;
        assert_eq!(clock.correct_time(before_step_ms), NOW.wall_ms - 500);
        assert_eq!(clock.correct_time(NOW.wall_ms + HOUR_MS), NOW.wall_ms);

        let wall_ms = NOW.wall_ms + HOUR_MS - 500;
        clock.record_response(before_step_ms, Timestamp { wall_ms, ..NOW }, Duration::ZERO);
        assert_eq!(clock.correct_time(before_step_ms), wall_ms);
    }

    #[test]
    fn the_first_offset_applies_to_a_backlog_of_any_age() {
        let mut clock = SourceClock::new(Duration::from_secs(60));
        clock.record_response(NOW.wall_ms + 90_000, NOW, Duration::ZERO);
        assert_eq!(clock.correct_time(NOW.wall_ms), NOW.wall_ms - 90_000);
    }

    #[test]
    fn an_unsynchronized_gateway_keeps_the_timestamps() {
        let mut clock = SourceClock::new(Duration::from_secs(60));
        let unsynchronized = Some(Uptime { boot: 1, ms: 0 });
        for (received_at, expected) in [
            (NOW, -NOW.wall_ms),
            (
                Timestamp {
                    unsynchronized,
                    ..NOW
                },
                0,
            ),
        ] {
            clock.record_response(0, received_at, Duration::ZERO);
            assert_eq!(clock.offset_ms(), expected);
        }
    }
}
