//! Publishes births, data and deaths, with the session's sequence number.

use std::time::{Duration, Instant};

use bytestring::ByteString;
use prost::Message as _;

use super::compression::{PayloadCompression, PayloadCompressor};
use super::dial::Connection;
use super::payload::{Metric, MetricType, MetricValue, Payload, REBIRTH_METRIC, get_timestamp};
use super::sample::{Sample, SampleError};
use super::table::{Update, UpdateMode};
use super::{NodeState, SparkplugOutput};
use crate::connector::{ConnectorError, OutputContext};
use crate::connectors::mqtt::framed::PublishError;
use crate::connectors::mqtt::packet::PublishOptions;
use crate::model::{Message, Record};

/// A device dies after its queued good values, or after this time if no bad ones follow them.
const MAX_DEATH_DELAY: Duration = Duration::from_secs(3);
/// Rebirths are this far apart, after a burst of `REBIRTH_BURST`.
const REBIRTH_INTERVAL: Duration = Duration::from_secs(5);
const REBIRTH_BURST: u32 = 5;

/// Why a record was not published.
#[derive(Debug, thiserror::Error)]
pub(super) enum RecordError {
    #[error(transparent)]
    Sample(#[from] SampleError),
    #[error("cannot publish the {message_type}: {source}")]
    Publish {
        message_type: &'static str,
        source: PublishError,
    },
}

pub(super) struct Publisher<'a> {
    pub output: &'a SparkplugOutput,
    pub context: &'a OutputContext,
    pub state: &'a mut NodeState,
    pub connection: Connection,
    /// The number of the ping that follows the last births of the whole node.
    pub birth_ping: u64,
    next_seq: u8,
    /// Advances by `REBIRTH_INTERVAL` with each NBIRTH.
    rebirth_clock: Instant,
    updates: Vec<Update>,
    compressor: Option<PayloadCompressor>,
}

impl<'a> Publisher<'a> {
    pub(super) fn new(
        output: &'a SparkplugOutput,
        context: &'a OutputContext,
        state: &'a mut NodeState,
        connection: Connection,
    ) -> Self {
        Self {
            output,
            context,
            state,
            connection,
            birth_ping: 0,
            next_seq: 0,
            rebirth_clock: Instant::now(),
            updates: Vec::new(),
            compressor: (output.compression == PayloadCompression::Deflate)
                .then(PayloadCompressor::new),
        }
    }

    pub(super) fn is_rebirth_allowed(&self) -> bool {
        self.rebirth_clock <= Instant::now() + REBIRTH_INTERVAL * REBIRTH_BURST
    }

    /// Whether `publish_record` would publish an NBIRTH. Adds the record's metrics to the table.
    pub(super) fn needs_rebirth(&mut self, record: &Record) -> bool {
        self.state.apply_config(self.context);
        let table = &mut self.state.table;
        let index = Sample::parse(record)
            .and_then(|sample| table.apply_sample(&sample, UpdateMode::Define, &mut self.updates));
        let needs_birth = |index: usize| {
            let device = &table.devices[index];
            !device.is_born || device.has_outdated_birth
        };
        index.is_ok_and(needs_birth) && self.find_outdated_births()
    }

    /// Reads ahead, and returns whether a device that is born needs another birth.
    fn find_outdated_births(&mut self) -> bool {
        self.state.read_ahead(self.context, UpdateMode::Define);
        let mut devices = self.state.table.devices.values();
        devices.any(|device| device.is_born && device.has_outdated_birth)
    }

    /// Publishes the NBIRTH, and a DBIRTH for each device that is not offline.
    pub(super) fn publish_births(&mut self) -> Result<(), RecordError> {
        let now = Instant::now();
        let max_clock = now + REBIRTH_INTERVAL * REBIRTH_BURST;
        self.rebirth_clock = self.rebirth_clock.clamp(now, max_clock) + REBIRTH_INTERVAL;
        self.next_seq = 0;
        let not_requested = MetricValue::Boolean(false);
        let metrics = [
            Metric::from_bd_seq(self.connection.bd_seq),
            Metric::from_name(REBIRTH_METRIC, MetricType::Boolean, not_requested),
        ];
        let timestamp = Some(get_timestamp());
        let metrics = metrics.map(|metric| Metric {
            timestamp,
            ..metric
        });
        let topic = self.output.node_id.format_topic("NBIRTH");
        self.publish("NBIRTH", topic, metrics.into())?;
        (self.state.table.devices.values_mut()).for_each(|device| device.is_born = false);
        self.state.table.update_health();
        self.publish_missing_births();
        let session = &mut self.connection.session;
        session.send_ping();
        session.set_pending_upload(session.framed.unsent_bytes());
        self.birth_ping = session.ping_count;
        Ok(())
    }

    fn publish_missing_births(&mut self) {
        for index in 0..self.state.table.devices.len() {
            let device = &self.state.table.devices[index];
            if !device.is_born
                && device.offline_since.is_none()
                && (device.is_write_only()
                    || (device.metrics.get_states().iter()).any(|it| it.current.is_some()))
                && let Err(error) = self.publish_device_birth(index)
            {
                self.context.reporter.report_error(error);
            }
        }
    }

