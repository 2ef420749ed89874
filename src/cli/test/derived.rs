//! The events that computed inputs and alarms derive from the polls in a test.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::Context;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use crate::config::{ALARM_SOURCE, ValidatedConfig};
use crate::connector::ConfigSnapshot;
use crate::connectors::computed;
use crate::model::{Event, Timestamp};
use crate::points::alarm::{AlarmTable, BindMode, list_matches};
use crate::points::{
    BadQuality, CurrentReading, Decimal, DeviceDescriptor, PointPattern, PointReference, Reading,
    Sample, SampleBatch, Value,
};
use crate::simulator::SampleEvent;

#[derive(Deserialize)]
struct PollPayload {
    #[serde(default)]
    values: Map<String, Json>,
    #[serde(default)]
    bad: Map<String, Json>,
}

struct EventDeriver<'a> {
    config: &'a ValidatedConfig,
    snapshot: Arc<ConfigSnapshot>,
    /// The latest reading of each point that an event of the test has supplied.
    readings: HashMap<String, Reading>,
    alarms: AlarmTable,
    monotonic_ms: u64,
    events: Vec<SampleEvent>,
}

/// Returns `events` with the derived ones inserted, and a message for each alarm whose condition
/// failed. Each event of a point input is one poll, and each computed device is polled once after
/// all events that have the same time.
pub(super) fn add_derived_events(
    config: &ValidatedConfig,
    events: &[SampleEvent],
) -> anyhow::Result<(Vec<SampleEvent>, Vec<String>)> {
    let snapshot = Arc::new(config.create_snapshot());
    let mut alarms = AlarmTable::default();
    let matches = list_matches(&config.alarms, &snapshot.points);
    let mode = BindMode::Permanent;
    alarms.bind_rules(&config.alarms, matches, mode, Timestamp::default(), |_| {
        false
    });
    let mut deriver = EventDeriver {
        config,
        snapshot,
        readings: HashMap::new(),
        alarms,
        monotonic_ms: 0,
        events: Vec::new(),
    };
    let mut previous_ms = None;
    for group in events.chunk_by(|a, b| a.timestamp == b.timestamp) {
        let time = group[0].timestamp;
        let elapsed_ms = previous_ms.map_or(0, |it| time.wall_ms.saturating_sub(it));
        deriver.monotonic_ms += u64::try_from(elapsed_ms).unwrap_or(0);
        previous_ms = Some(time.wall_ms);
        group.iter().try_for_each(|it| deriver.add_event(it))?;
        deriver.poll_computed_devices(time);
    }
    let errors = deriver.alarms.list_errors();
    let warnings = Vec::from_iter(errors.map(|(name, error)| format!("alarms.{name}: {error}")));
    Ok((deriver.events, warnings))
}

impl EventDeriver<'_> {
    fn add_event(&mut self, sample: &SampleEvent) -> anyhow::Result<()> {
        self.events.push(sample.clone());
        let input = &self.config.topology.inputs[sample.input].name;
        if self.snapshot.points.get_table(input).is_none() {
            return Ok(());
        }
        let subject = &sample.event.subject;
        let payload: PollPayload = serde_json::from_slice(&sample.event.payload)
            .with_context(|| format!("the payload on `{subject}` is not a point input's event"))?;
        let values = payload
            .values
            .iter()
            .map(|(name, json)| (name, convert_value(json)));
        let bad_values = payload
            .bad
            .keys()
            .map(|name| (name, Err(BadQuality::Invalid)));
        let (mut device, mut samples) = (None, Vec::new());
        for (point, reading) in values.chain(bad_values) {
            let reference: PointReference = format!("{subject}/{point}").parse()?;
            let points = &self.snapshot.points;
            points.check_pattern(&PointPattern::from(&reference))?;
            if let Some(handle) = points.find_point(&reference) {
                self.readings.insert(reference.to_string(), reading.clone());
                samples.push(Sample {
                    point_index: handle.point_index,
                    reading,
                });
                device = Some(handle.device);
            }
        }
        if let Some(device) = device {
            let time = sample.timestamp;
            self.update_alarms(&device, &SampleBatch { time, samples });
        }
        Ok(())
    }

    fn poll_computed_devices(&mut self, time: Timestamp) {
        for (index, input) in self.config.inputs.iter().enumerate() {
            let table = input.connector.points();
            let table = table.filter(|_| input.type_name == computed::CONNECTOR_TYPE.name);
            let catalog = table.map_or_default(|table| table.watch_catalog().borrow().clone());
            for device in &catalog.devices {
                let samples = self.evaluate_device(&input.name, device);
                let batch = SampleBatch { time, samples };
                if let Some(payload) = batch.encode_event(device) {
                    self.events.push(SampleEvent {
                        input: index,
                        event: Event::new(format!("{}/{}", input.name, device.name), payload),
                        timestamp: time,
                    });
                    self.update_alarms(device, &batch);
                }
            }
        }
    }

    /// Omits a point that has a source without a reading.
    fn evaluate_device(&self, input: &str, device: &DeviceDescriptor) -> Vec<Sample> {
        let points = device.point_set.points.iter().enumerate();
        let samples = points.filter_map(|(point_index, point)| {
            let reference = PointReference {
                input: input.to_owned(),
                device: device.name.clone(),
                point: point.name.to_string(),
            };
            match self.evaluate_point(&reference)? {
                CurrentReading::Available(reading) => Some(Sample {
                    point_index,
                    reading,
                }),
                CurrentReading::Pending | CurrentReading::Stale => None,
            }
        });
        samples.collect()
    }

    /// `None` unless `reference` is a computed point.
    fn evaluate_point(&self, reference: &PointReference) -> Option<CurrentReading> {
        computed::evaluate_point(&self.snapshot, reference, &|source| {
            let reading = self.readings.get(&source.to_string()).cloned();
            (reading.map(CurrentReading::Available))
                .or_else(|| self.evaluate_point(source))
                .unwrap_or(CurrentReading::Pending)
        })
    }

    fn update_alarms(&mut self, device: &Arc<DeviceDescriptor>, batch: &SampleBatch) {
        self.alarms.apply_batch(device, batch, self.monotonic_ms);
        let mut inputs = self.config.topology.inputs.iter();
        let input = inputs.rposition(|input| input.name == ALARM_SOURCE);
        while self.alarms.has_transitions() {
            let transitions = self.alarms.peek_transitions(usize::MAX);
            self.alarms.remove_transitions(transitions.len());
            self.events
                .extend(transitions.iter().filter_map(|transition| {
                    Some(SampleEvent {
                        input: input?,
                        event: transition.to_event(&self.config.gateway.id)?,
                        timestamp: batch.time,
                    })
                }));
        }
    }
}

fn convert_value(json: &Json) -> Reading {
    match json {
        Json::Null => Err(BadQuality::Invalid),
        Json::Bool(flag) => Ok(Value::Bool(*flag)),
        _ => Ok(match json.as_number().and_then(Decimal::from_json) {
            Some(number) => Value::Number(number),
            None => Value::Other(Box::new(json.clone())),
        }),
    }
}
