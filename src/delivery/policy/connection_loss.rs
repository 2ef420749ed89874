//! What the end of a connection says about the link, the rate and the records in flight.

use std::time::Duration;

use tokio::time::Instant;

use super::investigation::Evidence;
use super::pacer::Signal;
use super::{Attempt, Disposition, Failure, MIN_PAUSE, Policy};
use crate::connector::{ConnectorError, ConnectorErrorKind};

/// After a disconnect with no delivery, records go one at a time for at most this long.
const SINGLE_SEND_TIME: Duration = Duration::from_secs(2);
/// A shorter wait for a response says nothing about the throughput.
const MIN_STALL: Duration = Duration::from_secs(1);
/// Limits how often a link that resets can cost a handshake with no delay.
const MIN_STABLE_AGE: Duration = Duration::from_secs(10);
const MAX_CONNECTION_AGE_WAIT: Duration = Duration::from_secs(60);
/// A throttling destination also disconnects on batches, and smaller ones would make that worse.
const DISCONNECTS_BEFORE_SPLIT: u32 = 3;

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum LossCause {
    /// The destination or the link closed the connection.
    Disconnect,
    /// The engine gave up waiting for a response.
    Timeout,
    /// A failed login or a local error, in which no record has a part.
    Other,
}

pub(crate) struct ConnectionLoss {
    pub cause: LossCause,
    pub error: ConnectorError,
    /// The oldest attempt that awaited a response.
    pub oldest: Attempt,
    pub in_flight_count: usize,
    pub in_flight_bytes: usize,
    /// How long no response had come.
    pub silence: Duration,
    /// The topic of `oldest`.
    pub topic: String,
}

impl Policy {
    /// The connection closed with nothing in flight, which throttling does not explain.
    pub(crate) fn record_idle_disconnect(&mut self) {
        self.pacer.reset_interruptions();
        self.min_connection_age = Duration::ZERO;
    }

    /// Whether the next connection should be made at once: a poison record closed the last one, or
    /// a probe must follow its suspect closely.
    pub(crate) fn should_reconnect_now(&mut self, now: Instant) -> bool {
        match self.poison.get_investigation() {
            Some(investigation) => investigation.is_urgent(now),
            None => {
                self.poison.get_precedent(now) == Some(Evidence::Disconnect)
                    && self.paused_until <= Some(now)
            }
        }
    }

    /// Whether the connection that has just ended was old enough for another to follow at once.
    pub(crate) fn was_connection_stable(&self, now: Instant) -> bool {
        self.has_delivered_on_connection
            && self
                .connected_at
                .is_some_and(|at| now >= at + MIN_STABLE_AGE)
    }

    /// Returns what becomes of `loss.oldest`, and adds to `loss.fault` what is known of the cause.
    pub(crate) fn record_connection_loss(
        &mut self,
        loss: &mut ConnectionLoss,
        now: Instant,
    ) -> Disposition {
        let attempt = loss.oldest;
        if loss.cause == LossCause::Other {
            self.blocking_fault = Some(loss.error.clone());
            return Disposition::Resend;
        }
        let has_precedent = self.poison.get_precedent(now) == Some(Evidence::Disconnect);
        let has_progressed = self.has_delivered_on_connection && loss.cause != LossCause::Timeout;
        if !has_precedent && self.poison.get_investigation().is_none() {
            self.pacer
                .record_signal(Signal::Interruption, &attempt, self.next_ticket, now);
        }
        self.last_connection_age = self
            .connected_at
            .map(|at| now - at)
            .filter(|_| has_progressed && self.was_connection_stable(now));
        self.longest_upload = self.longest_upload.max(loss.silence);
        if !has_progressed && loss.silence >= MIN_STALL {
            let bytes = attempt.bytes.max(loss.in_flight_bytes / 4);
            self.bandwidth.record_stall(bytes, loss.silence);
        }
        if !has_progressed || has_precedent {
            self.max_in_flight = 1;
            self.single_sends = (loss.in_flight_count - 1, SINGLE_SEND_TIME);
        }
        if loss.in_flight_count > 1 {
            return Disposition::Resend;
        }
        if attempt.id.count > 1 {
            if !has_progressed || has_precedent {
                self.record_batch_loss(&attempt, has_precedent, now);
            }
            return Disposition::Resend;
        }
        let evidence = self.weigh_loss(loss, has_precedent, now);
        self.record_single_failure(&attempt, evidence, Failure::Unavailable, &loss.error, now)
    }

    fn record_batch_loss(&mut self, attempt: &Attempt, has_precedent: bool, now: Instant) {
        self.poison.record_batch_failure(attempt);
        self.batch_disconnect_count += 1;
        if has_precedent
            || self.batch_limit.is_searching()
            || self.batch_disconnect_count >= DISCONNECTS_BEFORE_SPLIT
        {
            self.batch_limit.halve(attempt.batch_bytes, true);
            self.pacer.reset_interruptions();
        } else {
            self.back_off(attempt, now);
        }
    }

    /// A link that drops by itself does not wait for a record. So a disconnect counts against the
    /// record only if the connection had lasted much longer before the record than after it.
    fn weigh_loss(
        &mut self,
        loss: &mut ConnectionLoss,
        has_precedent: bool,
        now: Instant,
    ) -> Evidence {
        if loss.cause == LossCause::Timeout {
            return Evidence::Inconclusive;
        }
        let sent_at = loss.oldest.sent_at;
        let (age, reaction_time) = (
            sent_at - self.connected_at.unwrap_or(sent_at),
            now - sent_at,
        );
        let is_suspect = self.poison.get_suspect_seq() == Some(loss.oldest.id.get_position());
        if is_suspect && !has_precedent {
            self.min_connection_age =
                (self.short_pause + reaction_time * 3).min(MAX_CONNECTION_AGE_WAIT);
        }
        if !has_precedent && age < MIN_PAUSE.max(reaction_time * 2) {
            return Evidence::Inconclusive;
        }
        if is_suspect || has_precedent {
            let message = format!(
                "{}, each time on a message of {} bytes on `{}`",
                loss.error.message, loss.oldest.bytes, loss.topic
            );
            loss.error = ConnectorError::new(ConnectorErrorKind::Refused, message);
        }
        Evidence::Disconnect
    }
}
