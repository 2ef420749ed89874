//! Makes the windows of routes with `aggregate` as durable as the queues.
//!
//! An input commits a sample to the *sample log* as it would commit a message to a queue. One
//! thread reads that log into the open windows. When a window closes, its event and the device's
//! new state go into one commit, and the state names the last sample that it includes. So a
//! restart restores the states, reads the log again, and emits no window twice.

mod processor;

use std::sync::Arc;

use super::state::RuntimeState;
use super::supervised_worker::SupervisedWorker;
use crate::store::ChangelogKind;

const FAILURE_ALARM: &str = "aggregation_failing";

/// Runs the thread once there is work for it, and restarts it after a failure.
pub(super) struct Aggregation {
    state: Arc<RuntimeState>,
    worker: SupervisedWorker,
}

impl Aggregation {
    pub(super) fn new(state: Arc<RuntimeState>) -> Self {
        let worker = SupervisedWorker::new("aggregation", FAILURE_ALARM);
        Self { state, worker }
    }

    /// Call it periodically, and after a config change.
    pub(super) fn supervise(&mut self) {
        let state = self.state.clone();
        self.worker.supervise(&self.state.alarms, || {
            let window_log = state.queues.get_changelog(ChangelogKind::Windows);
            let has_records = window_log.count_records() + state.sample_log.count_records() > 0;
            if !has_records && !state.get_topology().config.router.has_aggregates() {
                return None;
            }
            state.sample_log.reserve_disk_space();
            Some(Box::new(|| Box::pin(processor::run(state, window_log))))
        });
    }

    /// Open windows stay in the store, for the next start.
    pub(super) fn stop(&mut self) -> impl Future<Output = ()> + use<> {
        self.worker.stop()
    }
}
