//! Paces a replay, so that it does not cause the next loss.

use std::time::Duration;

use tokio::time::Instant;

use crate::connector::ReplayCause;
use crate::delivery::rate_limit::RateLimit;
use crate::model::Size;

/// A first replay is spread over the replay window divided by this.
const FIRST_DURATION_DIVISOR: u32 = 24;
/// A first replay is no slower than this.
const MIN_BYTES_PER_SECOND: f64 = 1_048_576.0;
/// Each repeated request within the window divides the rate by this.
const SLOWDOWN_FACTOR: u32 = 4;
/// The slowest replay takes two thirds of the window, so the output still catches up.
const MAX_REPEAT_COUNT: u32 = 2;

#[derive(Debug, Clone, Default)]
pub(crate) struct ReplayPacer {
    /// The limit, and when it ends.
    limit: Option<(RateLimit, Instant)>,
    last_request_at: Option<Instant>,
    repeat_count: u32,
}

impl ReplayPacer {
    /// Starts pacing a replay of `bytes`.
    pub(crate) fn start(&mut self, bytes: u64, cause: ReplayCause, window: Duration, now: Instant) {
        let is_repeated = self.last_request_at.is_some_and(|at| now < at + window);
        self.repeat_count = match cause {
            _ if !is_repeated => 0,
            ReplayCause::Reconnect => self.repeat_count,
            ReplayCause::Request => (self.repeat_count + 1).min(MAX_REPEAT_COUNT),
        };
        if cause == ReplayCause::Request {
            self.last_request_at = Some(now);
        }
        if bytes == 0 {
            return;
        }
        let first_duration = window / FIRST_DURATION_DIVISOR;
        let first_rate = (bytes as f64 / first_duration.as_secs_f64()).max(MIN_BYTES_PER_SECOND);
        let rate = first_rate / f64::from(SLOWDOWN_FACTOR.pow(self.repeat_count));
        // A consumer that reports a loss may be overloaded, so the backlog is paced too.
        let duration = match cause {
            ReplayCause::Reconnect if !is_repeated => Duration::from_secs_f64(bytes as f64 / rate),
            _ => window,
        };
        self.limit = Some((RateLimit::new(Size(rate as u64)), now + duration));
    }

    pub(crate) fn get_next_send(&self) -> Option<Instant> {
        self.limit.as_ref()?.0.get_next_send()
    }

    pub(crate) fn record_send(&mut self, bytes: usize, now: Instant) {
        self.limit.take_if(|(_, ends_at)| now >= *ends_at);
        if let Some((limit, _)) = &mut self.limit {
            limit.record_send(bytes, now);
        }
    }

    /// The queue is empty.
    pub(crate) fn record_idle(&mut self) {
        self.limit = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_repeated_request_slows_the_replay_until_the_window_has_passed() {
        const BYTES: u64 = 100 << 20;
        let (start, window) = (Instant::now(), Duration::from_secs(120));
        let mut pacer = ReplayPacer::default();
        for (requested_at, expected_seconds) in [(0, 5), (10, 20), (20, 80), (30, 80), (200, 5)] {
            let now = start + Duration::from_secs(requested_at);
            pacer.start(BYTES, ReplayCause::Request, window, now);
            pacer.record_send(BYTES as usize, now);
            let duration = pacer.get_next_send().unwrap() - now;
            assert_eq!(duration.as_secs(), expected_seconds);
        }
        pacer.record_idle();
        assert_eq!(pacer.get_next_send(), None);
    }
}
