//! Per-route event counters.
//!
//! A route that its `match` filter excludes must add no cost to an event. So `filtered` is not
//! incremented, but derived: the events offered to the route, minus those that passed or failed.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use parking_lot::Mutex;

use crate::model::status::RouteStatus;

/// The number of events whose routing is complete.
#[derive(Default)]
pub(super) struct OfferedCounter(AtomicU64);

impl OfferedCounter {
    /// Call this after counting the outcome, so that no reader counts the event as filtered.
    pub(super) fn add(&self, event_count: u64) {
        self.0.fetch_add(event_count, Release);
    }

    pub(super) fn get(&self) -> u64 {
        self.0.load(Acquire)
    }
}

#[derive(Default)]
pub(super) struct RouteCounters {
    /// Events from parent routes and retries, in addition to those of the route's inputs.
    pub offered: OfferedCounter,
    passed: AtomicU64,
    failed: AtomicU64,
    /// The highest value reported. The derived count drops while an event is being routed, and a
    /// counter must be monotonic.
    max_filtered: AtomicU64,
    last_error: Mutex<Option<String>>,
    series_count: AtomicU64,
    refused_samples: AtomicU64,
}

impl RouteCounters {
    pub(crate) fn record_pass(&self) {
        self.passed.fetch_add(1, Relaxed);
    }

    pub(crate) fn record_failure(&self, reason: &str) {
        self.failed.fetch_add(1, Relaxed);
        self.set_last_error(reason);
    }

    pub(crate) fn set_last_error(&self, reason: &str) {
        *self.last_error.lock() = Some(reason.to_owned());
    }

    pub(crate) fn set_series_count(&self, series_count: u64) {
        self.series_count.store(series_count, Relaxed);
    }

    pub(crate) fn record_refused_samples(&self, count: u64) {
        self.refused_samples.fetch_add(count, Relaxed);
    }

    pub(super) fn get_status(&self, offered_by_inputs: u64, has_aggregate: bool) -> RouteStatus {
        let offered = offered_by_inputs + self.offered.get();
        let (passed, failed) = (self.passed.load(Relaxed), self.failed.load(Relaxed));
        let filtered = offered.saturating_sub(passed + failed);
        RouteStatus {
            passed,
            failed,
            filtered: filtered.max(self.max_filtered.fetch_max(filtered, Relaxed)),
            error: self.last_error.lock().clone(),
            series: has_aggregate.then(|| self.series_count.load(Relaxed)),
            refused_samples: has_aggregate.then(|| self.refused_samples.load(Relaxed)),
            ..RouteStatus::default()
        }
    }

    pub(crate) fn restore_from(&self, previous: RouteStatus) {
        self.passed.fetch_add(previous.passed, Relaxed);
        self.failed.fetch_add(previous.failed, Relaxed);
        self.offered
            .add(previous.passed + previous.failed + previous.filtered);
        self.set_series_count(previous.series.unwrap_or_default());
        self.record_refused_samples(previous.refused_samples.unwrap_or_default());
        *self.last_error.lock() = previous.error;
    }
}
