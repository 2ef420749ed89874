//! Runs one session: serves the engine's requests, and reacts to commands and the primary host.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::command::{self, Command};
use super::host::HostChange;
use super::publisher::Publisher;
use super::table::UpdateMode;
use crate::connector::{ConnectorError, ReplayCause, Request, Response, Ticket};
use crate::connectors::mqtt::confirmations::Confirmations;
use crate::connectors::mqtt::framed::READ_BYTES;
use crate::connectors::mqtt::packet::{Packet, Publish};
use crate::model::Record;

pub(super) const MAX_IN_FLIGHT: usize = 512;
const DEVICE_CHECK_INTERVAL: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq)]
enum RebirthRequest {
    /// It waits for the rate limit on rebirths. Data is sent meanwhile.
    Deferred,
    /// It waits for the records in flight. No data is sent meanwhile.
    Due,
}

/// A record that needs a rebirth, and waits for the rate limit.
struct HeldRecord {
    ticket: Ticket,
    record: Record,
    /// It is sent at this time in any case, so that the engine's response timeout does not expire.
    deadline: Instant,
}

pub(super) struct Node<'a> {
    publisher: Publisher<'a>,
    confirmations: Confirmations,
    unconfirmed_tickets: VecDeque<Ticket>,
    /// The number of the ping that the engine asked for.
    requested_ping: Option<u64>,
    /// The engine's ping must follow `held_record`.
    is_ping_due: bool,
    rebirth_request: Option<RebirthRequest>,
    held_record: Option<HeldRecord>,
    /// The broker has confirmed the session's first births.
    is_established: bool,
    devices_checked_at: Instant,
}

impl<'a> Node<'a> {
    pub(super) fn new(publisher: Publisher<'a>) -> Self {
        Self {
            publisher,
            confirmations: Confirmations::default(),
            unconfirmed_tickets: VecDeque::new(),
            requested_ping: None,
            is_ping_due: false,
            rebirth_request: None,
            held_record: None,
            is_established: false,
            devices_checked_at: Instant::now(),
        }
    }

    /// Returns `Ok` when the engine asks to close.
    pub(super) async fn run(mut self) -> Result<(), ConnectorError> {
        let (output, outbox) = (self.publisher.output, &self.publisher.context.outbox);
        self.publish_births_and_replay(ReplayCause::Reconnect)?;
        loop {
            if self.process_packets()? == Some(HostChange::Offline) {
                return Err(self.leave_broker().await);
            }
            self.publish_due_births()?;
            if self.is_ping_due && self.held_record.is_none() {
                let session = &mut self.publisher.connection.session;
                session.send_ping();
                (self.requested_ping, self.is_ping_due) = (Some(session.ping_count), false);
            }
            let has_capacity = self.has_capacity();
            let request = match outbox.try_next_request(has_capacity) {
                Some(request) => request,
                None => {
                    let session = &mut self.publisher.connection.session;
                    self.confirmations.request(session);
                    session.is_awaiting_acks = !self.unconfirmed_tickets.is_empty();
                    tokio::select! {
                        biased;
                        progress = session.wait_for_io() => {
                            progress?;
                            continue;
                        }
                        request = outbox.next_request(has_capacity) => request,
                    }
                }
            };
            match request {
                Request::Send(ticket, record) => self.publish_or_hold_record(ticket, record),
                Request::Ping => self.is_ping_due = true,
                Request::Abandon(ticket) => {
                    self.held_record.take_if(|held| held.ticket == ticket);
                }
                Request::Close => {
                    self.publisher.connection.close(output).await;
                    return Ok(());
                }
            }
        }
    }

    fn has_capacity(&self) -> bool {
        let session = &self.publisher.connection.session;
        session.pong_count >= self.publisher.birth_ping
            && session.framed.unsent_bytes() < READ_BYTES
            && self.rebirth_request != Some(RebirthRequest::Due)
            && self.held_record.is_none()
    }

    fn publish_births_and_replay(&mut self, cause: ReplayCause) -> Result<(), ConnectorError> {
        let context = self.publisher.context;
        (self.publisher.state).read_ahead(context, UpdateMode::Replace);
        context.outbox.start_replay(cause);
        (self.publisher.publish_births()).map_err(ConnectorError::refused)
    }

