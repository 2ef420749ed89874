//! Finds poison records: those on which the destination fails while it accepts others.
//!
//! The first takes an [`Investigation`]. It sets a precedent, under which a record that fails in
//! the same way before and after the delivery of a later record needs none.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use super::investigation::{Evidence, Investigation};
use super::{Attempt, Plan, is_high_priority};
use crate::connector::Ticket;
use crate::util::backoff::Backoff;

const PRECEDENT_LIFETIME: Duration = Duration::from_secs(600);
/// Bounds the wrong decisions if the destination starts to reject everything during a long run.
const MAX_POISON_RECORDS_PER_CONTROL: u32 = 32;
/// Forgetting a failure only costs another attempt.
const MAX_TRACKED_FAILURES: usize = 3500;
const MAX_TRACKED_BATCHES: usize = 64;
/// A destination that throttles by silence discards good records too, but seldom this often.
const SUSPICIOUS_DISCARD_COUNT: u32 = 3;

#[derive(Debug, Clone, Copy)]
struct Failures {
    first_ticket: Ticket,
    /// `first_ticket` is a batch's, which may have failed on another record.
    is_from_batch: bool,
    /// How often it was discarded while a later record was delivered.
    discard_count: u32,
}

#[derive(Debug, Clone)]
pub(super) struct PoisonDetector {
    investigation: Option<Investigation>,
    /// The investigation of a normal record, while high-priority records are queued.
    suspended: Option<Investigation>,
    /// The oldest record that failed while others were in flight. It waits for their responses.
    candidate: Option<(Attempt, Evidence)>,
    precedent: Option<(Evidence, Instant)>,
    /// When a suspect was last delivered after all.
    recovered_at: Option<Instant>,
    /// By sequence number.
    failures: HashMap<u64, Failures>,
    /// The sequence numbers of batches that failed, each with its ticket.
    failed_batches: VecDeque<(Range<u64>, Ticket)>,
    /// The records that failed as probes of the last poison record.
    probed: Range<u64>,
    /// The records between the last poison record and its control, which serves for them too.
    controlled: Range<u64>,
    poison_count_since_delivery: u32,
    last_delivery: Option<(Ticket, Instant)>,
    /// One past the highest sequence number that has been delivered.
    delivered_end: u64,
    retry_timing: (Backoff, Duration),
}

impl PoisonDetector {
    pub(super) fn new(backoff: Backoff, min_pause: Duration) -> Self {
        Self {
            investigation: None,
            suspended: None,
            candidate: None,
            precedent: None,
            recovered_at: None,
            failures: HashMap::new(),
            failed_batches: VecDeque::new(),
            probed: 0..0,
            controlled: 0..0,
            poison_count_since_delivery: 0,
            last_delivery: None,
            delivered_end: 0,
            retry_timing: (backoff, min_pause),
        }
    }

    /// Whether records must be sent one at a time, as `plan` says.
    pub(crate) fn has_suspect(&self) -> bool {
        self.investigation.is_some() || self.candidate.is_some() || self.suspended.is_some()
    }

    /// Whether another failure now would be the second in a row, or the second in one window.
    pub(crate) fn has_one_failure(&self) -> bool {
        self.investigation
            .as_ref()
            .map_or(self.candidate.is_some(), Investigation::has_failed_once)
    }

    /// Whether the destination has lately failed on a record that it then accepted.
    pub(crate) fn has_recovered_lately(&self, now: Instant) -> bool {
        self.recovered_at
            .is_some_and(|at| now < at + PRECEDENT_LIFETIME)
    }

    pub(crate) fn clear_suspect(&mut self) {
        (self.investigation, self.suspended, self.candidate) = (None, None, None);
    }

    pub(crate) fn get_suspect_seq(&self) -> Option<u64> {
        self.investigation.as_ref().map(|it| it.seq)
    }

