//! Detects an input whose events no longer reach any output under the config on trial.
//!
//! Counters cannot tell a mistyped `match` from a route that filters most events by design. So each
//! event is evaluated with both the old and the new routes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::FutureExt;

use super::health::compute_settling_time;
use super::history::History;
use crate::config::{ValidatedConfig, ValidatedInput};
use crate::model::ConfigIssues;
use crate::route::{RouteAction, Router};
use crate::runtime::{Gateway, TapSubscriber, TappedEvent};

/// Fewer events may only show a condition that was narrowed on purpose.
const MIN_EVENT_COUNT: usize = 3;
/// An input with longer pauses is judged only by the events that arrive during the trial.
const MAX_EVENT_INTERVAL: Duration = Duration::from_hours(1);

/// The running config and its inputs' latest events, captured just before a trial.
pub(super) struct RoutingSnapshot {
    pub plan: Arc<ValidatedConfig>,
    recent_events: BTreeMap<String, Vec<Arc<TappedEvent>>>,
}

impl RoutingSnapshot {
    pub(crate) fn capture(gateway: &Gateway) -> Self {
        let plan = gateway.get_config();
        let inputs = plan.inputs.iter().filter(|input| input.enabled);
        Self {
            recent_events: inputs
                .map(|input| (input.name.clone(), gateway.tap().list_recent(&input.name)))
                .collect(),
            plan,
        }
    }

    /// Returns the input of the same name, or else one of the same type that `new_plan` no longer
    /// runs, so that renaming an input does not bypass the check.
    fn find_predecessor(
        &self,
        input: &ValidatedInput,
        new_plan: &ValidatedConfig,
    ) -> Option<&ValidatedInput> {
        let mut old_inputs = self.plan.inputs.iter().filter(|old| old.enabled);
        let is_replaced = |old: &&ValidatedInput| {
            old.type_name == input.type_name
                && !new_plan
                    .find_input(&old.name)
                    .is_some_and(|new| new.enabled)
        };
        old_inputs
            .clone()
            .find(|old| old.name == input.name)
            .or_else(|| old_inputs.find(is_replaced))
    }
}

pub(super) struct RoutingCheck {
    gateway: Gateway,
    trial_duration: Duration,
    old_routes: DryRouter,
    new_routes: DryRouter,
    /// `None` if the maximum number of tails is open.
    watcher: Option<TapSubscriber>,
    /// The inputs of which no event is known to reach an output under the new config.
    suspects: BTreeMap<String, Evidence>,
}

#[derive(Default)]
struct Evidence {
    /// The push changes the input's own settings, so its earlier events may not be typical.
    is_changed: bool,
    /// As [`History::get_event_interval`], before the push.
    event_interval: Option<Duration>,
    /// The size of the sample of events from before the push.
    earlier_count: usize,
    /// How many of those reach an output under the old routes.
    earlier_routed_count: usize,
    /// Whether any of those reaches an output under the new routes.
    is_earlier_event_routed: bool,
    trial_count: usize,
    /// Events during the trial that the old routes would have sent to an output.
    trial_lost_count: usize,
    /// When the first event during the trial reached an output.
    first_routed_time: Option<Instant>,
    /// The newest event that has been read from the tap's sample.
    last_sampled: Option<Arc<TappedEvent>>,
}

impl RoutingCheck {
    /// Call just after the trial has begun. `None` if the push changes no input and no route.
    pub(super) fn start(
        gateway: &Gateway,
        snapshot: &RoutingSnapshot,
        history: &History,
        trial_duration: Duration,
    ) -> Option<Self> {
        let (old_plan, new_plan) = (&snapshot.plan, gateway.get_config());
        let candidates = new_plan
            .inputs
            .iter()
            .filter(|input| input.enabled)
            .filter_map(|input| {
                let old = snapshot.find_predecessor(input, &new_plan)?;
                let is_changed = (&old.name, old.fingerprint) != (&input.name, input.fingerprint);
                let is_affected = is_changed
                    || old.settings.topic_prefix != input.settings.topic_prefix
                    || old_plan.routes != new_plan.routes;
                is_affected.then_some((&input.name, &old.name, is_changed))
            })
            .collect::<Vec<_>>();
        if candidates.is_empty() {
            return None;
        }
        let sample_tap = |name: &str| gateway.tap().list_recent(name).pop();
        let last_samples = Vec::from_iter(candidates.iter().map(|(name, ..)| sample_tap(name)));
        let mut check = Self {
            gateway: gateway.clone(),
            trial_duration,
            watcher: gateway.tap().subscribe(None),
            old_routes: DryRouter::compile(old_plan)?,
            new_routes: DryRouter::compile(&new_plan)?,
            suspects: BTreeMap::new(),
        };
        for ((name, old_name, is_changed), last_sampled) in candidates.into_iter().zip(last_samples)
        {
            let events = &snapshot.recent_events[old_name];
            let count_routed = |router: &DryRouter, input| {
                events
                    .iter()
                    .filter(|event| router.reaches_output(input, event))
                    .count()
            };
            let evidence = Evidence {
                is_changed,
                // An input that replaces another may be quieter on purpose.
                event_interval: history
                    .get_event_interval(name)
                    .filter(|_| name == old_name),
                earlier_count: events.len(),
                earlier_routed_count: count_routed(&check.old_routes, old_name),
                is_earlier_event_routed: count_routed(&check.new_routes, name) > 0,
                last_sampled,
                ..Evidence::default()
            };
            if is_changed || !evidence.is_earlier_event_routed {
                check.suspects.insert(name.clone(), evidence);
            }
        }
        Some(check)
    }

