//! Runs one output's connections, and keeps what has been learned about its destination.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::context::{EngineContext, EngineState};
use super::dispatcher::Dispatcher;
use super::gaps::GapRetry;
use super::policy::{Policy, ReplayPacer};
use super::queue::QueueAccess;
use super::rate_limit::RateLimit;
use super::{DeliveryCounters, DeliveryOptions};
use crate::connector::{ConnectorError, GatewayContext, Output, OutputContext, StatusReporter};

/// One per output, for as long as the output's settings stay the same.
pub(crate) struct DeliveryEngine {
    context: EngineContext,
    /// A connection works on a copy, so one that panics or hangs leaves this intact and unlocked.
    state: Mutex<EngineState>,
}

impl DeliveryEngine {
    pub(crate) fn new(
        output: Arc<dyn Output>,
        options: DeliveryOptions,
        queue: Arc<dyn QueueAccess>,
        reporter: StatusReporter,
        counters: Arc<DeliveryCounters>,
    ) -> Self {
        let state = Mutex::new(EngineState {
            policy: Policy::new(options.backoff.clone()),
            gap_retry: GapRetry::default(),
            rate_limit: options.settings.rate_limit.map(RateLimit::new),
            replay_pacer: ReplayPacer::default(),
        });
        let context = EngineContext {
            output,
            options,
            queue,
            reporter,
            counters,
        };
        Self { context, state }
    }

    /// Delivers until `stop`, or until an error, after which the caller waits and calls it again.
    pub(crate) async fn run(
        &self,
        gateway_context: Arc<GatewayContext>,
        stop: CancellationToken,
    ) -> Result<(), ConnectorError> {
        let mut has_reconnected = false;
        loop {
            let Err((mut error, reconnects_now)) =
                self.run_connection(&gateway_context, &stop).await
            else {
                return Ok(());
            };
            if !reconnects_now || stop.is_cancelled() {
                // A server may refuse a quick reconnect, which must not lengthen the backoff.
                if has_reconnected {
                    error.retry_after.get_or_insert_default();
                }
                return Err(error);
            }
            has_reconnected = true;
        }
    }

    /// The flag in the error says whether to connect again at once.
    async fn run_connection(
        &self,
        gateway_context: &Arc<GatewayContext>,
        stop: &CancellationToken,
    ) -> Result<(), (ConnectorError, bool)> {
        let state = self.state.lock().clone();
        let dispatcher = Dispatcher::new(&self.context, state, gateway_context, stop);
        let dispatcher = Rc::new(RefCell::new(dispatcher));
        let context = OutputContext {
            outbox: dispatcher.clone(),
            reporter: self.context.reporter.clone(),
            gateway_context: gateway_context.clone(),
        };
        let retry_on_request = async {
            loop {
                self.context.reporter.wait_to_retry(Duration::MAX).await;
                dispatcher.borrow_mut().retry_now();
            }
        };
        let (result, is_timeout) = tokio::select! {
            biased;
            result = self.context.output.run(context) => (result, false),
            () = retry_on_request => unreachable!("the loop has no exit"),
            error = poll_fn(|cx| dispatcher.borrow_mut().poll_timeout(cx, &*self.context.output)) => {
                (Err(error), true)
            }
        };
        let mut dispatcher = dispatcher.borrow_mut();
        let result = result.map_err(|mut error| {
            let reconnects_now = dispatcher.handle_connection_end(&mut error, is_timeout);
            (error, reconnects_now)
        });
        self.state.lock().clone_from(&dispatcher.state);
        result
    }
}
