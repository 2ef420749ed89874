//! A simulated link and destination, on tokio's paused clock.

use std::collections::{BTreeSet, VecDeque};
use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep, sleep_until};

use crate::connector::{
    ConnectorError, GatewayContext, InvalidRecordError, Output, OutputCapabilities, OutputContext,
    Request, Response, RunFuture, Ticket, WireMessage,
};
use crate::model::Record;

/// What the destination does with a message that it does not accept.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Refusal {
    Reject,
    Throttle,
    Fail,
    Disconnect,
    Discard,
}

#[derive(Debug, Clone)]
pub(super) struct Scenario {
    pub max_in_flight: usize,
    pub bytes_per_second: f64,
    pub round_trip: Duration,
    /// The link resets every connection at multiples of this.
    pub reset_interval: Option<Duration>,
    /// A token bucket: messages per second, and its depth.
    pub rate_limit: Option<(f64, f64, Refusal)>,
    /// Every message is refused during this span.
    pub outage: Option<(Range<Duration>, Refusal)>,
    /// The share of messages that are refused at random.
    pub random_refusals: Option<(f64, Refusal)>,
    /// From this time on, responses take this much longer than pongs.
    pub response_delay: Option<(Duration, Duration)>,
    pub poison: BTreeSet<u64>,
    pub poison_refusal: Refusal,
    pub max_payload_bytes: usize,
    pub refuses_gap_events: bool,
}

impl Default for Scenario {
    fn default() -> Self {
        Self {
            max_in_flight: 1024,
            bytes_per_second: 1e8,
            round_trip: Duration::from_millis(2),
            reset_interval: None,
            rate_limit: None,
            outage: None,
            random_refusals: None,
            response_delay: None,
            poison: BTreeSet::new(),
            poison_refusal: Refusal::Reject,
            max_payload_bytes: usize::MAX,
            refuses_gap_events: false,
        }
    }
}

#[derive(Default)]
pub(super) struct History {
    /// Each with the time since the start.
    pub accepted: Vec<(Duration, Record)>,
    pub refusal_count: u64,
    pub connection_count: u64,
    pub received_bytes: usize,
    pub peak_in_flight: usize,
    /// The tokens that have been used, and when the bucket was last refilled.
    bucket: (f64, Duration),
}

pub(super) struct Destination {
    pub scenario: Scenario,
    pub history: Mutex<History>,
    started_at: Instant,
}

enum Packet {
    Message(Ticket, Record),
    Ping,
}

enum Reply {
    Response(Ticket, Response),
    Pong,
    Disconnect,
}

impl Destination {
    pub(super) fn new(scenario: Scenario) -> Self {
        Self {
            scenario,
            history: Mutex::default(),
            started_at: Instant::now(),
        }
    }

    fn find_refusal(&self, record: &Record, history: &mut History) -> Option<Refusal> {
        let (scenario, elapsed) = (&self.scenario, self.started_at.elapsed());
        if let Some((span, refusal)) = &scenario.outage
            && span.contains(&elapsed)
        {
            return Some(*refusal);
        }
        if let Some((share, refusal)) = scenario.random_refusals
            && fastrand::f64() < share
        {
            return Some(refusal);
        }
        let is_refused = match record.message.topic.ends_with("/gap") {
            true => scenario.refuses_gap_events,
            false => scenario.poison.range(record.id.get_seqs()).next().is_some(),
        };
        if is_refused || record.message.payload.len() > scenario.max_payload_bytes {
            return Some(scenario.poison_refusal);
        }
        let (rate, depth, refusal) = scenario.rate_limit?;
        let (used, refilled_at) = history.bucket;
        let used = (used - (elapsed - refilled_at).as_secs_f64() * rate).max(0.0);
        let has_token = used + 1.0 <= depth;
        history.bucket = (used + f64::from(has_token), elapsed);
        (!has_token).then_some(refusal)
    }

    fn receive(&self, packet: Packet) -> Option<Reply> {
        let Packet::Message(ticket, record) = packet else {
            return Some(Reply::Pong);
        };
        let mut history = self.history.lock();
        history.received_bytes += record.message.size();
        let Some(refusal) = self.find_refusal(&record, &mut history) else {
            history.accepted.push((self.started_at.elapsed(), record));
            return Some(Reply::Response(ticket, Response::Delivered));
        };
        history.refusal_count += 1;
        let error = ConnectorError::refused("refused");
        let response = match refusal {
            Refusal::Reject => Response::Rejected(error),
            Refusal::Throttle => Response::Throttled(error),
            Refusal::Fail => Response::Unavailable(error),
            Refusal::Disconnect => return Some(Reply::Disconnect),
            Refusal::Discard => return None,
        };
        Some(Reply::Response(ticket, response))
    }

