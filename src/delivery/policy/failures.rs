//! What a response other than a delivery means for the record, the rate and the next attempt.

use std::time::Duration;

use tokio::time::Instant;

use super::investigation::Evidence;
use super::pacer::Signal;
use super::{Attempt, Disposition, Failure, MIN_PAUSE, Outage, Policy, extend_for_outage};
use crate::connector::ConnectorError;

const BATCH_FAILURES_BEFORE_SPLIT: u32 = 4;
/// Throttling with no delivery for this long shows as a blocked output.
const THROTTLED_BLOCKED_AFTER: Duration = Duration::from_secs(10);

impl Policy {
    /// The destination asked for a lower rate. The record is sent again.
    pub(crate) fn record_throttle(
        &mut self,
        attempt: &Attempt,
        error: &ConnectorError,
        now: Instant,
    ) {
        self.pacer
            .record_signal(Signal::Throttle, attempt, self.next_ticket, now);
        self.honour_retry_after(error, now);
        if attempt.ticket < self.pause_ticket {
            return;
        }
        let outage = self.extend_outage(now);
        // A paced output that is still delivering has only overshot the limit a little.
        if outage.pause_count > 1 || !self.pacer.is_active() {
            let doubled = MIN_PAUSE.saturating_mul(2u32.saturating_pow(outage.pause_count - 1));
            let delay = doubled.min(self.backoff.next_delay());
            self.pause(extend_for_outage(delay, now - outage.started_at), now);
            self.max_in_flight = 1;
        }
        if now >= outage.started_at + THROTTLED_BLOCKED_AFTER {
            self.blocking_fault = Some(error.clone());
        }
    }

    /// The record or batch breaks a stated limit, and was not sent.
    pub(crate) fn record_invalid(&mut self, attempt: &Attempt, reason: String) -> Disposition {
        if attempt.id.count > 1 {
            self.batch_limit.halve(attempt.batch_bytes, true);
            return Disposition::Resend;
        }
        self.poison.remove_record(attempt.id.get_position());
        self.batch_limit.end_search();
        Disposition::DeadLetter(reason)
    }

    pub(crate) fn record_failure(
        &mut self,
        attempt: &Attempt,
        failure: Failure,
        error: &ConnectorError,
        now: Instant,
    ) -> Disposition {
        self.honour_retry_after(error, now);
        let evidence = match failure {
            Failure::Rejected => Evidence::Rejection,
            Failure::Unavailable | Failure::Discarded => Evidence::Inconclusive,
        };
        let has_precedent = self.poison.get_precedent(now) == Some(evidence);
        let is_batch = attempt.id.count > 1;
        let signal = match failure {
            _ if has_precedent => None,
            Failure::Discarded if self.poison.get_investigation().is_some() => None,
            Failure::Discarded => Some(Signal::Discard),
            // A single failure may be chance.
            _ if is_batch => self.outage.map(|_| Signal::Interruption),
            _ => self
                .poison
                .has_one_failure()
                .then_some(Signal::Interruption),
        };
        if let Some(signal) = signal {
            self.pacer
                .record_signal(signal, attempt, self.next_ticket, now);
        }
        if !has_precedent && (failure != Failure::Discarded || !self.pacer.is_active()) {
            self.max_in_flight = 1;
        }
        if !is_batch {
            return self.record_single_failure(attempt, evidence, failure, error, now);
        }
        self.poison.record_batch_failure(attempt);
        let is_rejected = failure == Failure::Rejected;
        let may_be_throttled =
            self.poison.has_recovered_lately(now) && !self.batch_limit.is_searching();
        if has_precedent || (is_rejected && !may_be_throttled) {
            self.batch_limit.halve(attempt.batch_bytes, is_rejected);
        } else if attempt.ticket >= self.pause_ticket {
            self.retry_batch(attempt, is_rejected, error, now);
        }
        Disposition::Resend
    }

    /// Smaller batches would make throttling worse, so a batch is first sent again whole.
    fn retry_batch(
        &mut self,
        attempt: &Attempt,
        is_rejected: bool,
        error: &ConnectorError,
        now: Instant,
    ) {
        let failure_count = self.outage.map_or(0, |outage| outage.pause_count) + 1;
        if failure_count >= BATCH_FAILURES_BEFORE_SPLIT {
            self.batch_limit.halve(attempt.batch_bytes, is_rejected);
            self.blocking_fault = Some(error.clone());
        }
        match failure_count {
            1 => _ = self.extend_outage(now),
            _ => self.back_off(attempt, now),
        }
    }

    pub(super) fn record_single_failure(
        &mut self,
        attempt: &Attempt,
        evidence: Evidence,
        failure: Failure,
        error: &ConnectorError,
        now: Instant,
    ) -> Disposition {
        let is_probe = self
            .poison
            .get_suspect_seq()
            .is_some_and(|seq| seq != attempt.id.get_position());
        let has_precedent = self.poison.get_precedent(now) == Some(evidence);
        let is_discard = failure == Failure::Discarded;
        if !self
            .poison
            .record_failure(attempt, evidence, is_discard, now)
        {
            if !is_probe {
                self.suspect_fault = Some(error.clone());
                self.blocking_fault
                    .iter_mut()
                    .for_each(|shown| shown.clone_from(error));
            }
            return Disposition::Resend;
        }
        if !has_precedent {
            // The signals so far came from the record, not from the rate.
            self.pacer.reset();
        }
        self.batch_limit.end_search();
        self.longest_upload = Duration::ZERO;
        (self.blocking_fault, self.min_connection_age) = (None, Duration::ZERO);
        Disposition::DeadLetter(error.message.clone())
    }

    pub(super) fn back_off(&mut self, attempt: &Attempt, now: Instant) {
        if attempt.ticket >= self.pause_ticket {
            let outage = now - self.extend_outage(now).started_at;
            let delay = extend_for_outage(self.backoff.next_delay(), outage);
            self.pause(delay, now);
        }
    }

    fn extend_outage(&mut self, now: Instant) -> Outage {
        self.pause_ticket = self.next_ticket;
        let outage = self.outage.get_or_insert(Outage {
            started_at: now,
            pause_count: 0,
        });
        outage.pause_count = outage.pause_count.saturating_add(1);
        *outage
    }

    fn honour_retry_after(&mut self, error: &ConnectorError, now: Instant) {
        if let Some(delay) = error.retry_after {
            self.pause(delay, now);
        }
    }

    fn pause(&mut self, delay: Duration, now: Instant) {
        self.paused_until = self.paused_until.max(Some(now + delay));
    }
}
