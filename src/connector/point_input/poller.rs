//! One run of a point input. It polls each device when due, and between requests it writes commands
//! and passes on the notifications of subscribed devices.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use tracing::debug;

use super::dispatcher::CommandDispatcher;
use super::journal_thread::JournalThread;
use super::notifier::Notifier;
use super::source::PointSource;
use crate::connector::{ConnectorError, InputContext};
use crate::model::Event;
use crate::points::{Device, DeviceTable, OfflinePolicy, Poll, PollActivity, PollScheduler};
use crate::util::backoff::Backoff;

/// The longest delay between a poll and the update of the input's status.
const STATUS_INTERVAL: Duration = Duration::from_millis(500);
/// Limits the command events between two poll requests, so that commands cannot starve polls.
const MAX_CONSECUTIVE_COMMAND_EVENTS: usize = 16;
/// The wait when no point is polled.
const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);

pub(super) struct Poller<'a, S: PointSource> {
    source: &'a S,
    session: S::Session,
    table: &'a DeviceTable<S::Point>,
    devices: &'a [Device<S::Point>],
    offline_policy: OfflinePolicy,
    context: InputContext,
    dispatcher: CommandDispatcher<'a, S>,
    poll: Poll,
    notifier: Notifier,
    /// `Some` while resetting the connection has not helped: the next reset, and the later delays.
    next_reset: Option<(Instant, Backoff)>,
    /// `Some` while the published status is out of date.
    status_due_at: Option<Instant>,
}

impl<'a, S: PointSource> Poller<'a, S> {
    pub(super) fn new(
        source: &'a S,
        table: &'a DeviceTable<S::Point>,
        offline_policy: OfflinePolicy,
        journal: &'a JournalThread,
        context: InputContext,
    ) -> Self {
        let devices = table.devices();
        Self {
            table,
            source,
            session: source.create_session(&context.gateway_context),
            devices,
            offline_policy,
            dispatcher: CommandDispatcher::new(source, devices, journal, context.reporter.clone()),
            context,
            poll: Poll::default(),
            notifier: Notifier::default(),
            next_reset: None,
            status_due_at: None,
        }
    }

    pub(super) async fn run(&mut self) -> Result<(), ConnectorError> {
        let start_delay = self.source.connect(&mut self.session).await?;
        self.context.reporter.set_connected();
        let intervals = self.devices.iter().map(|device| {
            let intervals = device.descriptor.group_intervals();
            intervals.filter(|_| !device.is_subscribed()).collect()
        });
        let start = Instant::now() + start_delay;
        let mut scheduler = PollScheduler::new(intervals.collect(), start);
        if !S::STAGGERS_POLLS {
            scheduler.align_first_polls(start);
        }
        self.table.record_activity(PollActivity {
            completed_at: start,
            duration: Duration::ZERO,
        });
        self.publish_status();
        self.submit_notifications().await?;
        while !self.context.stop.is_cancelled() {
            let now = Instant::now();
            if self.status_due_at.is_some_and(|due_at| due_at <= now) {
                self.publish_status();
            }
            match scheduler.find_next_poll() {
                Some((due_at, index)) if due_at <= now => {
                    self.poll_device(&self.devices[index], &mut scheduler)
                        .await?;
                }
                Some((due_at, _)) => self.wait_for_next_poll(due_at).await?,
                None => self.wait_for_next_poll(now + IDLE_TIMEOUT).await?,
            }
        }
        if self.notifier.is_committing() {
            // Nothing is acknowledged after a stop, so the result changes nothing.
            let _ = self.notifier.wait_for_commit().await;
        }
        self.source.disconnect(&mut self.session).await;
        Ok(())
    }

    /// After an `error`, every device is reported as unreachable.
    pub(super) fn finish(mut self, error: Option<&ConnectorError>) {
        if let Some(error) = error {
            for device in self.devices {
                if device.is_subscribed() {
                    device.retain_readings();
                }
                self.send_events(device.record_connection_failure(&error.message));
            }
        }
        self.publish_status();
        // The input's own alarm covers its devices, and the next config may not have them.
        for device in self.devices {
            self.context
                .reporter
                .set_component_alarm(device.name(), None);
        }
        self.notifier.report_clock_offset(0, &self.context);
        self.source.close_session(self.session);
    }

    /// Returns at `poll_due_at`, or earlier after handling one event.
    async fn wait_for_next_poll(&mut self, poll_due_at: Instant) -> Result<(), ConnectorError> {
        let other_deadlines = self
            .status_due_at
            .into_iter()
            .chain(self.dispatcher.get_next_repeat_time());
        let deadline = other_deadlines.fold(poll_due_at, Instant::min);
        tokio::select! {
            biased;
            () = self.context.stop.cancelled() => {}
            event = self.dispatcher.wait_for_event(&mut self.context.direct_receiver) => {
                self.dispatcher.handle_event(&mut self.session, event).await;
            }
            result = self.notifier.wait_for_commit() => {
                result?;
                self.source.confirm_commit(&mut self.session);
            }
            () = self.source.wait_for_event(&mut self.session) => {
                self.source.handle_events(&mut self.session).await;
            }
            () = tokio::time::sleep_until(deadline.into()) => {}
        }
        self.dispatcher.write_due_repeats(&mut self.session).await;
        self.submit_notifications().await
    }

