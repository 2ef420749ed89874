//! The receive buffer: a channel from the socket's thread to the input, bounded in bytes.
//!
//! A stub is a JetStream delivery without its payload and headers, which are fetched again later. A
//! flood is a period in which the buffer is repeatedly full.

mod sender;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use tokio::sync::Notify;

use crate::model::Event;

/// The size of the struct, and the allocator's overhead for its fields.
pub(crate) const EVENT_OVERHEAD_BYTES: usize = size_of::<Event>() + 96;
/// How long a full buffer may block the socket, while the server holds the burst. After ten seconds
/// the server would disconnect and discard an unknown number of messages.
const MAX_BLOCK_DURATION: Duration = Duration::from_secs(5);

/// A flood ends when the buffer has not been full for this long.
const FLOOD_IDLE_TIMEOUT: Duration = Duration::from_millis(500);
/// Capacity for the stubs of the default window of 1,000 unacknowledged messages.
pub(crate) const MAX_STUB_BYTES: usize = 640 * 1024;

/// What happens to a message that still does not fit after the wait.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OverflowPolicy {
    Drop,
    /// Keep a stub. The socket is blocked for much less than `ack_wait`, because no in-progress
    /// acknowledgement can be sent meanwhile.
    Stub {
        ack_wait: Duration,
    },
}

#[derive(Default)]
pub(super) struct Batch {
    pub events: Vec<Event>,
    /// The events are stubs.
    pub is_stub: bool,
    /// Their size as the server counts it.
    pub wire_bytes: usize,
    /// A JetStream status message that followed the events.
    pub status: Option<StatusMessage>,
    pub memory_bytes: usize,
}

pub(super) struct StatusMessage {
    pub code: u16,
    pub description: String,
    pub subject: String,
    /// The reply subject of a flow control request.
    pub reply: Option<String>,
}

/// Drop it before the subscriptions that fill it, to unblock the socket's thread.
pub(super) struct BufferReceiver(Arc<Shared>);

/// Used on the socket's thread.
#[derive(Clone)]
pub(super) struct BufferSender(Arc<Shared>);

struct Shared {
    max_bytes: usize,
    overflow: OverflowPolicy,
    max_burst_bytes: usize,
    state: Mutex<State>,
    capacity_available: Condvar,
    arrival: Notify,
}

#[derive(Default)]
struct State {
    batches: VecDeque<Batch>,
    /// These two include the batch that the receiver is processing.
    bytes: usize,
    stub_bytes: usize,
    current_batch: (usize, bool),
    dropped_count: u64,
    flood: Option<Flood>,
    is_closed: bool,
}

#[derive(Clone, Copy)]
struct Flood {
    /// When the buffer was first and last found full.
    start_time: Instant,
    last_full: Instant,
    bytes: usize,
}

impl BufferReceiver {
    pub(super) fn new(max_bytes: usize, overflow: OverflowPolicy, max_burst_bytes: usize) -> Self {
        Self(Arc::new(Shared {
            max_burst_bytes,
            max_bytes,
            overflow,
            state: Mutex::default(),
            capacity_available: Condvar::new(),
            arrival: Notify::new(),
        }))
    }

    pub(crate) fn create_sender(&self) -> BufferSender {
        BufferSender(self.0.clone())
    }

    /// Cancel safe.
    pub(crate) async fn receive_batch(&self) -> Batch {
        loop {
            if let Some(batch) = self.try_receive_batch() {
                return batch;
            }
            self.0.arrival.notified().await;
        }
    }

    /// Also releases the capacity of the previous batch.
    pub(crate) fn try_receive_batch(&self) -> Option<Batch> {
        let mut state = self.0.state.lock();
        let batch = state.batches.pop_front();
        let taken = batch
            .as_ref()
            .map(|batch| (batch.memory_bytes, batch.is_stub));
        let (memory_bytes, is_stub) =
            std::mem::replace(&mut state.current_batch, taken.unwrap_or_default());
        *state.select_byte_counter(is_stub) -= memory_bytes;
        self.0.capacity_available.notify_one();
        batch
    }

    /// Returns the number of messages dropped since the last call.
    pub(crate) fn take_dropped_count(&self) -> u64 {
        std::mem::take(&mut self.0.state.lock().dropped_count)
    }

    /// Returns how long the receiver may wait for something else before it risks drops.
    pub(crate) fn get_remaining_wait(&self) -> Duration {
        let half = MAX_BLOCK_DURATION / 2;
        match self.0.state.lock().get_flood_at(Instant::now()) {
            Some(flood) if flood.bytes > self.0.max_burst_bytes => Duration::ZERO,
            Some(flood) => half.saturating_sub(flood.start_time.elapsed()),
            None => half,
        }
    }

    /// Applies `mapper` to every buffered event.
    pub(crate) fn map_buffered_events<T>(&self, mapper: impl FnMut(&Event) -> Option<T>) -> Vec<T> {
        let state = self.0.state.lock();
        let events = state.batches.iter().flat_map(|batch| &batch.events);
        events.filter_map(mapper).collect()
    }

    /// Unblocks the socket's thread. From then on, a message that does not fit overflows
    /// immediately.
    pub(crate) fn close(&self) {
        self.0.state.lock().is_closed = true;
        self.0.capacity_available.notify_one();
    }
}

impl Drop for BufferReceiver {
    fn drop(&mut self) {
        self.close();
    }
}

impl State {
    fn get_flood_at(&self, now: Instant) -> Option<Flood> {
        self.flood
            .filter(|it| now < it.last_full + FLOOD_IDLE_TIMEOUT)
    }

    fn select_byte_counter(&mut self, is_stub: bool) -> &mut usize {
        if is_stub {
            &mut self.stub_bytes
        } else {
            &mut self.bytes
        }
    }
}
