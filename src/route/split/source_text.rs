//! Finds the text that a value had in the payload. CEL keeps neither digits nor key order, so the
//! elements that an expression such as `filter` passes through are looked up by value.

use std::collections::{HashMap, VecDeque};
use std::hash::BuildHasher;

use serde_json::value::RawValue;
use serde_json::{Number, Value};

use crate::expr::Datum;

/// The texts of JSON values by the hash of their parsed form, in payload order.
#[derive(Default)]
pub(super) struct SourceTextIndex<'a>(HashMap<u64, VecDeque<&'a str>>);

impl<'a> SourceTextIndex<'a> {
    /// Indexes each of `data`, and the elements of the lists in it at any depth.
    pub(super) fn from_data(data: impl Iterator<Item = Datum<'a>>) -> Self {
        let mut index = Self::default();
        for datum in data {
            // The conversion enforces the limits on size and depth, which bound `insert_nested`.
            if let Datum::Json(json) = datum
                && let Ok(mut value) = Datum::Json(json).into_tree()
            {
                normalize_numbers(&mut value);
                index.insert(json, &value);
                index.insert_nested(json, &value);
            }
        }
        index
    }

    /// Values that are equal but written differently, such as 1.0 and 1.00, are returned in order.
    pub(super) fn take_text(&mut self, value: &Value) -> Option<&'a str> {
        let mut value = value.clone();
        normalize_numbers(&mut value);
        let hash = self.0.hasher().hash_one(&value);
        let json = self.0.get_mut(&hash)?.pop_front()?;
        let mut source = serde_json::from_str(json).ok()?;
        normalize_numbers(&mut source);
        (source == value).then_some(json)
    }

    fn insert(&mut self, json: &'a str, value: &Value) {
        let hash = self.0.hasher().hash_one(value);
        self.0.entry(hash).or_default().push_back(json);
    }

    fn insert_nested(&mut self, json: &'a str, value: &Value) {
        match value {
            Value::Array(values) => {
                let texts: Vec<&RawValue> = serde_json::from_str(json).unwrap_or_default();
                for (text, value) in texts.into_iter().zip(values) {
                    self.insert(text.get(), value);
                    self.insert_nested(text.get(), value);
                }
            }
            Value::Object(fields) if fields.values().any(|it| it.is_array() || it.is_object()) => {
                let texts: indexmap::IndexMap<String, &RawValue> =
                    serde_json::from_str(json).unwrap_or_default();
                for (name, text) in texts {
                    self.insert_nested(text.get(), &value[&name]);
                }
            }
            _ => {}
        }
    }
}

/// Converts doubles without a fraction to integers, since an expression may return either for 20.0.
fn normalize_numbers(value: &mut Value) {
    match value {
        Value::Array(values) => values.iter_mut().for_each(normalize_numbers),
        Value::Object(fields) => fields.values_mut().for_each(normalize_numbers),
        Value::Number(number) if number.is_f64() => {
            let integer = number.as_f64().filter(|double| double.fract() == 0.0);
            if let Some(integer) = integer.and_then(|it| Number::from_i128(it as i128)) {
                *number = integer;
            }
        }
        _ => {}
    }
}
