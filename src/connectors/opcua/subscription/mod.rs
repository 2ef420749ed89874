//! Receives the messages of an input's subscriptions in sequence, without losing any that the
//! server still has.
//!
//! A message is acknowledged, and the sequence advanced, only once all its changes are committed.
//! A message that is missing, malformed or too large is requested again with Republish. If that
//! fails it is reported as a gap, and the points are read, because it may have held a last change.

#[cfg(fuzzing)]
pub(super) mod fuzz;
mod message;
mod plan;
mod publisher;
mod setup;
mod state;

use std::time::{Duration, Instant};

use self::message::Message;
use self::plan::SubscriptionPlan;
pub(super) use self::plan::{PointCatalog, PointId};
use self::publisher::{Publisher, is_before};
use self::setup::{Setup, request_republish};
pub(super) use self::state::ResumeState;
use super::client::Client;
use super::error::{ClientError, format_status};
use super::poll::read_next_points;
use super::settings::ConnectionSettings;
use super::value_budget::ValueBudget;
use crate::points::{CycleEnd, NotificationBatch, SourceSample};

/// A node that the server has refused may appear later, as after a download to the PLC.
const ITEM_RETRY_INTERVAL: Duration = Duration::from_secs(30);
const NOT_RETAINED_CAUSE: &str = "the gateway restarted, and the server keeps no sent messages";

/// What the subscriptions use of a session.
pub(super) struct Context<'a> {
    pub client: &'a mut Client,
    pub settings: &'a ConnectionSettings,
    pub catalog: &'a PointCatalog,
    pub state: &'a mut ResumeState,
    pub budget: &'a mut ValueBudget,
}

/// The subscriptions of one connection. They have the same indexes as those of [`ResumeState`].
pub(super) struct Subscriptions {
    plans: Vec<SubscriptionPlan>,
    /// By subscription: whether it predates this connection and has had no gap.
    is_resumed: Vec<bool>,
    pub publisher: Publisher,
    /// The message in progress is last. A republished one comes before the one that revealed it.
    messages: Vec<(usize, Message)>,
    /// The subscription that is being read after a gap, and its points that remain.
    refresh: Option<(usize, Vec<PointId>)>,
    failed_samples: Vec<SourceSample>,
    retry_items_at: Instant,
    /// What the commit of the last batch completes.
    on_commit: Option<Completion>,
}

enum Completion {
    Nothing,
    Gap(usize),
    Message { index: usize, sequence: u32 },
}

impl Subscriptions {
    pub(super) async fn start(
        context: Context<'_>,
        is_reactivated: bool,
    ) -> Result<Self, ClientError> {
        let limit = context.settings.max_subscription_points;
        let limit = limit.map(|limit| limit.get() as usize);
        let limit = limit.or(context.client.max_subscription_items);
        let plans = context
            .catalog
            .plan_subscriptions(limit.unwrap_or(usize::MAX));
        let mut setup = Setup {
            client: context.client,
            settings: context.settings,
            catalog: context.catalog,
        };
        setup
            .resume_subscriptions(&plans, context.state, is_reactivated)
            .await?;
        let (mut is_resumed, mut failed_samples) = (Vec::new(), Vec::new());
        let mut retry_items_at = Instant::now() + ITEM_RETRY_INTERVAL;
        for (plan, state) in plans.iter().zip(&mut context.state.subscriptions) {
            if state.is_usable && !state.failed_handles.is_empty() {
                // The last connection may have ended before it reported these failures.
                retry_items_at = Instant::now();
            }
            is_resumed.push(state.is_usable && !state.needs_refresh);
            if !state.is_usable {
                setup
                    .create_subscription(plan, state, &mut failed_samples)
                    .await?;
            }
        }
        Ok(Self {
            publisher: Publisher::new(plans.len()),
            plans,
            is_resumed,
            messages: Vec::new(),
            refresh: None,
            failed_samples,
            retry_items_at,
            on_commit: None,
        })
    }

    pub(super) fn is_committing(&self) -> bool {
        self.on_commit.is_some()
    }