    pub(crate) fn get_investigation(&mut self) -> Option<&mut Investigation> {
        self.investigation.as_mut()
    }

    pub(crate) fn get_precedent(&self, now: Instant) -> Option<Evidence> {
        let (evidence, set_at) = self.precedent?;
        (now < set_at + PRECEDENT_LIFETIME).then_some(evidence)
    }

    /// Call with nothing in flight.
    pub(super) fn plan(&mut self, queued: Range<u64>, now: Instant) -> Plan {
        if let Some((attempt, evidence)) = self.candidate.take() {
            self.investigate(&attempt, evidence, now);
        }
        let has_high_priority = !queued.is_empty() && is_high_priority(queued.start);
        if has_high_priority {
            let normal = self.investigation.take_if(|it| !is_high_priority(it.seq));
            self.suspended = normal.or(self.suspended.take());
        } else if self.investigation.is_none() {
            self.investigation = self.suspended.take();
        }
        match &mut self.investigation {
            Some(investigation) => investigation.plan(queued.end, self.delivered_end, now),
            None if self.suspended.is_some() => Plan::SendAlone(queued.start),
            None => Plan::Stream,
        }
    }

    fn investigate(&mut self, attempt: &Attempt, evidence: Evidence, now: Instant) {
        let (seq, precedent) = (attempt.id.get_position(), self.get_precedent(now));
        let is_known = precedent == Some(evidence);
        if is_known && self.has_control(seq) {
            return;
        }
        let mut investigation = Investigation::new(seq, precedent, self.retry_timing.clone(), now);
        investigation.may_be_throttled = self.has_recovered_lately(now);
        investigation.record_failure(attempt, evidence, now);
        if is_known && (self.controlled.contains(&seq) || self.is_overtaken(seq)) {
            investigation.add_earlier_control(seq.max(self.delivered_end.saturating_sub(1)), now);
        } else if self.is_overtaken(seq) {
            investigation.add_overtaking_control();
        }
        self.investigation = Some(investigation);
    }

    /// Whether a record that was sent after the first failure of `seq` has been delivered.
    fn is_overtaken(&self, seq: u64) -> bool {
        self.failures
            .get(&seq)
            .zip(self.last_delivery)
            .is_some_and(|(failures, (delivered, _))| delivered > failures.first_ticket)
    }

    fn has_control(&self, seq: u64) -> bool {
        let Some(failures) = self.failures.get(&seq) else {
            return false;
        };
        let is_fresh = self.poison_count_since_delivery < MAX_POISON_RECORDS_PER_CONTROL;
        match self.is_overtaken(seq) {
            true => is_fresh || !failures.is_from_batch,
            false => is_fresh && self.controlled.contains(&seq),
        }
    }

    pub(crate) fn record_batch_failure(&mut self, attempt: &Attempt) {
        let seqs = attempt.id.get_positions();
        let is_part =
            |(known, _): &(Range<u64>, _)| known.start <= seqs.start && seqs.end <= known.end;
        if !self.failed_batches.iter().any(is_part) {
            self.failed_batches.truncate(MAX_TRACKED_BATCHES - 1);
            self.failed_batches.push_front((seqs, attempt.ticket));
        }
    }

    /// The queue yielded the record `found` for a `Plan::SendAlone`.
    pub(crate) fn record_lookup(&mut self, found: Option<u64>, queue_end: u64, now: Instant) {
        let Some(investigation) = &mut self.investigation else {
            return;
        };
        if !investigation.is_retrying() {
            if found.is_none() {
                investigation.record_missing_probe(queue_end);
            }
        } else if found != Some(investigation.seq) {
            // The suspect has expired or was dropped.
            match found {
                Some(seq) => investigation.replace_suspect(seq, now),
                None => self.investigation = None,
            }
        }
    }

