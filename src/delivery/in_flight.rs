//! The attempts that await a response on one connection, and when to stop waiting for them.
//!
//! A destination that throttles by discarding messages stays responsive. An attempt counts as
//! discarded once the destination has answered something that was sent after it: a later record,
//! or a ping that goes out when responses stop.

use std::collections::VecDeque;
use std::time::Duration;

use bytestring::ByteString;
use tokio::time::Instant;

use super::policy::Attempt;
use crate::connector::Ticket;

/// Added to twice the latency before responses count as having stopped.
const MIN_STALL: Duration = Duration::from_secs(1);
/// Added to the latency for responses that a pong has overtaken.
const MIN_PONG_GRACE: Duration = Duration::from_millis(500);

pub(super) struct Entry {
    pub attempt: Attempt,
    pub topic: ByteString,
    pub is_gap_event: bool,
}

#[derive(Clone, Copy)]
struct Ping {
    /// The attempts under this ticket were sent before the ping.
    next_ticket: Ticket,
    answered_at: Option<Instant>,
}

#[derive(Default)]
pub(super) struct InFlight {
    /// By ticket; `None` once answered. The first is never `None`.
    entries: VecDeque<Option<Entry>>,
    first_ticket: Ticket,
    count: usize,
    bytes: usize,
    /// The time of the last response, or of the first send after an idle period.
    progress_at: Option<Instant>,
    last_delivery: Option<(Ticket, Instant)>,
    ping: Option<Ping>,
    /// The pings since the last delivery. Each lengthens the wait, in case responses are only late.
    ping_count: u32,
}

impl InFlight {
    pub(super) fn is_empty(&self) -> bool {
        self.count == 0
    }

    /// The number of attempts, and their bytes.
    pub(crate) fn get_load(&self) -> (usize, usize) {
        (self.count, self.bytes)
    }

    pub(crate) fn get_oldest(&self) -> Option<&Entry> {
        self.entries.front()?.as_ref()
    }

    pub(crate) fn get_silence(&self, now: Instant) -> Duration {
        self.progress_at.map_or_default(|at| now - at)
    }

    pub(crate) fn has_pong(&self) -> bool {
        self.ping.is_some_and(|ping| ping.answered_at.is_some())
    }

    /// Tickets must be consecutive.
    pub(super) fn insert(&mut self, entry: Entry) {
        if self.is_empty() {
            self.first_ticket = entry.attempt.ticket;
            self.progress_at = Some(entry.attempt.sent_at);
        }
        self.count += 1;
        self.bytes += entry.attempt.bytes;
        self.entries.push_back(Some(entry));
    }

    pub(super) fn remove(
        &mut self,
        ticket: Ticket,
        is_delivered: bool,
        now: Instant,
    ) -> Option<Entry> {
        let index = usize::try_from(ticket.checked_sub(self.first_ticket)?).ok()?;
        let entry = self.entries.get_mut(index)?.take()?;
        while self.entries.pop_front_if(|slot| slot.is_none()).is_some() {
            self.first_ticket += 1;
        }
        self.count -= 1;
        self.bytes -= entry.attempt.bytes;
        (self.progress_at, self.ping) = (Some(now), None);
        if is_delivered {
            let latest = self.last_delivery.map_or(ticket, |(it, _)| it.max(ticket));
            (self.last_delivery, self.ping_count) = (Some((latest, now)), 0);
        }
        Some(entry)
    }

    /// Returns whether to send a ping now.
    pub(crate) fn start_ping(
        &mut self,
        latency: Duration,
        timeout: Duration,
        now: Instant,
    ) -> bool {
        let stall = (MIN_STALL + latency * 2).min(timeout / 2);
        let is_due = self.ping.is_none() && self.get_silence(now) >= stall;
        if is_due {
            self.ping_count = self.ping_count.saturating_add(1);
            self.ping = Some(Ping {
                next_ticket: self.first_ticket + self.entries.len() as u64,
                answered_at: None,
            });
        }
        is_due
    }

    pub(crate) fn record_pong(&mut self, now: Instant) {
        if let Some(ping) = &mut self.ping {
            ping.answered_at.get_or_insert(now);
        }
    }

    /// The tickets that the destination has discarded. A destination that has delivered nothing
    /// within `timeout` is not throttling, and is left to the timeout.
    pub(crate) fn list_discarded(
        &self,
        latency: Duration,
        timeout: Duration,
        now: Instant,
    ) -> Vec<Ticket> {
        let Some((delivered_ticket, delivered_at)) = self.last_delivery else {
            return Vec::new();
        };
        let grace = MIN_PONG_GRACE * (1 << (2 * self.ping_count.clamp(1, 5) - 2)) + latency;
        let pinged_ticket = self
            .ping
            .filter(|_| now < delivered_at + timeout)
            .filter(|ping| ping.answered_at.is_some_and(|at| now >= at + grace))
            .map_or(0, |ping| ping.next_ticket);
        let attempts = self.entries.iter().flatten().map(|entry| &entry.attempt);
        attempts
            .take_while(|attempt| {
                let is_overtaken = attempt.ticket < delivered_ticket
                    && now >= attempt.sent_at + MIN_STALL + latency;
                is_overtaken || attempt.ticket < pinged_ticket
            })
            .map(|attempt| attempt.ticket)
            .collect()
    }
}