    fn publish_device_birth(&mut self, device_index: usize) -> Result<(), RecordError> {
        let birth_bytes = loop {
            let device = &mut self.state.table.devices[device_index];
            let metrics = device.list_birth_metrics(self.output.allows_writes, get_timestamp());
            match self.publish_for_device("DBIRTH", device_index, metrics) {
                Ok(bytes) => break bytes,
                // Otherwise one long text would make all later events of the device dead letters.
                Err(RecordError::Publish {
                    source: PublishError::PacketTooLarge { bytes, limit },
                    ..
                }) if self
                    .state
                    .table
                    .shrink_birth(device_index, bytes - limit, 0) => {}
                Err(error) => return Err(error),
            }
        };
        let ping_count = self.connection.session.ping_count;
        (self.state.birth_monitor).record_birth(device_index, birth_bytes, ping_count);
        let device = &mut self.state.table.devices[device_index];
        (device.is_born, device.has_outdated_birth) = (true, false);
        Ok(())
    }

    /// Applies a config change, and publishes the births and deaths that are due.
    pub(super) fn check_devices(&mut self) -> Result<(), ConnectorError> {
        self.state.apply_config(self.context);
        self.state.table.update_health();
        let mut needs_rebirth = false;
        for index in 0..self.state.table.devices.len() {
            let device = &mut self.state.table.devices[index];
            let is_active = std::mem::take(&mut device.is_active);
            let is_dead = device.offline_since.is_some_and(|since| {
                !is_active && (!device.has_good_value || since.elapsed() > MAX_DEATH_DELAY)
            });
            if device.is_born && is_dead {
                device.is_born = false;
                self.publish_for_device("DDEATH", index, Vec::new())
                    .map_err(ConnectorError::refused)?;
            } else {
                needs_rebirth |= device.is_born && device.has_outdated_birth;
            }
        }
        if needs_rebirth && self.is_rebirth_allowed() {
            self.publish_births().map_err(ConnectorError::refused)?;
        }
        Ok(())
    }

    /// Publishes the record after any birth that it needs, and returns the size of its DDATA.
    pub(super) fn publish_record(&mut self, record: &Record) -> Result<usize, RecordError> {
        self.state.apply_config(self.context);
        let sample = Sample::parse(record)?;
        let table = &mut self.state.table;
        let index = table.apply_sample(&sample, UpdateMode::Replace, &mut self.updates)?;
        let device = &mut table.devices[index];
        let has_good_value = self.updates.iter().any(|update| update.value.is_good());
        device.is_active |= has_good_value;
        let is_dead = !device.is_born && device.offline_since.is_some();
        if is_dead && !has_good_value {
            // The DDEATH stands for the bad values of an offline device.
            if self.updates.is_empty() || device.source.is_none() {
                return Ok(0);
            }
            table.update_health();
            if table.devices[index].offline_since.is_some() {
                return Ok(0);
            }
        }
        let device = &table.devices[index];
        if self.updates.is_empty() && (device.is_born || !device.is_write_only()) {
            return Ok(0);
        }
        if !device.is_born || device.has_outdated_birth {
            self.publish_births_for(index)?;
        }
        if self.updates.is_empty() {
            return Ok(0);
        }
        let (device, time_ms) = (&mut self.state.table.devices[index], sample.get_time_ms());
        let metrics = self.updates.drain(..).map(|update| {
            let state = &mut device.metrics[update.metric_index];
            let mut metric = state.build_update(&update.value, time_ms, update.is_historical);
            state.flag_time(&mut metric, sample.is_time_unsynchronized);
            metric
        });
        let metrics = metrics.collect();
        self.publish_for_device("DDATA", index, metrics)
    }

    /// Makes the host's view of one device current. The births cover the queued records too.
    fn publish_births_for(&mut self, device_index: usize) -> Result<(), RecordError> {
        match self.find_outdated_births() {
            true => self.publish_births()?,
            false => self.publish_missing_births(),
        }
        // An offline device is born for its backlog, and dies again after it.
        match self.state.table.devices[device_index].is_born {
            true => Ok(()),
            false => self.publish_device_birth(device_index),
        }
    }

    fn publish_for_device(
        &mut self,
        message_type: &'static str,
        device_index: usize,
        metrics: Vec<Metric>,
    ) -> Result<usize, RecordError> {
        let device_id = &self.state.table.devices.keys()[device_index];
        let topic = (self.output.node_id).format_device_topic(message_type, device_id);
        self.publish(message_type, topic, metrics)
    }

    /// Publishes at QoS 0, not retained. A failure leaves the sequence number unused.
    fn publish(
        &mut self,
        message_type: &'static str,
        topic: ByteString,
        metrics: Vec<Metric>,
    ) -> Result<usize, RecordError> {
        let payload = Payload {
            timestamp: Some(get_timestamp()),
            metrics,
            seq: Some(self.next_seq.into()),
            ..Payload::default()
        };
        let encoded = payload.encode_to_vec();
        let compressor = self.compressor.as_mut();
        let compressed = compressor.and_then(|it| it.compress_payload(&encoded, payload.seq));
        let message = Message::new(topic, compressed.unwrap_or(encoded));
        (self.connection.session.framed)
            .publish(&message, &PublishOptions::default(), None)
            .map_err(|source| RecordError::Publish {
                message_type,
                source,
            })?;
        self.next_seq = self.next_seq.wrapping_add(1);
        Ok(message.size())
    }
}
