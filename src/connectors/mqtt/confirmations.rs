//! Confirms QoS 0 publishes with pings, which a broker answers after it has read what precedes them.

use std::collections::VecDeque;

use super::session::Session;
use crate::connector::Ticket;

#[derive(Default)]
pub(super) struct Confirmations {
    /// The number of each ping, and the last ticket that it follows.
    pending: VecDeque<(u64, Ticket)>,
    /// The last ticket and the bytes that no ping follows yet.
    unconfirmed: Option<(Ticket, usize)>,
}

impl Confirmations {
    /// Returns the bytes that no ping follows yet.
    pub(super) fn record_publish(&mut self, ticket: Ticket, bytes: usize) -> usize {
        let bytes = self.unconfirmed.map_or(0, |(_, bytes)| bytes) + bytes;
        self.unconfirmed = Some((ticket, bytes));
        bytes
    }

    /// Sends a ping, unless one already follows the last publish.
    pub(super) fn request(&mut self, session: &mut Session) {
        if let Some((ticket, _)) = self.unconfirmed.take() {
            session.send_ping();
            self.pending.push_back((session.ping_count, ticket));
        }
    }

    /// The last ticket of the oldest group, if the broker has confirmed it.
    pub(super) fn pop_confirmed(&mut self, session: &Session) -> Option<Ticket> {
        let confirmed = (self.pending).pop_front_if(|(ping, _)| *ping <= session.pong_count);
        confirmed.map(|(_, ticket)| ticket)
    }
}
