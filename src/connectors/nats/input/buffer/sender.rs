//! The sending side of the buffer: batching, blocking while it is full, and overflow.

use std::time::Instant;

use bytes::Bytes;
use parking_lot::MutexGuard;

use super::{
    Batch, BufferSender, EVENT_OVERHEAD_BYTES, Flood, MAX_BLOCK_DURATION, MAX_STUB_BYTES,
    OverflowPolicy, State, StatusMessage,
};
use crate::model::Event;

const MAX_BATCH_EVENTS: usize = 256;
const MAX_BATCH_BYTES: usize = 192 * 1024;

impl BufferSender {
    pub(crate) fn push(&self, mut event: Event, wire_bytes: usize) {
        let reply_bytes = event.reply_to.as_ref().map_or(0, |it| it.topic.len());
        let mut memory_bytes = event.size() + reply_bytes + EVENT_OVERHEAD_BYTES;
        let mut state = self.0.state.lock();
        if let Some(flood) = &mut state.flood {
            flood.bytes = flood.bytes.saturating_add(event.size());
        }
        let is_stub = !self.wait_for_capacity(&mut state, memory_bytes);
        if is_stub {
            memory_bytes = event.subject.len() + reply_bytes + EVENT_OVERHEAD_BYTES;
            if self.0.overflow == OverflowPolicy::Drop
                || state.stub_bytes + memory_bytes > MAX_STUB_BYTES
            {
                state.dropped_count += 1;
                // The receiver reads the count after each batch, so one more batch must follow.
                if state.batches.is_empty() {
                    self.open_batch(&mut state, false, 0);
                }
                return;
            }
            (event.payload, event.headers) = Default::default();
        } else if event.payload.len() <= self.0.max_bytes {
            // A slice would keep the whole read buffer alive.
            event.payload = Bytes::copy_from_slice(&event.payload);
        }
        *state.select_byte_counter(is_stub) += memory_bytes;
        let batch = self.open_batch(&mut state, is_stub, memory_bytes);
        batch.events.push(event);
        batch.memory_bytes += memory_bytes;
        batch.wire_bytes += wire_bytes;
    }

    pub(crate) fn push_status(&self, status: StatusMessage) {
        let mut state = self.0.state.lock();
        // Heartbeats are coalesced, or they would accumulate while a queue is full.
        let is_same = |old: &StatusMessage| old.code == status.code && old.reply == status.reply;
        match state.batches.back_mut().map(|batch| &mut batch.status) {
            Some(last) if last.as_ref().is_none_or(is_same) => *last = Some(status),
            _ => self.open_batch(&mut state, false, 0).status = Some(status),
        }
    }

    /// An empty buffer accepts a message of any size.
    fn wait_for_capacity(&self, state: &mut MutexGuard<'_, State>, memory_bytes: usize) -> bool {
        let fits =
            |state: &State| state.bytes == 0 || state.bytes + memory_bytes <= self.0.max_bytes;
        if fits(state) {
            return true;
        }
        let now = Instant::now();
        let (start_time, bytes) = state
            .get_flood_at(now)
            .map_or((now, 0), |it| (it.start_time, it.bytes));
        let deadline = match self.0.overflow {
            _ if bytes > self.0.max_burst_bytes => now,
            OverflowPolicy::Drop => start_time + MAX_BLOCK_DURATION,
            OverflowPolicy::Stub { ack_wait } => start_time + MAX_BLOCK_DURATION.min(ack_wait / 6),
        };
        let flood = |last_full| {
            Some(Flood {
                start_time,
                last_full,
                bytes,
            })
        };
        // The flood continues for the duration of the wait.
        state.flood = flood(deadline.max(now));
        // The receiver needs the socket to fetch the payloads of stubs.
        while now < deadline && !fits(state) && !state.is_closed && state.stub_bytes == 0 {
            if self
                .0
                .capacity_available
                .wait_until(state, deadline)
                .timed_out()
            {
                break;
            }
        }
        state.flood = flood(Instant::now());
        fits(state)
    }

    fn open_batch<'a>(
        &self,
        state: &'a mut State,
        is_stub: bool,
        memory_bytes: usize,
    ) -> &'a mut Batch {
        let is_open = |batch: &Batch| {
            batch.status.is_none()
                && batch.is_stub == is_stub
                && batch.events.len() < MAX_BATCH_EVENTS
                && batch.memory_bytes + memory_bytes <= MAX_BATCH_BYTES
        };
        if !state.batches.back().is_some_and(is_open) {
            state.batches.push_back(Batch {
                is_stub,
                ..Batch::default()
            });
            self.0.arrival.notify_one();
        }
        let last = state.batches.len() - 1;
        &mut state.batches[last]
    }
}
