//! What the engine passes to the dispatcher of each connection.

use std::sync::Arc;

use super::gaps::GapRetry;
use super::policy::{Policy, ReplayPacer};
use super::queue::QueueAccess;
use super::rate_limit::RateLimit;
use super::{DeliveryCounters, DeliveryOptions};
use crate::connector::{Output, StatusReporter};

/// The parts that are fixed for the engine's lifetime.
pub(super) struct EngineContext {
    pub output: Arc<dyn Output>,
    pub options: DeliveryOptions,
    pub queue: Arc<dyn QueueAccess>,
    pub reporter: StatusReporter,
    pub counters: Arc<DeliveryCounters>,
}

/// The state that outlives a connection.
#[derive(Clone)]
pub(super) struct EngineState {
    pub policy: Policy,
    pub gap_retry: GapRetry,
    pub rate_limit: Option<RateLimit>,
    pub replay_pacer: ReplayPacer,
}
