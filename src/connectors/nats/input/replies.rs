//! Publishes the replies of routes, and limits the requests that are waiting for one.
//!
//! A full receive buffer blocks the socket's thread, which then writes nothing. So during a burst
//! the replies use a second connection, and requests wait for them as long as the buffer allows.

use std::cell::Cell;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};

use crate::connector::{
    ConnectorError, DirectMessage, DirectReceiver, MAX_DIRECT_QUEUE_BYTES, StatusReporter,
};
use crate::connectors::nats::client::{Action, Client};
use crate::connectors::nats::convert;
use crate::model::{DropReason, Event};

/// The bytes of replies that may be queued before a round trip to the server.
pub(crate) const MAX_UNCONFIRMED_BYTES: usize = 256 * 1024;
/// A reply is estimated to be as large as its request, within these limits. The maximum keeps the
/// requests that are retained as recent events from exhausting the window.
const MIN_REPLY_BYTES: usize = 128;
const MAX_REPLY_BYTES: usize = MAX_DIRECT_QUEUE_BYTES / 32;

/// Capacity of the reply channel, reserved for requests that are being committed.
pub(super) struct ReplyWindow {
    capacity: Arc<Semaphore>,
    exhausted: Notify,
    /// The last wait timed out, as it does behind commands to a slow bus.
    has_timed_out: Cell<bool>,
}

/// A reply subject. It holds its reservation until the reply is sent or the request is dropped.
struct ReplyReservation {
    subject: Bytes,
    _permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for ReplyReservation {
    fn as_ref(&self) -> &[u8] {
        &self.subject
    }
}

impl ReplyWindow {
    pub(super) fn new() -> Self {
        Self {
            capacity: Arc::new(Semaphore::new(MAX_DIRECT_QUEUE_BYTES)),
            exhausted: Notify::new(),
            has_timed_out: Cell::new(false),
        }
    }

    /// Sets the correlation of each request to its reservation. If `get_timeout` elapses first, the
    /// requests proceed without one, because losing replies is better than losing events.
    pub(crate) async fn reserve_for_requests(
        &self,
        events: &mut [Event],
        get_timeout: impl FnOnce() -> Duration,
    ) {
        let required_bytes = events.iter().map(estimate_reply_bytes).sum::<usize>();
        if required_bytes == 0 {
            return;
        }
        let mut permit = self
            .reserve(
                required_bytes.min(MAX_DIRECT_QUEUE_BYTES) as u32,
                get_timeout,
            )
            .await;
        for event in events {
            let byte_count = estimate_reply_bytes(event);
            if let Some(requester) = &mut event.reply_to {
                requester.correlation = Some(Bytes::from_owner(ReplyReservation {
                    subject: requester.topic.as_bytes().clone(),
                    _permit: permit.as_mut().and_then(|permit| permit.split(byte_count)),
                }));
            }
        }
    }

    /// Makes every later reservation fail immediately.
    pub(crate) fn close(&self) {
        self.capacity.close();
    }

    async fn reserve(
        &self,
        bytes: u32,
        get_timeout: impl FnOnce() -> Duration,
    ) -> Option<OwnedSemaphorePermit> {
        let mut permit = self.capacity.clone().try_acquire_many_owned(bytes).ok();
        if permit.is_none() && !self.has_timed_out.get() {
            self.exhausted.notify_one();
            let waiting = self.capacity.clone().acquire_many_owned(bytes);
            let waited = tokio::time::timeout(get_timeout(), waiting).await;
            permit = waited.ok().and_then(Result::ok);
        }
        self.has_timed_out.set(permit.is_none());
        permit
    }
}

fn estimate_reply_bytes(event: &Event) -> usize {
    event.reply_to.as_ref().map_or(0, |requester| {
        let payload = event.payload.len().clamp(MIN_REPLY_BYTES, MAX_REPLY_BYTES);
        size_of::<DirectMessage>() + 2 * requester.topic.len() + payload
    })
}

pub(super) struct ReplyPublisher<'a> {
    client: &'a Client,
    /// Opened at the first burst, and kept for as long as `client`.
    second_client: Option<Client>,
    queue: ReplyQueue<'a>,
}

struct ReplyQueue<'a> {
    inbox: DirectReceiver,
    reporter: &'a StatusReporter,
    /// Received from the channel, and not yet queued on a connection.
    current: Option<DirectMessage>,
    unconfirmed_bytes: usize,
}

impl<'a> ReplyPublisher<'a> {
    pub(super) fn new(
        client: &'a Client,
        inbox: DirectReceiver,
        reporter: &'a StatusReporter,
    ) -> Self {
        Self {
            client,
            second_client: None,
            queue: ReplyQueue {
                inbox,
                reporter,
                current: None,
                unconfirmed_bytes: 0,
            },
        }
    }

