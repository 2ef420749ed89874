//! The result of routing an event.

use bytes::Bytes;

use crate::model::{Message, ReplyTo};
use crate::route::aggregate::Sample;

/// An action that the runtime executes for an event.
#[derive(Debug, Clone, PartialEq)]
pub enum RouteAction {
    Store {
        output: usize,
        message: Message,
        /// The payload may contain the event's timestamp, as formatted by the gateway.
        has_embedded_timestamp: bool,
    },
    /// For a window of `route`.
    Aggregate { route: usize, sample: Box<Sample> },
    /// Live data for a listener, or a command.
    Send {
        input: usize,
        message: Message,
        /// The reply address for a command's result, on the event's own input.
        reply_to: Option<ReplyTo>,
    },
    /// To be sent through the event's own input, once the event is durable.
    Reply { to: ReplyTo, payload: Bytes },
    /// This route, and those chained after it, produced nothing for the event or for some elements.
    Failed {
        route: usize,
        reason: String,
        /// Identifies the elements of a split that failed. Empty if the whole event did.
        element_keys: Vec<u64>,
    },
}