    async fn submit_notifications(&mut self) -> Result<(), ConnectorError> {
        if !self.notifier.is_committing()
            && !self.context.stop.is_cancelled()
            && let Some(batch) = self.source.take_notifications(&mut self.session).await?
        {
            self.notifier.submit_batch(batch, self.table, &self.context);
            self.status_due_at
                .get_or_insert_with(|| Instant::now() + STATUS_INTERVAL);
        }
        Ok(())
    }

    async fn handle_ready_events(&mut self) -> Result<(), ConnectorError> {
        for _ in 0..MAX_CONSECUTIVE_COMMAND_EVENTS {
            match self
                .dispatcher
                .wait_for_event(&mut self.context.direct_receiver)
                .now_or_never()
            {
                Some(event) => self.dispatcher.handle_event(&mut self.session, event).await,
                None => break,
            }
        }
        self.dispatcher.write_due_repeats(&mut self.session).await;
        self.source.handle_events(&mut self.session).await;
        if let Some(result) = self.notifier.wait_for_commit().now_or_never() {
            result?;
            self.source.confirm_commit(&mut self.session);
        }
        self.submit_notifications().await
    }

    async fn poll_device(
        &mut self,
        device: &Device<S::Point>,
        scheduler: &mut PollScheduler,
    ) -> Result<(), ConnectorError> {
        let started_at = Instant::now();
        scheduler.begin_poll(
            device.index,
            device.is_offline(),
            started_at,
            &mut self.poll,
        );
        self.source
            .begin_poll(&mut self.session, device, &mut self.poll);
        loop {
            self.handle_ready_events().await?;
            if self.context.stop.is_cancelled() {
                return Ok(());
            }
            let requested_at = Instant::now();
            let flow = self
                .source
                .read_points(&mut self.session, device, &mut self.poll)
                .await?;
            let completed_at = Instant::now();
            self.table.record_activity(PollActivity {
                completed_at,
                duration: completed_at - requested_at,
            });
            if flow.is_break() {
                self.finish_poll(device, started_at, scheduler);
                return Ok(());
            }
            device.store_bad_samples(&mut self.poll);
        }
    }

    fn finish_poll(
        &mut self,
        device: &Device<S::Point>,
        started_at: Instant,
        scheduler: &mut PollScheduler,
    ) {
        let is_unanswered = self.poll.get_no_response_error().is_some();
        let is_other_device_online = is_unanswered
            && self
                .devices
                .iter()
                .any(|other| other.index != device.index && other.is_online());
        let outcome =
            device.finish_poll(&mut self.poll, self.offline_policy, is_other_device_online);
        let now = Instant::now();
        scheduler.set_probe_time(device.index, outcome.probe_delay.map(|delay| now + delay));
        scheduler.schedule_follow_up(device.index, &self.poll, now);
        if outcome.probe_delay.is_some() {
            self.dispatcher.cancel_repeats(device);
            scheduler.throttle_probes(now, (now - started_at) * is_other_device_online.into());
        }
        let status_due_at = match outcome.has_online_changed {
            true => now,
            false => now + STATUS_INTERVAL,
        };
        self.status_due_at = Some(
            self.status_due_at
                .map_or(status_due_at, |at| at.min(status_due_at)),
        );
        self.send_events(outcome.events);
        if is_unanswered {
            self.reset_connection_if_unresponsive(now);
        } else if self.poll.has_response() {
            self.next_reset = None;
        }
    }

    /// A converter can hang, and a router can drop a connection's state, with the socket still open.
    fn reset_connection_if_unresponsive(&mut self, now: Instant) {
        let mut polled_devices = self.devices.iter().filter(|device| device.is_polled());
        if !polled_devices.all(Device::is_unresponsive) {
            return;
        }
        let (due_at, backoff) = self
            .next_reset
            .get_or_insert((now, self.offline_policy.create_backoff()));
        if *due_at <= now {
            *due_at = now + backoff.next_delay();
            debug!("no device responds; resetting the connection");
            self.source.reset_connection(&mut self.session);
        }
    }

    fn send_events(&self, events: Vec<Event>) {
        if !events.is_empty() {
            self.context.sink.try_send(events);
        }
    }

    fn publish_status(&mut self) {
        let reporter = &self.context.reporter;
        let statuses = self
            .devices
            .iter()
            .map(|device| (device.name().to_owned(), device.get_status()));
        let statuses: Vec<_> = statuses.collect();
        for (name, status) in &statuses {
            let error = status
                .error
                .as_ref()
                .filter(|_| status.online == Some(false));
            let alarm = error.map(|error| {
                let unit = status.unit.map_or_default(|unit| format!(" (unit {unit})"));
                format!("device `{name}`{unit} is offline: {error}")
            });
            reporter.set_component_alarm(name, alarm);
        }
        reporter.update_details(|details| {
            details.skipped_polls = Some(
                statuses
                    .iter()
                    .map(|(_, status)| status.skipped_polls)
                    .sum(),
            );
            details.devices = Some(statuses.into_iter().collect());
        });
        self.status_due_at = None;
    }
}