    pub(super) fn confirm_commit(&mut self, state: &mut ResumeState) {
        match self.on_commit.take() {
            Some(Completion::Gap(index)) => state.subscriptions[index].set_gap(None),
            Some(Completion::Message { index, sequence }) => {
                let subscription = &mut state.subscriptions[index];
                subscription.next_sequence = Some(sequence.wrapping_add(1).max(1));
                self.publisher.acknowledge(subscription, sequence);
            }
            Some(Completion::Nothing) | None => {}
        }
    }

    /// Returns `None` only if nothing remains to be done until the server sends a message, or
    /// until the publisher's deadline.
    pub(super) async fn take_batch(
        &mut self,
        context: &mut Context<'_>,
    ) -> Result<Option<NotificationBatch>, ClientError> {
        let mut batch = NotificationBatch::default();
        let completion = loop {
            let subscriptions = &context.state.subscriptions;
            if let Some(index) = subscriptions.iter().position(|it| it.gap.is_some()) {
                let cause = subscriptions[index].gap.clone().unwrap_or_default();
                let ranges = self.plans[index].point_ranges.iter();
                batch.gaps = ranges.map(|it| (it.device_index, cause.clone())).collect();
                batch.gaps.dedup();
                break Completion::Gap(index);
            }
            if !self.failed_samples.is_empty() {
                batch.samples = std::mem::take(&mut self.failed_samples);
                break Completion::Nothing;
            }
            if self.refresh.is_some() {
                self.refresh_points(context, &mut batch).await?;
                break Completion::Nothing;
            }
            if self.messages.is_empty() {
                self.retry_failed_items(context).await?;
                if !self.failed_samples.is_empty() {
                    continue;
                }
                let message = self.publisher.take_message(context).await?;
                self.messages.extend(message);
            }
            if self.messages.is_empty() {
                return Ok(None);
            }
            if let Some(completion) = self.process_message(context, &mut batch).await? {
                break completion;
            }
        };
        self.on_commit = Some(completion);
        batch.source_clock = context.client.channel.server_clock;
        Ok(Some(batch))
    }

    /// Takes one step with the message in progress. Returns `Some` if that has filled `batch`.
    async fn process_message(
        &mut self,
        context: &mut Context<'_>,
        batch: &mut NotificationBatch,
    ) -> Result<Option<Completion>, ClientError> {
        let Some((index, mut message)) = self.messages.pop() else {
            return Ok(None);
        };
        let state = &mut context.state.subscriptions[index];
        if !state.retains_messages && !message.available_sequences.is_empty() {
            (state.retains_messages, state.needs_save) = (true, true);
        }
        if state.next_sequence.is_none() && !state.retains_messages {
            state.set_gap(Some(NOT_RETAINED_CAUSE.into()));
        }
        let available = message.available_sequences.iter().copied();
        let next_sequence = *state.next_sequence.get_or_insert_with(|| {
            // After a restart of the gateway, all that is unacknowledged may be uncommitted.
            let is_earlier = |a, b| if is_before(a, b) { a } else { b };
            available.clone().fold(message.sequence, is_earlier)
        });
        if is_before(next_sequence, message.sequence) {
            let id = message.subscription_id;
            let republished = republish_message(context.client, id, next_sequence).await?;
            let missing = available.filter(|it| is_before(next_sequence, *it));
            let distance = |sequence: &u32| sequence.wrapping_sub(next_sequence);
            let next_available = missing.chain([message.sequence]).min_by_key(distance);
            self.messages.push((index, message));
            match republished {
                Ok(message) => self.messages.push((index, message)),
                Err(cause) => {
                    let cause = format!("a message was lost and cannot be repeated: {cause}");
                    state.set_gap(Some(cause));
                    (state.next_sequence, state.needs_refresh) = (next_available, true);
                    state.refreshed_handles.clear();
                    self.is_resumed[index] = false;
                }
            }
            return Ok(None);
        }
        if let Some(status) = message.end_status {
            state.is_usable = false;
            return Err(ClientError::SubscriptionLost(format_status(status)));
        }
        for sequence in available.filter(|it| is_before(*it, next_sequence)) {
            self.publisher.acknowledge(state, sequence);
        }
        if !message.is_keep_alive && message.sequence != next_sequence {
            self.publisher.acknowledge(state, message.sequence);
            return Ok(None);
        }
        message.take_changes(context.catalog, state, context.budget, batch)?;
        if message.has_changes() {
            self.messages.push((index, message));
            return Ok(Some(Completion::Nothing));
        }
        if !message.has_more {
            state.last_run = (0, 0);
        }
        if !message.has_more && state.needs_refresh {
            let points = context.catalog.list_points(&self.plans[index]);
            let refreshed_handles = std::mem::take(&mut state.refreshed_handles);
            let points = points.map(|(point, _)| point).filter(|point| {
                let handle = context.catalog.get_handle(*point);
                // A point without an item would keep the value that is read forever.
                !state.has_failed(handle) && !refreshed_handles.contains(&handle)
            });
            self.refresh = Some((index, points.collect()));
            self.retry_items_at = Instant::now();
        } else if !message.has_more {
            batch.cycle_end = Some(CycleEnd {
                point_ranges: self.plans[index].point_ranges.clone(),
                time_ms: message.publish_time_ms,
                is_resumed: self.is_resumed[index],
            });
        }
        Ok(Some(match message.is_keep_alive {
            true => Completion::Nothing,
            false => Completion::Message {
                index,
                sequence: message.sequence,
            },
        }))
    }

