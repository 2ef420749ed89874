//! Runs events through a config without I/O, for route previews and `tagferry test`.
//!
//! It has no logic of its own for routes, windows or protocols. It calls the config's `Router`, an
//! `Aggregator` and each output's `prepare_message`, with a clock that the caller advances.

mod effect;
mod sample;
mod windows;

pub(crate) use effect::{Effect, MessageKind, SentMessage};
pub(crate) use sample::{SampleError, SampleEvent, decode_hex, parse_timestamp};

pub(crate) use windows::TooManyWindowsError;

use crate::config::ValidatedConfig;
use crate::model::{Message, Size, Timestamp};
use crate::route::RouteAction;
use crate::route::aggregate::Aggregator;

/// One event, and what the routes made of it.
#[derive(Debug)]
pub(crate) struct RoutedEvent {
    /// An event that the caller added, or that of a closed window.
    pub sample: SampleEvent,
    /// Empty if no route passed the event.
    pub effects: Vec<Effect>,
}

pub(crate) struct Simulator<'a> {
    config: &'a ValidatedConfig,
    aggregator: Aggregator,
    next_sample_seq: u64,
    now: Timestamp,
    deadline_count: usize,
    routed_events: Vec<RoutedEvent>,
}

impl<'a> Simulator<'a> {
    /// It updates the counters of the config's router, so `config` must not be a running one.
    pub(crate) fn new(config: &'a ValidatedConfig) -> Self {
        let mut aggregator = Aggregator::default();
        aggregator.set_max_series(config.budget.max_series);
        Self {
            config,
            aggregator,
            next_sample_seq: 0,
            now: Timestamp::default(),
            deadline_count: 0,
            routed_events: Vec::new(),
        }
    }

    /// Sets the clock to the event's time, and routes the event. A window of its device that has
    /// ended closes, but those of other devices close only in [`Self::advance_clock`].
    pub(crate) fn add_event(&mut self, sample: SampleEvent) {
        self.now = sample.timestamp;
        let (payload_bytes, limit) = (sample.event.payload.len(), self.config.gateway.max_message);
        if Size(payload_bytes as u64) <= limit {
            return self.route_event(sample);
        }
        let failure = Effect::Failed {
            origin: self.config.topology.inputs[sample.input].name.clone(),
            reason: format!(
                "a message of {payload_bytes} bytes is over the limit of {limit}; raise `gateway.max_message`"
            ),
        };
        let effects = vec![failure];
        self.routed_events.push(RoutedEvent { sample, effects });
    }

    /// The events that were routed since the last call, in order.
    pub(crate) fn take_routed_events(&mut self) -> Vec<RoutedEvent> {
        std::mem::take(&mut self.routed_events)
    }

    fn route_event(&mut self, sample: SampleEvent) {
        let mut actions = Vec::new();
        let router = &self.config.router;
        router.route_event(sample.input, &sample.event, sample.timestamp, &mut actions);
        let effects = (actions.into_iter())
            .map(|action| self.execute_action(action, &sample))
            .collect();
        self.routed_events.push(RoutedEvent { sample, effects });
    }

    fn execute_action(&mut self, action: RouteAction, sample: &SampleEvent) -> Effect {
        let config = self.config;
        match action {
            // `Router::isolate_route` adds an output that the config does not have.
            RouteAction::Store {
                output, message, ..
            } if output >= config.outputs.len() => Effect::Passed(message),
            RouteAction::Store {
                output,
                message,
                has_embedded_timestamp,
            } => Effect::Sent(SentMessage::for_output(
                config,
                output,
                message,
                sample.timestamp,
                has_embedded_timestamp,
            )),
            RouteAction::Send {
                input,
                message,
                reply_to,
            } => Effect::Sent(SentMessage {
                reply_to: reply_to.map(|address| address.topic),
                ..SentMessage::for_input(config, input, message)
            }),
            RouteAction::Reply { to, payload } => Effect::Sent(SentMessage::new(
                &config.topology.inputs[sample.input].name,
                MessageKind::Reply,
                Message::new(to.topic, payload),
            )),
            RouteAction::Aggregate { sample, .. } => self.add_to_window(*sample),
            RouteAction::Failed { route, reason, .. } => Effect::Failed {
                origin: config.router.get_route_name(route).to_owned(),
                reason,
            },
        }
    }
}
