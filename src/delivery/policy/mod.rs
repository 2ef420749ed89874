//! The delivery policy as a state machine with no I/O and no clock. It outlives connections.
//!
//! docs/delivery.md describes the behaviour. In this module a record's sequence number, `seq`, is
//! its [position](RecordId::get_position), which orders the records of both priorities.

mod bandwidth;
mod batch_limit;
mod connection_loss;
mod failures;
mod investigation;
mod pacer;
mod poison;
mod probe_scan;
mod replay;

use std::ops::Range;
use std::time::Duration;

use tokio::time::Instant;

use self::bandwidth::Bandwidth;
use self::batch_limit::BatchLimit;
pub(crate) use self::connection_loss::{ConnectionLoss, LossCause};
use self::pacer::Pacer;
use self::poison::PoisonDetector;
pub(crate) use self::replay::ReplayPacer;
use crate::connector::{ConnectorError, Ticket};
use crate::model::{FIRST_NORMAL_POSITION, RecordId};
use crate::util::backoff::Backoff;

const MIN_PAUSE: Duration = Duration::from_millis(250);
const MAX_SHORT_PAUSE: Duration = Duration::from_secs(1);
const MAX_OUTAGE_DELAY: Duration = Duration::from_secs(15 * 60);

/// Lengthens `delay` to a tenth of the outage so far, so that a destination which fails for weeks
/// costs a metered link little, and its recovery is noticed within a tenth of that time.
fn extend_for_outage(delay: Duration, outage: Duration) -> Duration {
    delay.max((outage / 10).min(MAX_OUTAGE_DELAY))
}

fn is_high_priority(seq: u64) -> bool {
    seq < FIRST_NORMAL_POSITION
}

/// One transmission of a record or a batch.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attempt {
    pub ticket: Ticket,
    pub id: RecordId,
    pub bytes: usize,
    /// The size of a batch before compression.
    pub batch_bytes: usize,
    /// When it was sent, with its own bytes.
    pub bytes_in_flight: usize,
    pub sent_at: Instant,
}

/// What to send next.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Plan {
    /// Nothing until this time, or until a response arrives.
    Wait(Option<Instant>),
    /// The next record or batch in delivery order.
    Stream,
    /// The first queued record at or after this sequence number, in no batch with others.
    SendAlone(u64),
}

/// How an attempt failed.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Failure {
    Rejected,
    Unavailable,
    /// The destination is responsive but has skipped the response.
    Discarded,
}

/// What becomes of a record whose attempt failed.
#[derive(Debug, Clone, PartialEq)]
pub(crate) enum Disposition {
    Resend,
    DeadLetter(String),
}

/// Consecutive failures with no delivery between them.
#[derive(Debug, Clone, Copy)]
struct Outage {
    started_at: Instant,
    pause_count: u32,
}

#[derive(Debug, Clone)]
pub(super) struct Policy {
    pub bandwidth: Bandwidth,
    batch_limit: BatchLimit,
    pacer: Pacer,
    poison: PoisonDetector,
    backoff: Backoff,
    /// `reconnect_delay`, within `MIN_PAUSE` and `MAX_SHORT_PAUSE`.
    short_pause: Duration,
    next_ticket: Ticket,
    /// Grows by one with each delivery, and so doubles with each round trip.
    max_in_flight: usize,
    /// After a disconnect that a record may have caused: how many go one at a time, and for how
    /// much longer.
    single_sends: (usize, Duration),
    paused_until: Option<Instant>,
    /// Failures of earlier tickets are covered by the last pause.
    pause_ticket: Ticket,
    outage: Option<Outage>,
    /// The suspect waits for this, so that a disconnect can be told from an unstable link.
    min_connection_age: Duration,
    connected_at: Option<Instant>,
    /// How long the last connection lasted, if it was reset while it was delivering.
    last_connection_age: Option<Duration>,
    has_delivered_on_connection: bool,
    /// Connections in a row that ended on a batch and delivered nothing.
    batch_disconnect_count: u32,
    /// The suspect's last failure.
    suspect_fault: Option<ConnectorError>,
    blocking_fault: Option<ConnectorError>,
    longest_upload: Duration,
}

impl Policy {
    pub(super) fn new(backoff: Backoff) -> Self {
        let short_pause = backoff
            .clone()
            .next_delay()
            .clamp(MIN_PAUSE, MAX_SHORT_PAUSE);
        Self {
            bandwidth: Bandwidth::default(),
            batch_limit: BatchLimit::default(),
            pacer: Pacer::default(),
            poison: PoisonDetector::new(backoff.clone(), short_pause),
            backoff,
            short_pause,
            next_ticket: 0,
            max_in_flight: usize::MAX,
            single_sends: (0, Duration::ZERO),
            paused_until: None,
            pause_ticket: 0,
            outage: None,
            min_connection_age: Duration::ZERO,
            connected_at: None,
            last_connection_age: None,
            has_delivered_on_connection: false,
            batch_disconnect_count: 0,
            suspect_fault: None,
            blocking_fault: None,
            longest_upload: Duration::ZERO,
        }
    }