    /// Returns whether a record that had failed was delivered after all.
    pub(crate) fn record_delivery(&mut self, attempt: &Attempt, now: Instant) -> bool {
        let seq = attempt.id.get_position();
        let previous = self.last_delivery;
        let latest_ticket = previous.map_or(attempt.ticket, |(it, _)| it.max(attempt.ticket));
        self.last_delivery = Some((latest_ticket, now));
        self.delivered_end = self.delivered_end.max(attempt.id.get_positions().end);
        self.poison_count_since_delivery = 0;
        self.suspended.take_if(|it| it.seq == seq);
        if let Some(investigation) = &mut self.investigation
            && investigation.seq != seq
        {
            let idle_time = previous.map_or(Duration::MAX / 2, |(_, at)| now - at);
            investigation.record_control(seq, idle_time, now);
            self.failures.remove(&seq);
            return false;
        }
        let tracked_count = self.failures.len();
        if tracked_count > 0 {
            attempt
                .id
                .get_positions()
                .for_each(|seq| _ = self.failures.remove(&seq));
        }
        let has_recovered = self.investigation.is_some()
            || self.failures.len() < tracked_count
            || self.probed.contains(&seq);
        if self.investigation.is_some() {
            // The destination was at fault, which explains the other failures too.
            self.failures.clear();
            self.failed_batches.clear();
            (self.suspended, self.recovered_at) = (None, Some(now));
        }
        if has_recovered {
            (self.investigation, self.precedent) = (None, None);
            (self.controlled, self.probed) = (0..0, 0..0);
        }
        has_recovered
    }

    /// For a single record. Returns whether it is a poison record.
    pub(crate) fn record_failure(
        &mut self,
        attempt: &Attempt,
        evidence: Evidence,
        is_discard: bool,
        now: Instant,
    ) -> bool {
        let seq = attempt.id.get_position();
        let is_poison = if let Some(investigation) = &mut self.investigation {
            let is_poison = investigation.record_failure(attempt, evidence, now);
            if is_poison {
                self.probed = seq..investigation.probed_end;
                self.controlled = seq..investigation.get_controlled_end();
                (self.investigation, self.poison_count_since_delivery) = (None, 0);
            }
            is_poison
        } else {
            let is_poison = self.get_precedent(now) == Some(evidence) && self.has_control(seq);
            if !is_poison {
                self.track_failure(attempt, evidence, is_discard);
            }
            is_poison
        };
        if is_poison {
            self.failures.remove(&seq);
            self.precedent = Some((evidence, now));
            self.poison_count_since_delivery += 1;
        }
        is_poison
    }

    fn track_failure(&mut self, attempt: &Attempt, evidence: Evidence, is_discard: bool) {
        if self.failures.len() >= MAX_TRACKED_FAILURES {
            self.failures.clear();
        }
        let mut batches = self.failed_batches.iter().rev();
        let batch = batches.find(|(seqs, _)| seqs.contains(&attempt.id.get_position()));
        let failures = self
            .failures
            .entry(attempt.id.get_position())
            .or_insert(Failures {
                first_ticket: batch.map_or(attempt.ticket, |(_, ticket)| *ticket),
                is_from_batch: batch.is_some(),
                discard_count: 0,
            });
        let is_overtaken = self
            .last_delivery
            .is_some_and(|(it, _)| it > attempt.ticket);
        failures.discard_count += u32::from(is_discard && is_overtaken);
        let is_oldest = self
            .candidate
            .is_none_or(|(other, _)| attempt.id.get_position() < other.id.get_position());
        if is_oldest && (!is_discard || failures.discard_count >= SUSPICIOUS_DISCARD_COUNT) {
            self.candidate = Some((*attempt, evidence));
        }
    }

    /// The record has left the queue without a delivery.
    pub(crate) fn remove_record(&mut self, seq: u64) {
        self.failures.remove(&seq);
        self.investigation.take_if(|it| it.seq == seq);
        self.suspended.take_if(|it| it.seq == seq);
    }
}
