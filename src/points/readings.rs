//! The readings in a JSON payload: a point event, any other object, or a single value.

mod nested;

use std::borrow::Cow;
use std::fmt;

use serde::Deserialize;
use serde::de::{Deserializer, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::decimal::Decimal;
use crate::model::trim_json_padding;
pub(crate) use nested::{FlattenError, PATH_SEPARATOR, list_path_prefixes};

/// The name of the point of a payload that is a single value.
const SCALAR_POINT: &str = "value";

#[derive(Debug, PartialEq)]
pub(crate) enum JsonReading<'a> {
    Number(Decimal),
    Bool(bool),
    /// As JSON, with its quotes.
    Text(&'a str),
    /// With the reason.
    Bad(&'a str),
}

/// A payload whose shape is known.
pub(crate) enum Readings<'a> {
    /// The event of a point input.
    Points {
        device: Cow<'a, str>,
        /// The event's own time, as text.
        time: Option<&'a str>,
        values: &'a str,
        bad: Option<&'a str>,
    },
    Object(&'a str),
    Scalar(&'a str),
}

#[derive(Deserialize)]
struct JsonString<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'a> Readings<'a> {
    /// Does not validate `payload`: the readings of an invalid object end at the error.
    pub(crate) fn parse(payload: &'a [u8]) -> Option<Self> {
        let json = str::from_utf8(trim_json_padding(payload).trim_ascii()).ok()?;
        if !json.starts_with('{') {
            let is_valid = serde_json::from_str::<&RawValue>(json).is_ok();
            return is_valid.then_some(Self::Scalar(json));
        }
        let (mut device, mut time, mut values, mut bad) = (None, None, None, None);
        visit_members(json, |key, value| match key {
            "device" => device = serde_json::from_str::<JsonString>(value).ok(),
            "values" => values = Some(value).filter(|it| it.starts_with('{')),
            "time" => time = serde_json::from_str(value).ok(),
            "bad" => bad = Some(value),
            _ => {}
        });
        Some(match device.zip(values) {
            Some((JsonString(device), values)) => Self::Points {
                device,
                time,
                values,
                bad,
            },
            None => Self::Object(json),
        })
    }

    pub(crate) fn get_device(&self) -> Option<&str> {
        match self {
            Self::Points { device, .. } => Some(device),
            Self::Object(_) | Self::Scalar(_) => None,
        }
    }

    /// Calls `visit` with each point's name and reading. It skips lists and nested objects.
    fn visit(&self, visit: impl FnMut(&str, JsonReading<'a>)) {
        self.visit_top_level(visit, |_, _| {});
    }

    /// `visit_container` gets the name and the JSON text of each field that is a list or an object.
    fn visit_top_level(
        &self,
        mut visit: impl FnMut(&str, JsonReading<'a>),
        mut visit_container: impl FnMut(&str, &'a str),
    ) {
        let mut visit_value = |point: &str, json| match parse_reading(json) {
            Some(reading) => visit(point, reading),
            None => visit_container(point, json),
        };
        match *self {
            // A payload that is a list holds several samples, and needs `split`.
            Self::Scalar(json) if json.starts_with('[') => {}
            Self::Scalar(json) => visit_value(SCALAR_POINT, json),
            Self::Object(json) => visit_members(json, visit_value),
            Self::Points { values, bad, .. } => {
                visit_members(values, visit_value);
                visit_members(bad.unwrap_or("{}"), |point, reason| {
                    visit(point, JsonReading::Bad(reason.trim_matches('"')));
                });
            }
        }
    }
}

/// `None` for a list or an object.
fn parse_reading(json: &str) -> Option<JsonReading<'_>> {
    Some(match json.as_bytes().first()? {
        b'{' | b'[' => return None,
        b'"' => JsonReading::Text(json),
        b't' => JsonReading::Bool(true),
        b'f' => JsonReading::Bool(false),
        b'n' => JsonReading::Bad("invalid"),
        _ => Decimal::parse_json(json).map_or(JsonReading::Bad("not_finite"), JsonReading::Number),
    })
}

/// Calls `visit` with the key and the JSON text of each member, if `json` is an object.
fn visit_members<'a>(json: &'a str, visit: impl FnMut(&str, &'a str)) {
    struct MemberVisitor<F>(F);

    impl<'a, F: FnMut(&str, &'a str)> Visitor<'a> for MemberVisitor<F> {
        type Value = ();

        fn expecting(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
            formatter.write_str("an object")
        }

        fn visit_map<A: MapAccess<'a>>(mut self, mut members: A) -> Result<(), A::Error> {
            while let Some((key, value)) = members.next_entry::<&RawValue, &RawValue>()? {
                let key = key.get();
                if key.bytes().all(|byte| byte != b'\\') {
                    self.0(&key[1..key.len() - 1], value.get());
                } else if let Ok(key) = serde_json::from_str::<String>(key) {
                    self.0(&key, value.get());
                }
            }
            Ok(())
        }
    }

    let _ = serde_json::Deserializer::from_str(json).deserialize_map(MemberVisitor(visit));
}
