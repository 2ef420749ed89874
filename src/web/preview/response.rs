//! The response to a preview request.

use std::collections::VecDeque;

use serde::Serialize;
use utoipa::ToSchema;

use super::MAX_ITEMS;
use crate::config::ValidatedConfig;
use crate::control::mask_url;
use crate::model::{DeliveryMetadata, Message, Priority};
use crate::runtime::TappedEvent;
use crate::simulator::{Effect, MessageKind, RoutedEvent, SampleEvent, SentMessage};
use crate::web::message_json::{ContentJson, EventJson, MessageJson};

const MAX_MESSAGES_PER_ITEM: usize = 100;
/// The limit on the payloads in a response. Those that do not fit are truncated.
const MAX_TOTAL_PAYLOAD_BYTES: usize = 2 << 20;
const TRUNCATED_PAYLOAD_BYTES: usize = 256;
const MAX_EVENT_PAYLOAD_BYTES: usize = 64 * 1024;
/// The value of the header with the record's id, which is assigned when a record is queued.
const ID_PLACEHOLDER: &str = "(record id)";

#[derive(Serialize, ToSchema)]
pub(in crate::web) struct PreviewList {
    /// The newest events first.
    items: Vec<PreviewItem>,
    /// The windows that the events fill, if the route or one before it has `aggregate`.
    windows: Vec<PreviewItem>,
}

#[derive(Serialize, ToSchema)]
struct PreviewItem {
    event: EventJson,
    outcome: PreviewOutcome,
    #[schema(required)]
    error: Option<String>,
    /// The path under which a state output would store it.
    #[schema(required)]
    path: Option<String>,
    /// The first of `messages` that is not a reply. For a route without `to`, its result.
    #[schema(required)]
    message: Option<MessageJson>,
    /// The first reply in `messages`.
    #[schema(required)]
    reply: Option<MessageJson>,
    /// What each destination would receive, up to 100 messages.
    messages: Vec<SentMessageJson>,
    /// The number of messages before that limit.
    message_count: usize,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum PreviewOutcome {
    Passed,
    Filtered,
    Failed,
    Aggregated,
    Skipped,
}

#[derive(Serialize, ToSchema)]
#[schema(as = SentMessage)]
struct SentMessageJson {
    destination: String,
    kind: MessageKind,
    #[serde(flatten)]
    message: MessageJson,
    /// The URL of a webhook, with its secrets masked.
    #[schema(required)]
    url: Option<String>,
    #[schema(required)]
    method: Option<String>,
    retain: bool,
    #[schema(value_type = String)]
    priority: Priority,
    /// If the output sends batches, their topic. The other fields then describe a line in one.
    #[schema(required)]
    batch_topic: Option<String>,
    /// Why the output would make it a dead letter.
    #[schema(required)]
    error: Option<String>,
}

/// Keeps the newest items, within the limits of a response.
pub(super) struct ResponseBuilder<'a> {
    plan: &'a ValidatedConfig,
    route: &'a str,
    /// Oldest first, each with the bytes of its payloads.
    items: VecDeque<(PreviewItem, usize)>,
    windows: VecDeque<(PreviewItem, usize)>,
    payload_bytes: usize,
}

impl<'a> ResponseBuilder<'a> {
    pub(super) fn new(plan: &'a ValidatedConfig, route: &'a str) -> Self {
        Self {
            plan,
            route,
            items: VecDeque::new(),
            windows: VecDeque::new(),
            payload_bytes: 0,
        }
    }

    pub(super) fn add_events(&mut self, events: Vec<RoutedEvent>) {
        for RoutedEvent { sample, effects } in events {
            let is_window = matches!(sample.event.meta, DeliveryMetadata::Window(_));
            self.add_item(is_window, |builder| builder.build_item(&sample, &effects));
        }
    }

    /// For an event of which only the start was kept.
    pub(super) fn add_skipped_event(&mut self, sample: &SampleEvent, payload_bytes: usize) {
        self.add_item(false, |builder| PreviewItem {
            outcome: PreviewOutcome::Skipped,
            error: Some(format!(
                "only the start of this payload of {payload_bytes} bytes was kept; send it in `events`"
            )),
            ..builder.create_empty_item(sample, payload_bytes)
        });
    }

    pub(super) fn finish(self) -> PreviewList {
        let list_newest_first = |items: VecDeque<(PreviewItem, usize)>| {
            items.into_iter().rev().map(|it| it.0).collect()
        };
        PreviewList {
            items: list_newest_first(self.items),
            windows: list_newest_first(self.windows),
        }
    }