    fn publish_due_births(&mut self) -> Result<(), ConnectorError> {
        let is_allowed = self.publisher.is_rebirth_allowed();
        if is_allowed && self.rebirth_request.is_some() {
            self.rebirth_request = Some(RebirthRequest::Due);
        }
        let is_due = |held: &mut HeldRecord| is_allowed || held.deadline <= Instant::now();
        if let Some(held) = self.held_record.take_if(is_due) {
            self.publish_record(held.ticket, &held.record);
        }
        if self.rebirth_request == Some(RebirthRequest::Due) {
            // The replay must include the records that are in flight.
            if self.unconfirmed_tickets.is_empty() && self.held_record.is_none() {
                self.rebirth_request = None;
                self.publish_births_and_replay(ReplayCause::Request)?;
            }
        } else if self.devices_checked_at.elapsed() >= DEVICE_CHECK_INTERVAL {
            self.devices_checked_at = Instant::now();
            self.publisher.check_devices()?;
        }
        Ok(())
    }

    fn request_rebirth(&mut self) {
        self.rebirth_request.get_or_insert(RebirthRequest::Deferred);
    }

    fn publish_or_hold_record(&mut self, ticket: Ticket, record: Record) {
        if self.publisher.is_rebirth_allowed() || !self.publisher.needs_rebirth(&record) {
            return self.publish_record(ticket, &record);
        }
        let connection = &self.publisher.output.dialers[0].connection;
        self.held_record = Some(HeldRecord {
            ticket,
            record,
            deadline: Instant::now() + connection.get_response_timeout() / 2,
        });
    }

    fn publish_record(&mut self, ticket: Ticket, record: &Record) {
        let outbox = &self.publisher.context.outbox;
        let result = self.publisher.publish_record(record);
        let record_bytes = record.message.size();
        outbox.record_encoded_size(record_bytes, result.as_ref().map_or(0, |bytes| *bytes));
        if let Err(error) = result {
            return outbox.respond(ticket, Response::Invalid(error.to_string()));
        }
        self.unconfirmed_tickets.push_back(ticket);
        if self.confirmations.record_publish(ticket, record_bytes) >= outbox.get_group_bytes() {
            (self.confirmations).request(&mut self.publisher.connection.session);
        }
    }

    /// Handles the buffered packets, up to one that shows the primary host as offline.
    fn process_packets(&mut self) -> Result<Option<HostChange>, ConnectorError> {
        let result = loop {
            match self.publisher.connection.receive_packet() {
                Ok(Some(Packet::Publish(publish))) => match self.handle_message(&publish) {
                    Some(HostChange::Online) => self.request_rebirth(),
                    Some(HostChange::Offline) => break Ok(Some(HostChange::Offline)),
                    None => {}
                },
                Ok(Some(Packet::Oversize(_, bytes))) => {
                    let error = command::CommandError::TooLarge { bytes };
                    self.publisher.context.reporter.report_error(error);
                }
                Ok(Some(_)) => {}
                Ok(None) => break Ok(None),
                Err(disconnect) => break Err(disconnect.into()),
            }
        };
        self.report_confirmations();
        result
    }

    fn report_confirmations(&mut self) {
        let outbox = &self.publisher.context.outbox;
        let session = &self.publisher.connection.session;
        if !self.is_established && session.pong_count >= self.publisher.birth_ping {
            self.is_established = true;
            outbox.set_connected(MAX_IN_FLIGHT);
        }
        while let Some(last) = self.confirmations.pop_confirmed(session) {
            while let Some(ticket) = self.unconfirmed_tickets.pop_front_if(|it| *it <= last) {
                outbox.respond(ticket, Response::Delivered);
            }
        }
        let pong_count = session.pong_count;
        self.publisher.state.birth_monitor.record_pongs(pong_count);
        if (self.requested_ping.take_if(|ping| *ping <= pong_count)).is_some() {
            outbox.record_pong();
        }
    }

    fn handle_message(&mut self, publish: &Publish) -> Option<HostChange> {
        let Publisher {
            output, context, ..
        } = self.publisher;
        if Some(&publish.message.topic) == output.state_topic.as_ref() {
            let host = &mut self.publisher.connection.host;
            let result = host.apply_message(&publish.message.payload);
            return result
                .inspect_err(|error| context.reporter.report_error(error))
                .ok()?;
        }
        match Command::parse(publish, &output.node_id) {
            Ok(command) => {
                if command.requests_rebirth {
                    self.request_rebirth();
                }
                let table = &self.publisher.state.table;
                command.submit_writes(table, self.is_established, output, context);
            }
            Err(error) => context.reporter.report_error(error),
        }
        None
    }

    /// Ends the session, and selects the next broker.
    async fn leave_broker(mut self) -> ConnectorError {
        let Publisher {
            output,
            connection,
            state,
            ..
        } = &mut self.publisher;
        connection.close(output).await;
        state.broker_index = (state.broker_index + 1) % output.dialers.len();
        let broker = &connection.session.broker;
        ConnectorError {
            retry_after: Some(Duration::ZERO),
            ..ConnectorError::unreachable(format!("the primary host went offline on {broker}"))
        }
    }
}