    /// Sends until the input's own connection fails. Cancel safe.
    pub(crate) async fn send_replies(&mut self) -> Result<!, ConnectorError> {
        self.queue.send_all(self.client).await
    }

    /// As `send_replies`, but switches to a second connection when `window` is exhausted.
    pub(crate) async fn send_with_second_connection(
        &mut self,
        window: &ReplyWindow,
    ) -> Result<!, ConnectorError> {
        loop {
            tokio::select! {
                result = self.send_replies() => return result,
                () = window.exhausted.notified() => {}
            }
            match self.open_second_client().await {
                Ok(second) => {
                    let Err(error) = self.queue.send_all(self.second_client.insert(second)).await;
                    self.queue.reporter.report_error(error);
                    self.second_client = None;
                }
                Err(error) => {
                    let warning =
                        "a burst of requests may lose replies without a second connection";
                    self.queue
                        .reporter
                        .report_error(format!("{warning}: {error}"));
                    window.close();
                    return self.send_replies().await;
                }
            }
        }
    }

    /// Tests the connection with one reply, because `allow_responses` permits a reply only on the
    /// connection that received the request.
    async fn open_second_client(&mut self) -> Result<Client, ConnectorError> {
        let second = self.client.open_second_connection().await?;
        let (reporter, mut violations) = (self.queue.reporter, second.watch_violations());
        let direct_message = self.queue.wait_for_reply().await;
        publish_reply(&second, direct_message, reporter).await?;
        second
            .flush_with_timeout(direct_message.message.size())
            .await?;
        if let Some(violation) = violations.try_receive_matching(|it| {
            it.matches_subject(Action::Publish, &direct_message.message.topic)
        }) {
            return Err(violation.into());
        }
        self.queue.current = None;
        Ok(second)
    }

    /// Sends replies until none arrives within `idle_timeout`, and waits until the server has read
    /// them.
    pub(super) async fn finish(mut self, idle_timeout: Duration) -> Result<(), ConnectorError> {
        while tokio::time::timeout(idle_timeout, self.queue.wait_for_reply())
            .await
            .is_ok()
        {
            self.queue.send_next(self.client).await?;
        }
        if let Some(second) = &self.second_client {
            second
                .flush_with_timeout(self.queue.unconfirmed_bytes)
                .await?;
        }
        self.client.flush_with_timeout(0).await
    }
}

impl ReplyQueue<'_> {
    async fn wait_for_reply(&mut self) -> &DirectMessage {
        let direct_message = match self.current.take() {
            Some(direct_message) => direct_message,
            None => self.inbox.recv().await,
        };
        self.current.insert(direct_message)
    }

    async fn send_next(&mut self, client: &Client) -> Result<(), ConnectorError> {
        let reporter = self.reporter;
        let direct_message = self.wait_for_reply().await;
        publish_reply(client, direct_message, reporter).await?;
        self.unconfirmed_bytes += direct_message.message.size();
        self.current = None;
        if self.unconfirmed_bytes >= MAX_UNCONFIRMED_BYTES {
            client
                .flush_with_timeout(std::mem::take(&mut self.unconfirmed_bytes))
                .await?;
        }
        Ok(())
    }

    async fn send_all(&mut self, client: &Client) -> Result<!, ConnectorError> {
        loop {
            self.send_next(client).await?;
        }
    }
}

impl Drop for ReplyQueue<'_> {
    fn drop(&mut self) {
        if self.current.is_some() {
            self.reporter.record_dropped_events(
                DropReason::Undeliverable,
                1,
                "the input lost its connection",
            );
        }
    }
}

async fn publish_reply(
    client: &Client,
    direct_message: &DirectMessage,
    reporter: &StatusReporter,
) -> Result<(), ConnectorError> {
    let topic = &direct_message.message.topic;
    // A request's own reply subject is also its correlation, and must not be normalized.
    let subject = if direct_message.correlation.as_ref() == Some(topic.as_bytes()) {
        Ok((&**topic).into())
    } else {
        convert::convert_to_subject(topic)
    };
    let sent = match subject {
        Ok(subject) => {
            client
                .publish(convert::build_outbound_message(
                    subject,
                    &direct_message.message,
                ))
                .await?
        }
        Err(reason) => Err(reason),
    };
    if let Err(reason) = sent {
        reporter.record_dropped_events(
            DropReason::Undeliverable,
            1,
            format!("cannot publish a reply: {reason}"),
        );
    }
    Ok(())
}
