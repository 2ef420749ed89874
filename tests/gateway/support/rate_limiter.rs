//! Token-bucket and fixed-window rate limiters, as cloud services use.

use std::time::Instant;

pub(crate) struct RateLimiter {
    rate_per_second: f64,
    /// `None` selects a fixed window of one second.
    bucket_depth: Option<f64>,
    used_tokens: f64,
    started_at: Instant,
    last_seconds: f64,
}

impl RateLimiter {
    pub(crate) fn with_token_bucket(rate_per_second: f64, depth: f64) -> Self {
        Self {
            bucket_depth: Some(depth),
            ..Self::with_fixed_window(rate_per_second)
        }
    }

    pub(crate) fn with_fixed_window(rate_per_second: f64) -> Self {
        Self {
            rate_per_second,
            bucket_depth: None,
            used_tokens: 0.0,
            started_at: Instant::now(),
            last_seconds: 0.0,
        }
    }

    pub(crate) fn try_acquire(&mut self) -> bool {
        let seconds = self.started_at.elapsed().as_secs_f64();
        let refill_seconds = match self.bucket_depth {
            Some(_) => seconds - self.last_seconds,
            None => seconds.floor() - self.last_seconds.floor(),
        };
        self.last_seconds = seconds;
        self.used_tokens = (self.used_tokens - refill_seconds * self.rate_per_second).max(0.0);
        let is_allowed =
            self.used_tokens + 1.0 <= self.bucket_depth.unwrap_or(self.rate_per_second);
        self.used_tokens += f64::from(is_allowed);
        is_allowed
    }
}
