//! Exponential backoff with jitter.

use std::time::Duration;

/// Retry delays that double from `initial_delay` up to `max_delay`.
#[derive(Debug, Clone)]
pub struct Backoff {
    initial_delay: Duration,
    max_delay: Duration,
    failure_count: u32,
}

impl Backoff {
    pub fn new(initial_delay: Duration, max_delay: Duration) -> Self {
        Self {
            initial_delay,
            max_delay: max_delay.max(initial_delay),
            failure_count: 0,
        }
    }

    /// Jitter shortens each delay by up to 25%, also at `max_delay`, so that gateways that lost
    /// their broker at the same time do not reconnect at the same time.
    pub(crate) fn next_delay(&mut self) -> Duration {
        let uncapped_delay = self
            .initial_delay
            .saturating_mul(2u32.saturating_pow(self.failure_count));
        self.failure_count = self.failure_count.saturating_add(1);
        uncapped_delay
            .min(self.max_delay)
            .mul_f64(1.0 - fastrand::f64() / 4.0)
    }

    /// Returns a new backoff with the same initial delay, and a cap of at least `max_delay`.
    pub(crate) fn extend_to(&self, max_delay: Duration) -> Self {
        Self::new(self.initial_delay, self.max_delay.max(max_delay))
    }

    pub fn reset(&mut self) {
        self.failure_count = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delay_doubles_up_to_the_maximum_and_keeps_its_jitter() {
        fastrand::seed(1);
        let mut backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(30));
        let delays: Vec<f64> = (0..99)
            .map(|_| backoff.next_delay().as_secs_f64())
            .collect();
        assert!((1.5..=2.0).contains(&delays[0]) && (3.0..=4.0).contains(&delays[1]));
        assert!(delays[4..].iter().all(|d| (22.5..=30.0).contains(d)));
        assert_ne!(delays[97], delays[98]);
        backoff.reset();
        assert!(backoff.next_delay() <= Duration::from_secs(2));
    }
}