    async fn serve(
        &self,
        OutputContext { outbox, .. }: OutputContext,
    ) -> Result<(), ConnectorError> {
        let scenario = &self.scenario;
        let one_way = scenario.round_trip / 2;
        self.history.lock().connection_count += 1;
        sleep(scenario.round_trip * 2).await;
        outbox.set_connected(scenario.max_in_flight);
        let mut uplink = VecDeque::<(Instant, Packet)>::new();
        let mut downlink = VecDeque::<(Instant, Reply)>::new();
        let (mut link_free_at, mut is_open) = (Instant::now(), true);
        loop {
            let now = Instant::now();
            while let Some((at, packet)) = uplink.pop_front_if(|(at, _)| *at <= now) {
                if let Some(reply) = is_open.then(|| self.receive(packet)).flatten() {
                    is_open = !matches!(reply, Reply::Disconnect);
                    let delay = scenario
                        .response_delay
                        .filter(|(from, _)| at >= self.started_at + *from)
                        .filter(|_| matches!(reply, Reply::Response(..)));
                    let arrives_at = at + one_way + delay.map_or_default(|(_, delay)| delay);
                    let index = downlink.partition_point(|(other, _)| *other <= arrives_at);
                    downlink.insert(index, (arrives_at, reply));
                }
            }
            while let Some((_, reply)) = downlink.pop_front_if(|(at, _)| *at <= now) {
                match reply {
                    Reply::Response(ticket, response) => outbox.respond(ticket, response),
                    Reply::Pong => outbox.record_pong(),
                    Reply::Disconnect => return Err(ConnectorError::unreachable("closed")),
                }
            }
            let arrivals = [
                uplink.front().map(|it| it.0),
                downlink.front().map(|it| it.0),
            ];
            let next_arrival = arrivals.into_iter().flatten().min();
            let request = tokio::select! {
                biased;
                request = outbox.next_request(true) => request,
                () = sleep_until(next_arrival.unwrap_or(now)), if next_arrival.is_some() => continue,
            };
            let (bytes, packet) = match request {
                Request::Send(ticket, record) => {
                    (record.message.size(), Packet::Message(ticket, record))
                }
                // As in HTTP, a protocol with one request at a time has no ping.
                Request::Ping if scenario.max_in_flight > 1 => (2, Packet::Ping),
                Request::Ping | Request::Abandon(_) => continue,
                Request::Close => return Ok(()),
            };
            let transfer = Duration::from_secs_f64(bytes as f64 / scenario.bytes_per_second);
            link_free_at = link_free_at.max(Instant::now()) + transfer;
            uplink.push_back((link_free_at + one_way, packet));
            let mut history = self.history.lock();
            history.peak_in_flight = history.peak_in_flight.max(uplink.len() + downlink.len());
        }
    }

    async fn wait_for_reset(&self) {
        let Some(interval) = self.scenario.reset_interval else {
            return std::future::pending().await;
        };
        let reset_count = self.started_at.elapsed().div_duration_f64(interval) as u32;
        sleep_until(self.started_at + interval * (reset_count + 1)).await;
    }
}

impl Output for Destination {
    fn capabilities(&self) -> OutputCapabilities {
        OutputCapabilities {
            response_timeout: Duration::from_secs(15),
            ..OutputCapabilities::default()
        }
    }

    fn prepare_message(&self, record: Record) -> Result<WireMessage, InvalidRecordError> {
        Ok(record.message.into())
    }

    fn run(&self, context: OutputContext) -> RunFuture<'_> {
        Box::pin(async {
            tokio::select! {
                biased;
                result = self.serve(context) => result,
                () = self.wait_for_reset() => Err(ConnectorError::unreachable("reset")),
            }
        })
    }

    fn describe_timeout(&self, _: &str, _: Duration, _: bool) -> ConnectorError {
        ConnectorError::unreachable("timeout")
    }

    fn test_connection<'a>(&'a self, _: &'a GatewayContext) -> RunFuture<'a> {
        Box::pin(async { Ok(()) })
    }
}
