//! Decides whether one failing record, the suspect, or the destination is at fault.
//!
//! The suspect is sent alone. When it fails, probes follow. A delivered probe is a control: it
//! shows that the destination accepts other records. The suspect is a poison record only if it fails
//! again after a control, and after a pause that gives it a better chance than the control had.

use std::time::Duration;

use tokio::time::Instant;

use super::probe_scan::ProbeScan;
use super::{Attempt, Plan, extend_for_outage, is_high_priority};
use crate::util::backoff::Backoff;

const MAX_CONTROL_PAUSE: Duration = Duration::from_secs(60);
/// Inconclusive failures must last this long before they are held against a record.
const MIN_INCONCLUSIVE_TIME: Duration = Duration::from_secs(30);
/// In units of the shortest pause. A single control for many failed records needs this much.
const SINGLE_CONTROL_PAUSE_FACTOR: u32 = 10;
const FAILURES_PER_CONTROL: u32 = 4;

/// How strongly a failure points at the record.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Evidence {
    /// The destination refused it.
    Rejection,
    /// A connection that had been stable closed right after it was sent alone.
    Disconnect,
    /// A timeout, a server error, or a disconnect that the link may have caused.
    Inconclusive,
}

impl Evidence {
    /// How often the suspect must fail this way before probes are sent.
    fn get_required_count(self) -> u32 {
        match self {
            Self::Rejection | Self::Disconnect => 3,
            Self::Inconclusive => 4,
        }
    }

