//! Parses a queued record into the readings of one device.

use std::borrow::Cow;

use serde::Deserialize;
use serde::de::IgnoredAny;

use super::value::SampleValue;
use crate::model::{Priority, Record, parse_iso8601, trim_json_padding};
use crate::points::{FlattenError, Readings};

const CONNECTOR_HEADER: &str = "x-tagferry-connector";
const MAX_NAME_BYTES: usize = 1024;

/// Why a record cannot be sent.
#[derive(Debug, thiserror::Error)]
pub(super) enum SampleError {
    #[error("Sparkplug needs a JSON payload, and this one is invalid: {0}")]
    InvalidJson(#[from] serde_json::Error),
    #[error(
        "the payload is a list, or has no number, boolean or text to send as a metric; reshape it with `data` or `split` in the route"
    )]
    NoMetrics,
    #[error("the payload cannot be flattened: {0}; reshape it with `data` in the route")]
    Flatten(#[from] FlattenError),
    #[error("a device or metric name has {bytes} bytes, but must have 1 to {MAX_NAME_BYTES}")]
    InvalidName { bytes: usize },
    #[error("the devices `{name}` and `{other_name}` have the same Sparkplug id; rename one")]
    DuplicateId { name: String, other_name: String },
    #[error("the node has reached `max_metrics` ({max_metrics}); raise it, or route fewer points")]
    TooManyMetrics { max_metrics: usize },
}

/// A record's index in its queue. The wall clock can step, so it alone cannot order samples.
#[derive(Debug, Clone, Copy)]
pub(super) struct Position {
    priority: Priority,
    epoch: u64,
    seq: u64,
    received_ms: i64,
}

impl Position {
    pub(super) fn is_after(self, other: Self) -> bool {
        if self.priority != other.priority {
            // Each priority has its own sequence numbers.
            self.received_ms > other.received_ms
        } else if self.seq == other.seq {
            // Gap events all have the `seq` 0, each with its own epoch, and are never replayed.
            self.epoch != other.epoch
        } else {
            self.seq > other.seq
        }
    }
}

pub(super) struct Sample<'a> {
    /// The `device` of a point event, or else the topic.
    pub device_name: Cow<'a, str>,
    pub input: Option<&'a str>,
    /// `device_name` is a topic, so it never refers to a device of a point input.
    pub is_named_by_topic: bool,
    /// The `time` of a point event.
    pub own_time_ms: Option<u64>,
    pub is_time_unsynchronized: bool,
    pub position: Position,
    pub content: Content<'a>,
}

pub(super) enum Content<'a> {
    Readings(Readings<'a>),
    /// A point input's status event.
    Status {
        is_online: bool,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct StatusEvent {
    device: String,
    online: bool,
    #[serde(rename = "time")]
    _time: IgnoredAny,
    #[serde(rename = "time_unsure")]
    _time_unsure: Option<IgnoredAny>,
    #[serde(rename = "gap")]
    _gap: Option<IgnoredAny>,
    #[serde(rename = "reason")]
    _reason: Option<IgnoredAny>,
}

impl<'a> Sample<'a> {
    pub(super) fn parse(record: &'a Record) -> Result<Self, SampleError> {
        let json = trim_json_padding(&record.message.payload);
        serde_json::from_slice::<IgnoredAny>(json)?;
        let readings = Readings::parse(json).ok_or(SampleError::NoMetrics)?;
        let input = record.message.headers.get(CONNECTOR_HEADER);
        let (device_name, is_named_by_topic, time, content) = match &readings {
            Readings::Points { device, time, .. } => {
                (device.clone(), false, *time, Content::Readings(readings))
            }
            _ => match serde_json::from_slice::<StatusEvent>(json) {
                Ok(status) if json.trim_ascii_start().starts_with(b"{") => {
                    let is_online = status.online;
                    (
                        status.device.into(),
                        false,
                        None,
                        Content::Status { is_online },
                    )
                }
                _ => {
                    let topic = Cow::Borrowed(&*record.message.topic);
                    (topic, true, None, Content::Readings(readings))
                }
            },
        };
        check_name(&device_name)?;
        let own_time = time.and_then(|time| parse_iso8601(time).ok());
        Ok(Self {
            device_name,
            input,
            is_named_by_topic,
            own_time_ms: own_time.and_then(|time| time.timestamp_millis().try_into().ok()),
            is_time_unsynchronized: record.is_time_unsynchronized(own_time.is_some()),
            position: Position {
                priority: record.id.priority,
                epoch: record.id.epoch,
                seq: record.id.seq,
                received_ms: record.timestamp.wall_ms,
            },
            content,
        })
    }

    pub(super) fn get_time_ms(&self) -> u64 {
        (self.own_time_ms).unwrap_or(self.position.received_ms.max(0) as u64)
    }

    /// Calls `visit` with each reading until it fails. A status event has none. Returns whether
    /// any came from a list or a nested object.
    pub(super) fn visit_values(
        &self,
        mut visit: impl FnMut(&str, SampleValue) -> Result<(), SampleError>,
    ) -> Result<bool, SampleError> {
        let Content::Readings(readings) = &self.content else {
            return Ok(false);
        };
        let mut result = None;
        let has_nested_values = readings.visit_flattened(|name, reading| {
            if !matches!(result, Some(Err(_))) {
                result = Some(check_name(name).and_then(|()| visit(name, reading.into())));
            }
        })?;
        result.unwrap_or(Err(SampleError::NoMetrics))?;
        Ok(has_nested_values)
    }
}

fn check_name(name: &str) -> Result<(), SampleError> {
    match name.len() {
        1..=MAX_NAME_BYTES => Ok(()),
        bytes => Err(SampleError::InvalidName { bytes }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_position(priority: Priority, epoch: u64, seq: u64, received_ms: i64) -> Position {
        Position {
            priority,
            epoch,
            seq,
            received_ms,
        }
    }

    #[test]
    fn a_clock_step_does_not_reorder_the_records_of_one_priority() {
        let older = create_position(Priority::Normal, 1, 7, 9000);
        let newer = create_position(Priority::Normal, 1, 8, 1000);
        assert!(newer.is_after(older));
        assert!(!older.is_after(newer));
        // A replayed record can have a corrected timestamp.
        assert!(!create_position(Priority::Normal, 1, 8, 5000).is_after(newer));
    }

    #[test]
    fn gap_events_and_other_priorities_are_not_ordered_by_seq() {
        let gap = create_position(Priority::Normal, 1, 0, 1000);
        assert!(create_position(Priority::Normal, 2, 0, 1000).is_after(gap));
        let normal = create_position(Priority::Normal, 1, 8, 1000);
        let high = create_position(Priority::High, 1, 2, 2000);
        assert!(high.is_after(normal));
        assert!(!normal.is_after(high));
    }
}
