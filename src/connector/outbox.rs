//! The interface between the delivery engine and one connection of an output.

use std::future::poll_fn;
use std::task::{Context, Poll};
use std::time::Duration;

use super::{ConnectorError, LookaheadCursor};
use crate::model::Record;

/// Identifies one attempt to send a record. Tickets are consecutive on a connection.
pub type Ticket = u64;

/// What the engine asks of the connection.
#[derive(Debug)]
pub enum Request {
    /// Send the record, and call [`Outbox::respond`] when the destination has answered.
    Send(Ticket, Record),
    /// Call [`Outbox::record_pong`] once the destination has read everything sent so far. A
    /// connector whose destination cannot skip a response ignores this.
    Ping,
    /// No response for the ticket is expected any more; free what is held for it.
    Abandon(Ticket),
    /// Nothing is in flight. Close the connection and return `Ok`.
    Close,
}

/// A connector's classification of the destination's response to one record.
#[derive(Debug, Clone)]
pub enum Response {
    /// The destination has the record.
    Delivered,
    /// The destination has a batch except for these records, which it will never accept. Each has
    /// its index in the batch and the reason.
    PartiallyDelivered(Vec<(u32, String)>),
    /// The destination asks for a lower rate, or has no free capacity at the moment.
    Throttled(ConnectorError),
    /// The record breaks a rule of the protocol or a limit that the destination announced.
    Invalid(String),
    /// The destination refused the record. It may be refusing every record.
    Rejected(ConnectorError),
    /// The destination failed, or refused the request for a reason other than the record.
    Unavailable(ConnectorError),
}

/// A sign that delivered records did not reach their consumer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ReplayCause {
    /// A connection has ended.
    Reconnect,
    /// The consumer has reported a loss. It may be overloaded.
    Request,
}

/// The engine owns the window, pacing, timeouts, retries and dead letters. A connector sends what
/// it is given, and sets no timeout on a response.
pub trait Outbox {
    /// Call once the connection is ready, with the number of records that it may have in flight.
    fn set_connected(&self, max_in_flight: usize);

    /// Without `has_capacity`, as when the write buffer is full, it yields no [`Request::Send`].
    fn poll_request(&self, cx: &mut Context<'_>, has_capacity: bool) -> Poll<Request>;

    /// Responses may come in any order. One for an unknown ticket is ignored.
    fn respond(&self, ticket: Ticket, response: Response);

    fn record_pong(&self);

    /// For a protocol that confirms records in groups: the group size that keeps the link busy.
    fn get_group_bytes(&self) -> usize;

    /// The longest time for which the upload of one record has kept this output's link silent.
    /// A keep-alive check that is outside the engine's control must allow for it.
    fn get_longest_upload(&self) -> Duration;

    /// For an output that encodes records: replaces the size of the record that was just
    /// requested, in `bytes_sent` and for `rate_limit`.
    fn record_encoded_size(&self, record_bytes: usize, encoded_bytes: usize);

    /// Queues the records again that were delivered within `OutputCapabilities::replay_window`.
    /// The engine bounds and paces the replay.
    fn start_replay(&self, cause: ReplayCause);

    /// Visits the queued records after `cursor`, without sending them. It blocks for a few seconds
    /// at most, and so skips the middle of a long backlog.
    fn read_ahead(&self, cursor: &mut LookaheadCursor, visit: &mut dyn FnMut(&Record));
}

impl dyn Outbox + '_ {
    /// Safe to cancel.
    pub async fn next_request(&self, has_capacity: bool) -> Request {
        poll_fn(|cx| self.poll_request(cx, has_capacity)).await
    }

    /// A request if one is ready now, for filling a write buffer.
    pub fn try_next_request(&self, has_capacity: bool) -> Option<Request> {
        futures_util::FutureExt::now_or_never(self.next_request(has_capacity))
    }

    /// For a connector that has no use for pings. `None` means [`Request::Close`]. Safe to cancel.
    pub async fn next_record(&self) -> Option<(Ticket, Record)> {
        loop {
            match self.next_request(true).await {
                Request::Send(ticket, record) => return Some((ticket, record)),
                Request::Close => return None,
                Request::Ping | Request::Abandon(_) => {}
            }
        }
    }
}
