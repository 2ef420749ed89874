//! The free capacity of streams that discard new messages when they are full.
//!
//! Such a stream can reject one message and accept the next, once a reader has freed space. To keep
//! order, the output has no more in flight than is certain to fit.

use std::collections::BTreeMap;

use async_nats::jetstream::stream::DiscardPolicy;
use parking_lot::Mutex;

use crate::connectors::nats::api::{ApiError, StreamInfo};
use crate::connectors::nats::client::Client;

/// The bytes that a stream stores with each message, including its id.
const OVERHEAD_BYTES: usize = 256;
const MAX_STREAM_COUNT: usize = 64;

/// The streams that have responded, and whether each has such a limit. It outlives connections,
/// because querying again would cost each connection two round trips.
#[derive(Default)]
pub(super) struct KnownStreams(Mutex<BTreeMap<String, bool>>);

pub(super) struct StreamCapacity<'a> {
    known: &'a KnownStreams,
    /// Streams that have responded and have not been queried.
    unqueried: Vec<String>,
    /// The messages and bytes that may be sent before the next query. `None` is no limit.
    free: Option<(i64, i64)>,
}

impl<'a> StreamCapacity<'a> {
    pub(super) fn new(known: &'a KnownStreams) -> Self {
        let streams = known.0.lock();
        let is_limited = streams.is_empty() || streams.values().any(|is_limited| *is_limited);
        Self {
            known,
            unqueried: Vec::new(),
            free: is_limited.then_some((0, 0)),
        }
    }

    /// Returns whether a message of `size` bytes may be sent while others are in flight.
    pub(crate) fn reserve(&mut self, size: usize) -> bool {
        let Some((messages, bytes)) = &mut self.free else {
            return true;
        };
        *messages -= 1;
        *bytes -= (size + OVERHEAD_BYTES) as i64;
        *messages >= 0 && *bytes >= 0
    }

    /// `is_full` means that the stream rejected a message for lack of space, so its limits may have
    /// changed.
    pub(super) fn record_response(&mut self, stream: &str, is_full: bool) {
        let known = self.known.0.lock();
        let is_new = match known.get(stream) {
            Some(is_limited) => is_full && !is_limited,
            None => known.len() + self.unqueried.len() < MAX_STREAM_COUNT,
        };
        if is_new && !self.unqueried.iter().any(|name| name == stream) {
            self.unqueried.push(stream.to_owned());
            self.free = Some((0, 0));
        }
    }

    pub(crate) fn has_unqueried_stream(&self) -> bool {
        !self.unqueried.is_empty()
    }

    /// Call with nothing in flight. No limit applies to a stream that permissions forbid querying.
    pub(super) async fn refresh(&mut self, client: &Client) {
        let mut limited = self.known.0.lock().clone();
        limited.retain(|_, is_limited| *is_limited);
        limited.extend(self.unqueried.drain(..).map(|stream| (stream, false)));
        self.free = None;
        for (stream, was_limited) in limited {
            let free = match client.fetch_stream_info(&stream).await {
                Ok(info) => get_free_capacity(&info),
                Err(ApiError::StreamNotFound { .. }) => None,
                Err(_) => was_limited.then_some((0, 0)),
            };
            self.known.0.lock().insert(stream, free.is_some());
            let both = self.free.into_iter().chain(free);
            self.free = both.reduce(|a, b| (a.0.min(b.0), a.1.min(b.1)));
        }
        if self.known.0.lock().is_empty() {
            self.free = Some((0, 0));
        }
    }
}

/// Returns half of the free messages and bytes, because other clients may be publishing too.
fn get_free_capacity(StreamInfo { config, state, .. }: &StreamInfo) -> Option<(i64, i64)> {
    if config.discard_new_per_subject {
        return Some((0, 0));
    }
    let half = |limit: i64, used: u64| (limit > 0).then(|| limit.saturating_sub_unsigned(used) / 2);
    let messages = half(config.max_messages, state.messages);
    let bytes = half(config.max_bytes, state.bytes);
    (config.discard == DiscardPolicy::New && messages.or(bytes).is_some())
        .then(|| (messages.unwrap_or(i64::MAX), bytes.unwrap_or(i64::MAX)))
}

/// Whether `size` exceeds the stream's `max_bytes`. The server's error is the same as for a stream
/// that is temporarily full.
pub(crate) async fn exceeds_stream(client: &Client, stream: &str, size: usize) -> bool {
    let info = client.fetch_stream_info(stream).await;
    info.is_ok_and(|info| (1..(size + OVERHEAD_BYTES) as i64).contains(&info.config.max_bytes))
}
