//! Converts a record to one line of line protocol.

use std::collections::BTreeMap;
use std::fmt::NumBuffer;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::sync::watch;

use super::collisions::{NANOS_PER_MILLI, RecentSamples, get_record_offset};
use super::field_types::{FieldType, FieldTypes, NameHash};
use super::syntax;
use crate::connector::{ConfigSnapshot, InvalidRecordError, LineEncoder};
use crate::model::{Record, TimeError, parse_iso8601, trim_json_padding};
use crate::points::{DataType, Decimal, FlattenError, JsonReading, PointPattern, Readings};

/// The gateway sets the first three, and InfluxDB rejects the others.
pub(super) const RESERVED_TAGS: [&str; 5] = ["device", "gateway", "topic", "time", "field"];
const UNSYNCHRONIZED_FIELD: &str = "time_unsure";

/// The settings that determine the content of a line.
pub(super) struct Schema {
    pub gateway_id: String,
    /// The name of the database or the bucket.
    pub database: String,
    /// Version 1 rejects the suffix `u`.
    pub has_unsigned_type: bool,
    pub measurement: Option<String>,
    pub tags: BTreeMap<String, String>,
}

#[derive(Debug, thiserror::Error)]
enum EncodeError {
    #[error("the payload is not JSON, so it has no points")]
    NotJson,
    #[error("the payload is invalid JSON: {0}")]
    InvalidJson(#[from] serde_json::Error),
    #[error("the payload has no points: it is a list, or it has no number, boolean or text")]
    NoPoints,
    #[error("the payload cannot be flattened: {0}; reshape it with `data` in the route")]
    Flatten(#[from] FlattenError),
    #[error("the event's `time` is invalid: {0}")]
    InvalidTime(#[from] TimeError),
    #[error("the event's time is outside InfluxDB's range, the years 1678 to 2261")]
    TimeOutOfRange,
}

#[derive(Clone, Copy)]
enum FieldValue<'a> {
    Number(Decimal),
    Bool(bool),
    Text(&'a str),
}

/// What the fields of one line have in common.
struct Series<'a> {
    /// Of the database and the measurement.
    hash: NameHash,
    /// `None` unless the payload is a point event.
    device: Option<&'a str>,
    has_topic_tag: bool,
}

pub(super) struct InfluxEncoder {
    pub schema: Arc<Schema>,
    pub config_snapshot: watch::Receiver<Arc<ConfigSnapshot>>,
    pub field_types: FieldTypes,
    pub recent_samples: Arc<Mutex<RecentSamples>>,
}

impl LineEncoder for InfluxEncoder {
    fn write_line(
        &mut self,
        record: &Record,
        lines: &mut Vec<u8>,
    ) -> Result<(), InvalidRecordError> {
        let line_start = lines.len();
        self.encode_record(record, lines).map_err(|error| {
            lines.truncate(line_start);
            syntax::write_comment(&error.to_string(), lines);
            InvalidRecordError::new(error)
        })
    }

    fn flush(&mut self) {
        self.field_types.save_new_types();
    }
}

impl InfluxEncoder {
    fn encode_record(&mut self, record: &Record, line: &mut Vec<u8>) -> Result<(), EncodeError> {
        let (topic, payload) = (&*record.message.topic, &record.message.payload);
        let readings = Readings::parse(payload).ok_or(EncodeError::NotJson)?;
        serde_json::from_slice::<IgnoredAny>(trim_json_padding(payload))?;
        let device = readings.get_device();
        let line_start = line.len();
        let series = Series {
            hash: self.write_series(device.unwrap_or(topic), topic, line),
            device,
            has_topic_tag: device.is_some_and(|device| device != topic),
        };
        let own_time = match readings {
            Readings::Points { time, .. } => time,
            Readings::Object(_) | Readings::Scalar(_) => None,
        };
        let timestamp = self.compute_timestamp(record, own_time, &line[line_start..])?;
        line.push(b' ');
        let fields_start = line.len();
        let mut needs_clock_flag = record.is_time_unsynchronized(own_time.is_some());
        let mut string_error = None;
        readings.visit_flattened(|point, reading| {
            needs_clock_flag &= point != UNSYNCHRONIZED_FIELD;
            let mut write =
                |key: &str, value: FieldValue| self.write_field(&series, key, value, line);
            match reading {
                JsonReading::Number(number) => write(point, FieldValue::Number(number)),
                JsonReading::Bool(flag) => write(point, FieldValue::Bool(flag)),
                JsonReading::Bad(reason) => {
                    write(&format!("{point}_bad"), FieldValue::Text(reason))
                }
                JsonReading::Text(json) => match serde_json::from_str::<String>(json) {
                    Ok(text) if point == "time" && text == record.timestamp.to_rfc3339() => {}
                    Ok(text) => write(point, FieldValue::Text(&text)),
                    Err(error) => string_error = Some(error),
                },
            }
        })?;
        if let Some(error) = string_error {
            return Err(error.into());
        }
        if line.len() == fields_start {
            return Err(EncodeError::NoPoints);
        }
        if needs_clock_flag {
            self.write_field(&series, UNSYNCHRONIZED_FIELD, FieldValue::Bool(true), line);
        }
        line.pop();
        line.push(b' ');
        line.extend_from_slice(timestamp.format_into(&mut NumBuffer::new()).as_bytes());
        line.push(b'\n');
        Ok(())
    }

    /// Writes the measurement and the tags, and returns the hash for `Series`.
    fn write_series(&self, device: &str, topic: &str, line: &mut Vec<u8>) -> NameHash {
        let schema = &self.schema;
        let line_start = line.len();
        syntax::write_measurement(schema.measurement.as_deref().unwrap_or(device), line);
        let hash = NameHash::EMPTY
            .append_name(schema.database.as_bytes())
            .append_name(&line[line_start..]);
        let own_tags = [
            ("device", schema.measurement.as_ref().map_or("", |_| device)),
            ("gateway", &schema.gateway_id),
            ("topic", if topic == device { "" } else { topic }),
        ];
        let configured_tags = schema.tags.iter().map(|(key, value)| (&**key, &**value));
        for (key, value) in own_tags.into_iter().chain(configured_tags) {
            if !value.is_empty() {
                line.push(b',');
                syntax::write_key(key, line);
                line.push(b'=');
                syntax::write_key(value, line);
            }
        }
        hash
    }

    /// Returns nanoseconds since the Unix epoch.
    fn compute_timestamp(
        &self,
        record: &Record,
        own_time: Option<&str>,
        series_key: &[u8],
    ) -> Result<i64, EncodeError> {
        let Some(text) = own_time else {
            let nanos = record.timestamp.wall_ms.checked_mul(NANOS_PER_MILLI);
            let nanos = nanos.and_then(|it| it.checked_add(get_record_offset(record.id)));
            return nanos.ok_or(EncodeError::TimeOutOfRange);
        };
        let nanos = parse_iso8601(text)?.timestamp_nanos_opt();
        let nanos = nanos.ok_or(EncodeError::TimeOutOfRange)?;
        let hash = NameHash(nanos.cast_unsigned()).append_name(series_key);
        let mut recent_samples = self.recent_samples.lock();
        Ok(nanos.saturating_add(recent_samples.assign_offset(hash.0, &record.message.payload)))
    }

    /// Writes `key=value,`. If the field's type cannot hold the value, the key gets a suffix.
    fn write_field(&mut self, series: &Series, point: &str, value: FieldValue, line: &mut Vec<u8>) {
        let key_start = line.len();
        syntax::write_key(point, line);
        let (schema, config_snapshot) = (&self.schema, &self.config_snapshot);
        if is_reserved_field(schema, series, point) {
            line.push(b'_');
        }
        let choose_type = || choose_type(schema, &config_snapshot.borrow(), series, point, value);
        let mut assign_type = |key: &[u8], choose_type: &dyn Fn() -> FieldType| {
            let field = series.hash.append_name(key);
            self.field_types.get_or_assign_type(field, choose_type)
        };
        // A first value that is out of range must not make an integer point's field a string.
        let mut field_type = assign_type(&line[key_start..], &|| match (choose_type(), value) {
            (FieldType::Text, FieldValue::Number(_)) => FieldType::Integer,
            (field_type, _) => field_type,
        });
        loop {
            let key_end = line.len();
            line.push(b'=');
            // A double may round a number, unless the catalog says that it is an integer.
            let is_rounded = field_type == FieldType::Float
                && is_beyond_double_precision(value)
                && choose_type() != FieldType::Float;
            // A bucket of the same name may have stored this type.
            let is_unsupported = field_type == FieldType::Unsigned && !schema.has_unsigned_type;
            if !is_rounded && !is_unsupported && write_value(value, field_type, line).is_some() {
                return line.push(b',');
            }
            line.truncate(key_end);
            let own_type = choose_type();
            line.extend_from_slice(own_type.get_key_suffix().as_bytes());
            field_type = assign_type(&line[key_start..], &|| own_type);
        }
    }
}

/// InfluxDB rejects an empty key and drops the field `time`, and in a query a field hides the tag
/// of the same name. Such names with trailing underscores are included, so that keys stay distinct.
fn is_reserved_field(schema: &Schema, series: &Series, point: &str) -> bool {
    match point.trim_end_matches('_') {
        "" | "time" | "gateway" => true,
        "device" => schema.measurement.is_some(),
        "topic" => series.has_topic_tag || schema.measurement.is_some(),
        name => schema
            .tags
            .keys()
            .any(|tag| tag.trim_end_matches('_') == name),
    }
}

/// Returns a type that can hold `value`. A number is an integer only if the catalog says so for
/// every device in the measurement that has the point.
fn choose_type(
    schema: &Schema,
    config_snapshot: &ConfigSnapshot,
    series: &Series,
    point: &str,
    value: FieldValue,
) -> FieldType {
    let number = match value {
        FieldValue::Bool(_) => return FieldType::Bool,
        FieldValue::Text(_) => return FieldType::Text,
        FieldValue::Number(number) => number,
    };
    let Some((device, integer)) = series.device.zip(to_integer(number)) else {
        return FieldType::Float;
    };
    let list_types = |device: Option<&str>| {
        let pattern = PointPattern {
            input: None,
            device: device.map(str::to_owned),
            point: Some(point.to_owned()),
        };
        let points = config_snapshot.points.list_matches(&pattern);
        Vec::from_iter(points.map(|(_, handle)| handle.descriptor().data_type))
    };
    let is_integer = |data_type: &DataType| matches!(data_type, DataType::I64 | DataType::U64);
    let mut types = list_types(Some(device));
    // A shared double would round a large integer.
    if schema.measurement.is_some() && !types.is_empty() && !is_beyond_double_precision(value) {
        types = list_types(None);
    }
    if types.is_empty() || !types.iter().all(is_integer) {
        return FieldType::Float;
    }
    let is_unsigned = schema.has_unsigned_type && u64::try_from(integer).is_ok();
    match i64::try_from(integer) {
        _ if is_unsigned && !types.contains(&DataType::I64) => FieldType::Unsigned,
        Ok(_) => FieldType::Integer,
        Err(_) if is_unsigned => FieldType::Unsigned,
        Err(_) => FieldType::Text,
    }
}

/// `None` for `7.0`, so that all values of a scaled point go to the same field.
fn to_integer(number: Decimal) -> Option<i128> {
    (!number.has_decimal_point()).then(|| number.round())?
}

fn is_beyond_double_precision(value: FieldValue) -> bool {
    matches!(value, FieldValue::Number(number)
        if to_integer(number).is_some_and(|it| it.unsigned_abs() > 1 << f64::MANTISSA_DIGITS))
}

/// Returns `None` if `field_type` cannot hold `value`.
fn write_value(value: FieldValue, field_type: FieldType, line: &mut Vec<u8>) -> Option<()> {
    match (value, field_type) {
        (FieldValue::Number(number), FieldType::Float) if number.is_exact() => {
            number.write_json(line);
        }
        (FieldValue::Number(number), FieldType::Float) => {
            line.extend_from_slice(ryu::Buffer::new().format(number.to_f64()).as_bytes());
        }
        (FieldValue::Number(number), FieldType::Integer) => {
            i64::try_from(to_integer(number)?).ok()?;
            number.write_json(line);
            line.push(b'i');
        }
        (FieldValue::Number(number), FieldType::Unsigned) => {
            u64::try_from(to_integer(number)?).ok()?;
            number.write_json(line);
            line.push(b'u');
        }
        // No numeric type holds this integer, so its digits are kept as text.
        (FieldValue::Number(number), FieldType::Text) => {
            let integer = to_integer(number).filter(|it| i64::try_from(*it).is_err())?;
            syntax::write_string(&integer.to_string(), line);
        }
        (FieldValue::Bool(flag), FieldType::Bool) => {
            line.extend_from_slice(if flag { b"true" } else { b"false" });
        }
        (FieldValue::Text(text), FieldType::Text) => syntax::write_string(text, line),
        _ => return None,
    }
    Some(())
}
