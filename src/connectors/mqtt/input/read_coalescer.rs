//! Read coalescing: pauses between reads, so that a fast stream accumulates in the socket.
//!
//! Mosquitto writes each message separately. Reading them as they arrive would commit a few at a
//! time, and a commit costs far more than a message. A broker with a small in-flight window sends
//! nothing during a pause, so pauses that yield few messages are retried with exponential backoff.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use tokio::time::{Instant, Sleep};

use crate::connectors::mqtt::framed::READ_BYTES;
use crate::model::Message;

const PAUSE_DURATION: Duration = Duration::from_millis(3);
/// Above the common in-flight windows of 20 and 32.
const MIN_MESSAGES_PER_PAUSE: usize = 48;
const MAX_BACKOFF: Duration = Duration::from_millis(100);
/// The minimum size of a PUBLISH packet's framing.
const FRAMING_BYTES: usize = 4;

pub(super) struct ReadCoalescer {
    pause: Option<Pin<Box<Sleep>>>,
    /// Whether the last read followed a pause.
    is_after_pause: bool,
    last_read: Option<Instant>,
    next_attempt: Instant,
    backoff: Duration,
    /// The number of messages in the last read.
    message_count: usize,
    byte_count: usize,
}

impl ReadCoalescer {
    pub(super) fn new() -> Self {
        Self {
            pause: None,
            is_after_pause: false,
            last_read: None,
            next_attempt: Instant::now(),
            backoff: Duration::ZERO,
            message_count: 0,
            byte_count: 0,
        }
    }

    pub(super) fn record_message(&mut self, message: &Message) {
        self.message_count += 1;
        self.byte_count += message.size() + FRAMING_BYTES;
    }

    /// Call after each read.
    pub(crate) fn finish_read(&mut self) {
        let message_count = std::mem::take(&mut self.message_count);
        let has_more_data = std::mem::take(&mut self.byte_count) >= READ_BYTES / 2;
        if message_count == 0 {
            return;
        }
        let now = Instant::now();
        let is_fast = self.is_after_pause
            || self
                .last_read
                .is_some_and(|last| now < last + PAUSE_DURATION);
        if self.is_after_pause && (message_count >= MIN_MESSAGES_PER_PAUSE || has_more_data) {
            self.backoff = Duration::ZERO;
        } else if self.is_after_pause {
            self.next_attempt = now + self.backoff;
            self.backoff = (2 * self.backoff).clamp(PAUSE_DURATION, MAX_BACKOFF);
        }
        self.last_read = Some(now);
        self.is_after_pause = is_fast && !has_more_data && now >= self.next_attempt;
        self.pause = self
            .is_after_pause
            .then(|| Box::pin(tokio::time::sleep(PAUSE_DURATION)));
    }

    pub(crate) fn may_read(&mut self, cx: &mut Context<'_>) -> bool {
        self.pause
            .take_if(|pause| pause.as_mut().poll(cx) == Poll::Ready(()));
        self.pause.is_none()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns whether a pause follows a read of `message_count` messages, and waits for it to end.
    async fn is_read_followed_by_pause(
        coalescer: &mut ReadCoalescer,
        message_count: usize,
    ) -> bool {
        (0..message_count).for_each(|_| coalescer.record_message(&Message::new("t", vec![0; 100])));
        coalescer.finish_read();
        let mut cx = Context::from_waker(std::task::Waker::noop());
        let paused = !coalescer.may_read(&mut cx);
        if paused {
            tokio::time::sleep(2 * PAUSE_DURATION).await;
        }
        assert!(coalescer.may_read(&mut cx));
        paused
    }

    #[tokio::test(start_paused = true)]
    async fn only_a_fast_stream_of_small_reads_is_coalesced() {
        let coalescer = &mut ReadCoalescer::new();
        assert!(
            !is_read_followed_by_pause(coalescer, 1).await,
            "a single message"
        );
        assert!(
            !is_read_followed_by_pause(coalescer, 600).await,
            "a backlog"
        );
        assert!(
            is_read_followed_by_pause(coalescer, 2).await,
            "a trial pause"
        );
        assert!(
            is_read_followed_by_pause(coalescer, 100).await,
            "a fast stream"
        );
        assert!(
            is_read_followed_by_pause(coalescer, 20).await,
            "one pause with few messages"
        );
        assert!(
            !is_read_followed_by_pause(coalescer, 20).await,
            "a small window"
        );
        assert!(
            !is_read_followed_by_pause(coalescer, 20).await,
            "during the backoff"
        );
        tokio::time::sleep(MAX_BACKOFF).await;
        assert!(
            !is_read_followed_by_pause(coalescer, 20).await,
            "the first read after an idle period"
        );
        assert!(
            is_read_followed_by_pause(coalescer, 20).await,
            "another trial pause"
        );
    }
}