    /// What a failed probe takes from the scan's budget, beside its own size.
    fn get_probe_cost(self) -> usize {
        match self {
            Self::Rejection => 256,
            Self::Disconnect | Self::Inconclusive => 256 << 10,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Stage {
    /// Send the suspect at `next_send`, or earlier when a new record allows a probe.
    Retry,
    /// The suspect has failed; begin a round of probes if one is due.
    Failed,
    Probe,
    /// Send the suspect at `next_send`, and probe for another control if it fails.
    Verify,
    /// Send the suspect at `next_send`; it is a poison record if it fails.
    Confirm,
}

#[derive(Debug, Clone)]
pub(super) struct Investigation {
    pub seq: u64,
    /// The sequence number of the latest control.
    control_seq: Option<u64>,
    /// The records from the suspect up to this sequence number have failed.
    pub probed_end: u64,
    /// One past the last high-priority record that has failed as a probe.
    high_priority_probed_end: u64,
    /// The destination has lately failed on a good record, so each control gets the full pause.
    pub may_be_throttled: bool,
    stage: Stage,
    started_at: Instant,
    failed_at: Instant,
    next_send: Instant,
    failure_counts: [u32; 3],
    /// The kind of failure that has made a poison record of an earlier suspect.
    known_evidence: Option<Evidence>,
    last_evidence: Evidence,
    /// The only control is one that has served for other records already.
    has_stale_control: bool,
    /// A control came only after other probes had failed.
    has_failed_probe: bool,
    control_count: u32,
    has_completed_round: bool,
    scan: ProbeScan,
    backoff: Backoff,
    min_pause: Duration,
}

impl Investigation {
    /// Call `record_failure` next, with the failure that has made `seq` a suspect.
    pub(super) fn new(
        seq: u64,
        known_evidence: Option<Evidence>,
        (backoff, min_pause): (Backoff, Duration),
        now: Instant,
    ) -> Self {
        Self {
            seq,
            control_seq: None,
            may_be_throttled: false,
            probed_end: seq + 1,
            high_priority_probed_end: seq,
            stage: Stage::Retry,
            started_at: now,
            failed_at: now,
            next_send: now,
            failure_counts: [0; 3],
            known_evidence,
            last_evidence: Evidence::Inconclusive,
            has_stale_control: false,
            has_failed_probe: false,
            control_count: 0,
            has_completed_round: false,
            scan: ProbeScan::new(seq + 1, now),
            backoff,
            min_pause,
        }
    }

    /// Counts the delivery of a record that overtook the suspect.
    pub(crate) fn add_overtaking_control(&mut self) {
        self.control_count = 1;
        if self.stage == Stage::Retry {
            self.stage = Stage::Verify;
        }
    }

    /// Counts an earlier control at `seq`, and probes for a new one from there.
    pub(crate) fn add_earlier_control(&mut self, seq: u64, now: Instant) {
        (self.control_count, self.control_seq) = (1, Some(seq));
        self.has_stale_control = true;
        self.scan = ProbeScan::new(seq + 1, now);
    }

    /// Keeps the retry and probe schedule, so that expiry does not speed up a held queue's traffic.
    pub(crate) fn replace_suspect(&mut self, seq: u64, now: Instant) {
        (self.seq, self.failed_at) = (seq, now);
        (self.stage, self.control_count) = (Stage::Retry, 0);
        self.scan.skip_to(seq + 1);
    }

    /// Whether the next record to be sent is the suspect, rather than a probe.
    pub(crate) fn is_retrying(&self) -> bool {
        !matches!(self.stage, Stage::Probe | Stage::Failed)
    }

    /// The control also serves for the records from the suspect up to this sequence number. It says
    /// nothing about high-priority records that are queued later, although they precede it.
    pub(crate) fn get_controlled_end(&self) -> u64 {
        match self.control_seq {
            Some(control) if is_high_priority(control) == is_high_priority(self.seq) => control,
            Some(_) => self.high_priority_probed_end,
            None => self.seq,
        }
    }

    /// Whether a probe is due.
    pub(crate) fn is_urgent(&self, now: Instant) -> bool {
        match self.stage {
            Stage::Failed => self.scan.is_due(now),
            Stage::Probe => true,
            Stage::Retry | Stage::Verify | Stage::Confirm => false,
        }
    }

    /// Whether the destination has failed on the suspect repeatedly, and accepted nothing.
    pub(crate) fn is_blocked(&self) -> bool {
        self.has_completed_round
    }

    pub(crate) fn has_failed_once(&self) -> bool {
        self.failure_counts.iter().sum::<u32>() == 1
    }

    pub(crate) fn retry_now(&mut self, now: Instant) {
        if self.stage == Stage::Retry {
            self.next_send = now;
        }
    }

    /// `delivered_end` is one past the highest sequence number that has been delivered.
    pub(super) fn plan(&mut self, queue_end: u64, delivered_end: u64, now: Instant) -> Plan {
        if self.stage == Stage::Failed {
            let restart_seq = (self.control_count == 0).then_some(self.seq + 1);
            match self.scan.begin_round(restart_seq, queue_end, now) {
                true => self.stage = Stage::Probe,
                false => self.schedule_retry(now),
            }
        }
        if self.stage == Stage::Probe {
            if now < self.next_send {
                return Plan::Wait(Some(self.next_send));
            }
            if let Some(seq) = self.scan.select_probe(queue_end, now) {
                return Plan::SendAlone(seq);
            }
            self.end_round(queue_end, delivered_end, now);
        }
        let next_round = self
            .scan
            .get_next_round(queue_end)
            .filter(|_| self.stage == Stage::Retry);
        match next_round.map_or(self.next_send, |time| time.min(self.next_send)) {
            due if now < due => Plan::Wait(Some(due)),
            _ => Plan::SendAlone(self.seq),
        }
    }

    fn end_round(&mut self, queue_end: u64, delivered_end: u64, now: Instant) {
        let has_probed_all = self.scan.end_round(queue_end, now - self.started_at, now);
        let may_be_chance =
            self.last_evidence == Evidence::Inconclusive && self.control_seq.is_some();
        if (self.has_stale_control || may_be_chance) && self.scan.has_failed_in_round() {
            self.control_count = 0;
        }
        let is_exhausted = self.control_count > 0 && (has_probed_all || delivered_end >= queue_end);
        if is_exhausted && self.has_failed_enough_without_controls() {
            // No record is left that could be another control, so a longer pause takes its place.
            let has_failed_probes =
                self.scan.has_failed_in_round() || self.probed_end > self.seq + 1;
            let factor = SINGLE_CONTROL_PAUSE_FACTOR * u32::from(has_failed_probes);
            (self.stage, self.next_send) = (Stage::Confirm, now + self.min_pause * factor);
        } else {
            self.control_count *= u32::from(is_exhausted);
            self.has_completed_round = true;
            self.schedule_retry(now);
        }
    }

    /// A destination that throttles can produce one control by chance, and one that fails at
    /// random can produce several.
    fn get_required_controls(&self) -> u32 {
        match self.last_evidence {
            Evidence::Rejection | Evidence::Disconnect => 2,
            Evidence::Inconclusive if self.may_be_throttled || self.has_failed_probe => 8,
            Evidence::Inconclusive => 4,
        }
    }

    /// Inconclusive failures must make up in number for the controls that the queue cannot give.
    fn has_failed_enough_without_controls(&self) -> bool {
        let evidence = self.last_evidence;
        let required_count = FAILURES_PER_CONTROL * self.get_required_controls();
        evidence != Evidence::Inconclusive
            || self.known_evidence == Some(evidence)
            || self.failure_counts[evidence as usize] >= required_count
    }

    fn schedule_retry(&mut self, now: Instant) {
        let delay = extend_for_outage(self.backoff.next_delay(), now - self.started_at);
        (self.stage, self.next_send) = (Stage::Retry, now + delay);
    }

    pub(crate) fn record_missing_probe(&mut self, queue_end: u64) {
        self.scan.record_missing_probe(queue_end);
    }

    /// Returns whether the suspect is a poison record.
    pub(crate) fn record_failure(
        &mut self,
        attempt: &Attempt,
        evidence: Evidence,
        now: Instant,
    ) -> bool {
        let seq = attempt.id.get_position();
        if seq != self.seq {
            let cost_bytes = attempt.bytes + evidence.get_probe_cost();
            self.scan.record_failure(seq, cost_bytes);
            if is_high_priority(seq) {
                self.high_priority_probed_end = self.high_priority_probed_end.max(seq + 1);
            }
            if self.control_seq.is_none() {
                self.probed_end = self.probed_end.max(self.scan.get_cursor());
            }
            if evidence != Evidence::Rejection {
                self.next_send = now + self.min_pause;
            }
            return false;
        }
        let count = &mut self.failure_counts[evidence as usize];
        *count += 1;
        self.failed_at = now;
        self.last_evidence = evidence;
        let is_persistent = *count >= evidence.get_required_count()
            && (evidence != Evidence::Inconclusive
                || now >= self.started_at + MIN_INCONCLUSIVE_TIME);
        if self.known_evidence == Some(evidence) || is_persistent {
            if self.stage == Stage::Confirm {
                return true;
            }
            (self.stage, self.next_send) = (Stage::Failed, now);
        } else if self.has_failed_once() {
            // A retry at once tells a chance failure from a rate limit or an outage.
            (self.stage, self.next_send) = (Stage::Retry, now);
        } else if evidence == Evidence::Rejection {
            (self.stage, self.next_send) = (Stage::Retry, now + self.min_pause);
        } else {
            self.has_completed_round = true;
            self.schedule_retry(now);
        }
        false
    }

    /// A probe was delivered, `idle_time` after the previous delivery.
    pub(crate) fn record_control(&mut self, seq: u64, idle_time: Duration, now: Instant) {
        let follows_failure = !self.scan.has_failed_in_round();
        let is_random = self.last_evidence == Evidence::Inconclusive && !follows_failure;
        self.control_count = if is_random { 1 } else { self.control_count + 1 };
        self.has_stale_control = false;
        self.has_failed_probe |= !follows_failure;
        let is_last = self.known_evidence == Some(self.last_evidence)
            || self.control_count >= self.get_required_controls();
        self.stage = if is_last {
            Stage::Confirm
        } else {
            Stage::Verify
        };
        // A throttling destination may have needed `idle_time` before it accepted the control.
        // The sooner the control followed the suspect's failure, the less likely that is.
        let max_pause = match self.may_be_throttled {
            true => MAX_CONTROL_PAUSE,
            false => ((now - self.failed_at) * 20).min(MAX_CONTROL_PAUSE),
        };
        let pause = idle_time.mul_f64(1.5).min(max_pause);
        self.next_send = match (is_last && follows_failure, self.may_be_throttled) {
            (true, false) => now,
            (true, true) => now + pause,
            (false, _) => now + pause.max(self.min_pause),
        };
        // With no record behind the control, the one before it is the best next probe.
        let is_at_end = self.scan.is_newest(seq) || self.control_seq > Some(seq);
        let probes_backward =
            is_at_end && self.last_evidence == Evidence::Inconclusive && seq > self.probed_end;
        self.control_seq = self.control_seq.max(Some(seq));
        self.scan = ProbeScan::new(if probes_backward { seq - 1 } else { seq + 1 }, now);
        self.has_completed_round = false;
        self.backoff.reset();
    }
}