    /// Why the output delivers nothing although it can connect.
    pub(crate) fn get_blocking_fault(&self) -> Option<&ConnectorError> {
        self.blocking_fault.as_ref()
    }

    pub(crate) fn has_delivered_on_connection(&self) -> bool {
        self.has_delivered_on_connection
    }

    pub(crate) fn get_longest_upload(&self) -> Duration {
        self.longest_upload
    }

    /// The size of a batch before compression, given the ratio at which the last one compressed.
    pub(crate) fn get_batch_bytes(&self, compression_ratio: f64, now: Instant) -> usize {
        let expected_reset = self.connected_at.zip(self.last_connection_age);
        let remaining = expected_reset.and_then(|(at, age)| (at + age).checked_duration_since(now));
        let for_link = self.bandwidth.get_batch_bytes(remaining) as f64 * compression_ratio;
        (for_link as usize).min(self.batch_limit.get_bytes())
    }

    /// Whether a new record in the queue can end a `Plan::Wait`.
    pub(crate) fn is_awaiting_probe(&self) -> bool {
        self.poison.has_suspect()
    }

    pub(crate) fn record_connect(&mut self, max_in_flight: usize, now: Instant) {
        self.bandwidth.set_pipelined(max_in_flight > 1);
        (self.connected_at, self.has_delivered_on_connection) = (Some(now), false);
    }

    /// Ends the backoff, as after a change of credentials.
    pub(crate) fn retry_now(&mut self, now: Instant) {
        self.paused_until = None;
        if let Some(investigation) = self.poison.get_investigation() {
            investigation.retry_now(now);
        }
    }

    /// `in_flight` is the number of attempts that await a response, and their bytes.
    pub(super) fn plan(
        &mut self,
        (count, bytes): (usize, usize),
        get_queued_range: impl Fn() -> Range<u64>,
        now: Instant,
    ) -> Plan {
        if self.blocking_fault.is_some() && get_queued_range().is_empty() {
            (self.blocking_fault, self.outage) = (None, None);
            self.poison.clear_suspect();
        }
        let has_suspect = self.poison.has_suspect();
        let is_full = count >= self.max_in_flight || bytes >= self.bandwidth.get_window_bytes();
        if count > 0 && (has_suspect || is_full) {
            return Plan::Wait(None);
        }
        let not_before = self.paused_until.max(self.pacer.get_next_send());
        if not_before > Some(now) {
            return Plan::Wait(not_before);
        }
        if !has_suspect {
            return Plan::Stream;
        }
        let plan = self.poison.plan(get_queued_range(), now);
        let Some(investigation) = self.poison.get_investigation() else {
            return plan;
        };
        if investigation.is_blocked() && self.blocking_fault.is_none() {
            self.blocking_fault.clone_from(&self.suspect_fault);
        }
        let stable_at = self.connected_at.map(|at| at + self.min_connection_age);
        match plan {
            Plan::SendAlone(_) if investigation.is_retrying() && stable_at > Some(now) => {
                Plan::Wait(stable_at)
            }
            plan => plan,
        }
    }

    /// The queue yielded the record `found` for a `Plan::SendAlone`.
    pub(crate) fn record_lookup(&mut self, found: Option<u64>, queue_end: u64, now: Instant) {
        self.poison.record_lookup(found, queue_end, now);
    }

    pub(crate) fn record_send(&mut self, now: Instant) -> Ticket {
        self.pacer.record_send(now);
        self.next_ticket += 1;
        self.next_ticket - 1
    }

    /// A gap event was delivered, which says nothing about any record.
    pub(crate) fn record_gap_delivery(&mut self, attempt: &Attempt, now: Instant) {
        self.pacer.record_delivery(attempt.sent_at, now);
        self.has_delivered_on_connection = true;
    }

    pub(crate) fn record_delivery(&mut self, attempt: &Attempt, now: Instant) {
        let latency = now - attempt.sent_at;
        self.bandwidth
            .record_response(attempt.bytes_in_flight, latency);
        self.record_gap_delivery(attempt, now);
        if self.poison.get_suspect_seq() == Some(attempt.id.get_position()) {
            // The destination was at fault, and not the size of the batch.
            self.batch_limit = BatchLimit::default();
        }
        if self.poison.record_delivery(attempt, now) {
            self.batch_limit.end_search();
            self.min_connection_age = Duration::ZERO;
        }
        self.batch_limit.record_delivery(attempt.batch_bytes);
        match &mut self.single_sends {
            (count @ 1.., time) if !time.is_zero() => {
                (*count, *time) = (*count - 1, time.saturating_sub(latency));
            }
            _ => self.max_in_flight = self.max_in_flight.saturating_add(1),
        }
        if self.outage.take().is_some() {
            self.backoff.reset();
        }
        (self.blocking_fault, self.batch_disconnect_count) = (None, 0);
    }

    /// The queue has no record to send, so throttling is not what interrupts this output.
    pub(crate) fn record_idle(&mut self) {
        self.pacer.reset_interruptions();
    }
}