    /// Evaluates the events that have arrived since the last call.
    pub(crate) fn update(&mut self) {
        for tap_event in self.take_events() {
            let Some(evidence) = self.suspects.get_mut(&tap_event.input) else {
                continue;
            };
            if self.new_routes.reaches_output(&tap_event.input, &tap_event) {
                if !evidence.may_be_stale(&tap_event, self.trial_duration) {
                    self.suspects.remove(&tap_event.input);
                }
                continue;
            }
            evidence.trial_count += 1;
            if self.old_routes.reaches_output(&tap_event.input, &tap_event) {
                evidence.trial_lost_count += 1;
            }
        }
        self.watcher.take_if(|_| self.suspects.is_empty());
    }

    pub(crate) fn find_regression(&self) -> Option<String> {
        let mut suspects = self.suspects.iter();
        let (name, evidence) = suspects.find(|(_, it)| it.is_regression(self.trial_duration))?;
        let advice = if evidence.is_changed && evidence.trial_count == 0 {
            "it has stopped receiving them, so check its settings"
        } else {
            "check `from`, `match`, `when` and `to` of its routes"
        };
        Some(format!(
            "the events of inputs.{name} no longer reach any output; {advice}, or push with --force \
             if that is intended"
        ))
    }

    /// Whether further events could still show a regression that is already suspected.
    pub(crate) fn is_inconclusive(&self) -> bool {
        self.suspects.values().any(|evidence| {
            evidence.trial_lost_count > 0
                || (evidence.earlier_routed_count > 0
                    && (evidence.trial_count > 0 || !evidence.is_earlier_event_routed))
        })
    }

    /// The watcher gets every event unless it overflows. Then each input's own sample is added, so
    /// that a fast input cannot hide a slow one.
    fn take_events(&mut self) -> Vec<Arc<TappedEvent>> {
        let batch = self
            .watcher
            .as_mut()
            .and_then(|watcher| watcher.recv().now_or_never());
        let (mut events, missed_count) = batch.unwrap_or_default();
        for (name, evidence) in &mut self.suspects {
            let sample = self.gateway.tap().list_recent(name);
            if self.watcher.is_none() || missed_count > 0 {
                let last_sampled = evidence.last_sampled.as_ref();
                let is_new = |event: &&_| last_sampled.is_none_or(|last| !Arc::ptr_eq(last, event));
                events.extend(sample.iter().rev().take_while(is_new).cloned());
            }
            evidence.last_sampled = sample.last().cloned();
        }
        events
    }
}

impl Evidence {
    fn has_interval_within(&self, max_interval: Duration) -> bool {
        self.event_interval
            .is_some_and(|interval| interval <= max_interval)
    }

    /// A broker first sends what it queued under the old subscription. So if a changed input is
    /// expected to have more events within the trial, its first ones prove nothing.
    fn may_be_stale(&mut self, routed: &TappedEvent, trial_duration: Duration) -> bool {
        let first_routed_time = *self.first_routed_time.get_or_insert_with(Instant::now);
        self.is_changed
            && routed.event.is_brokered
            && self.has_interval_within(trial_duration / 2)
            && first_routed_time.elapsed() < compute_settling_time(trial_duration) / 2
    }

    fn is_regression(&self, trial_duration: Duration) -> bool {
        if !self.is_changed {
            let is_active = self.trial_count > 0 || self.has_interval_within(MAX_EVENT_INTERVAL);
            return is_active
                && self.earlier_routed_count + self.trial_lost_count >= MIN_EVENT_COUNT;
        }
        // A renamed device or a mistyped subscription changes the events themselves, so the old
        // routes would not pass them either.
        let was_unfiltered = self.earlier_routed_count == self.earlier_count;
        let is_delivery_overdue = self.has_interval_within(trial_duration / 2)
            || (was_unfiltered && self.trial_count > 0);
        self.trial_lost_count >= MIN_EVENT_COUNT
            || (self.earlier_routed_count >= MIN_EVENT_COUNT && is_delivery_overdue)
    }
}

/// A private copy of a config's routes, so that evaluating events changes no counter.
struct DryRouter {
    router: Router,
    input_names: Vec<String>,
}

impl DryRouter {
    fn compile(plan: &ValidatedConfig) -> Option<Self> {
        Some(Self {
            router: Router::compile(&plan.routes, &plan.topology, &mut ConfigIssues::default())?,
            input_names: Vec::from_iter(plan.topology.inputs.iter().map(|it| it.name.clone())),
        })
    }

    fn reaches_output(&self, input: &str, tap_event: &TappedEvent) -> bool {
        let mut steps = Vec::new();
        if let Some(index) = self.input_names.iter().position(|name| name == input) {
            self.router
                .route_event(index, &tap_event.event, tap_event.timestamp, &mut steps);
        }
        // A route that parses a truncated copy fails, although it may pass the event itself.
        let is_truncated = tap_event.event.payload.len() < tap_event.payload_bytes;
        steps.iter().any(|step| match step {
            RouteAction::Store { .. } | RouteAction::Aggregate { .. } => true,
            RouteAction::Failed { .. } => is_truncated,
            RouteAction::Send { .. } | RouteAction::Reply { .. } => false,
        })
    }
}