    fn add_item(&mut self, is_window: bool, build: impl FnOnce(&mut Self) -> PreviewItem) {
        let list = self.select_list(is_window);
        if list.len() == MAX_ITEMS {
            self.payload_bytes -= list.pop_front().map_or(0, |(_, bytes)| bytes);
        }
        let earlier_bytes = self.payload_bytes;
        let item = build(self);
        let item_bytes = self.payload_bytes - earlier_bytes;
        self.select_list(is_window).push_back((item, item_bytes));
    }

    fn select_list(&mut self, is_window: bool) -> &mut VecDeque<(PreviewItem, usize)> {
        match is_window {
            true => &mut self.windows,
            false => &mut self.items,
        }
    }

    fn create_empty_item(&self, sample: &SampleEvent, payload_bytes: usize) -> PreviewItem {
        let mut event = sample.event.clone();
        event.payload.truncate(MAX_EVENT_PAYLOAD_BYTES);
        let tapped = TappedEvent {
            input: self.plan.topology.inputs[sample.input].name.clone(),
            timestamp: sample.timestamp,
            event,
            payload_bytes,
        };
        PreviewItem {
            event: EventJson::from(&tapped),
            outcome: PreviewOutcome::Filtered,
            error: None,
            path: None,
            message: None,
            reply: None,
            messages: Vec::new(),
            message_count: 0,
        }
    }

    fn build_item(&mut self, sample: &SampleEvent, effects: &[Effect]) -> PreviewItem {
        let mut item = self.create_empty_item(sample, sample.event.payload.len());
        let mut is_aggregated = false;
        for effect in effects {
            match effect {
                Effect::Sent(sent) => self.add_message(&mut item, sent),
                Effect::Passed(message) => {
                    (item.message).get_or_insert_with(|| self.convert_message(message, None));
                }
                Effect::Aggregated => is_aggregated = true,
                Effect::Failed { origin, reason } => {
                    item.error
                        .get_or_insert_with(|| match origin == self.route {
                            true => reason.clone(),
                            false => format!("in `{origin}`: {reason}"),
                        });
                }
            }
        }
        item.outcome = match (&item.error, &item.message) {
            (Some(_), _) => PreviewOutcome::Failed,
            (None, Some(_)) => PreviewOutcome::Passed,
            (None, None) if is_aggregated => PreviewOutcome::Aggregated,
            (None, None) => PreviewOutcome::Filtered,
        };
        item
    }

    fn add_message(&mut self, item: &mut PreviewItem, sent: &SentMessage) {
        let wire = &sent.wire;
        let first = match sent.kind {
            MessageKind::Reply => &mut item.reply,
            _ => &mut item.message,
        };
        first.get_or_insert_with(|| self.convert_message(&wire.message, wire.id_header));
        let output = self.plan.find_output(&sent.destination);
        let output = output.filter(|_| item.path.is_none() && sent.kind == MessageKind::Output);
        if let Some(error) = &sent.error {
            (item.error).get_or_insert_with(|| format!("in `{}`: {error}", sent.destination));
        } else if output.is_some_and(|output| output.connector.capabilities().is_key_value) {
            item.path = Some(wire.message.topic.to_string());
        }
        item.message_count += 1;
        if item.messages.len() < MAX_MESSAGES_PER_ITEM {
            item.messages.push(SentMessageJson {
                destination: sent.destination.clone(),
                kind: sent.kind,
                message: self.convert_message(&wire.message, wire.id_header),
                url: wire.request.as_ref().map(|request| mask_url(&request.url)),
                method: wire.request.as_ref().map(|request| request.method.clone()),
                retain: wire.retain,
                priority: wire.message.priority,
                batch_topic: sent.batch_topic.as_ref().map(ToString::to_string),
                error: sent.error.clone(),
            });
        }
    }

    fn convert_message(&mut self, message: &Message, id_header: Option<&str>) -> MessageJson {
        let size = message.payload.len();
        let shown_bytes = match self.payload_bytes + size <= MAX_TOTAL_PAYLOAD_BYTES {
            true => size,
            false => size.min(TRUNCATED_PAYLOAD_BYTES),
        };
        self.payload_bytes += shown_bytes;
        let id_header = id_header.map(|name| (name, ID_PLACEHOLDER));
        let headers = message.headers.iter().chain(id_header).collect();
        MessageJson {
            topic: message.topic.to_string(),
            content: ContentJson::new(&headers, &message.payload[..shown_bytes], size),
        }
    }
}