    /// Sends one Read request for the points of `self.refresh`.
    async fn refresh_points(
        &mut self,
        context: &mut Context<'_>,
        batch: &mut NotificationBatch,
    ) -> Result<(), ClientError> {
        let Some((index, points)) = &mut self.refresh else {
            return Ok(());
        };
        let values =
            read_next_points(context.client, context.catalog, context.budget, points).await?;
        let now_ms = context.client.channel.estimate_server_time_ms();
        let samples = points.drain(..values.len()).zip(values);
        batch
            .samples
            .extend(samples.map(|(point, value)| SourceSample {
                device_index: point.0,
                point_index: point.1,
                time_ms: value.time_ms.unwrap_or(now_ms),
                reading: value.reading,
            }));
        if points.is_empty() {
            context.state.subscriptions[*index].needs_refresh = false;
            self.refresh = None;
        }
        Ok(())
    }

    async fn retry_failed_items(&mut self, context: &mut Context<'_>) -> Result<(), ClientError> {
        if Instant::now() < self.retry_items_at {
            return Ok(());
        }
        self.retry_items_at = Instant::now() + ITEM_RETRY_INTERVAL;
        let catalog = context.catalog;
        let subscriptions = self.plans.iter().zip(&mut context.state.subscriptions);
        for (plan, state) in subscriptions.filter(|(_, state)| !state.failed_handles.is_empty()) {
            context.client.read_server_state().await?;
            let points = catalog
                .list_points(plan)
                .filter(|it| state.has_failed(catalog.get_handle(it.0)));
            let points: Vec<_> = points.collect();
            let mut setup = Setup {
                client: context.client,
                settings: context.settings,
                catalog,
            };
            setup
                .create_items(&points, state, &mut self.failed_samples)
                .await?;
            state.digest = catalog.compute_digest(plan, &context.client.namespaces);
        }
        Ok(())
    }
}

/// The inner error says why the message is unavailable. The outer one ends the connection.
async fn republish_message(
    client: &mut Client,
    subscription_id: u32,
    sequence: u32,
) -> Result<Result<Message, ClientError>, ClientError> {
    let result = request_republish(client, subscription_id, sequence).await;
    match result.and_then(|response| Ok(Message::from_republish(response, subscription_id)?)) {
        Ok(message) if message.sequence == sequence && !message.is_keep_alive => Ok(Ok(message)),
        Ok(_) => Ok(Err(ClientError::Protocol("it sent another message"))),
        Err(error) if error.is_request_error() => Ok(Err(error)),
        Err(error) => Err(error),
    }
}
