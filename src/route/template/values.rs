//! Conversions between the template engine's values and JSON.
//!
//! JSON objects are `Value::Map`. A `Value::Object` with one key wraps what the engine has no type
//! for: binary data, JSON that is passed as text, or a handle to a shared value.

use std::borrow::Cow;
use std::cell::RefCell;
use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use gtmpl_ng::{FuncError, Number, NumberKind, Value};
use serde_json::Value as Json;

use crate::expr::{self, Datum, DatumError};

/// The size limit of a function's result. It exceeds a maximum-size payload that is escaped or
/// base64-encoded.
pub(crate) const MAX_FUNCTION_RESULT_BYTES: usize = 4 << 20;

/// The engine's error for a field of a value that is not an object.
pub(crate) const NO_FIELDS_MESSAGE: &str = "only maps and objects have fields";

const BINARY_TAG: &str = "base64";
const JSON_TEXT_TAG: &str = "json";
const HANDLE_TAG: &str = "loan";

/// The representation in which a field is passed to the engine.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Representation {
    Tree,
    /// Needs no tree, so it may be of any size.
    JsonText,
    /// A handle to a shared value. The engine clones every argument, so each lookup in a loop would
    /// otherwise copy the whole collection.
    Shared,
}

thread_local! {
    /// Thread-local, because the engine takes function pointers, which cannot capture these values.
    static SHARED_VALUES: RefCell<Vec<Value>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn create_error(message: impl Into<String>) -> FuncError {
    FuncError::Generic(message.into())
}

pub(crate) fn from_datum(
    datum: Datum<'_>,
    representation: Representation,
) -> Result<Value, DatumError> {
    Ok(match datum {
        Datum::Text(text) => Value::String(text.into_owned()),
        Datum::Bytes(bytes) => from_bytes(bytes),
        _ if representation == Representation::JsonText => {
            wrap_tagged(JSON_TEXT_TAG, datum.to_json().into_owned())
        }
        _ => match from_json(datum.into_tree()?) {
            collection @ (Value::Map(_) | Value::Array(_))
                if representation == Representation::Shared =>
            {
                share_value(collection)
            }
            value => value,
        },
    })
}

fn share_value(value: Value) -> Value {
    SHARED_VALUES.with_borrow_mut(|shared_values| {
        shared_values.push(value);
        wrap_tagged(HANDLE_TAG, (shared_values.len() - 1).to_string())
    })
}

/// Calls `read` on `value`, or on the shared value if `value` is a handle.
pub(crate) fn with_resolved_value<T>(value: &Value, read: impl FnOnce(&Value) -> T) -> T {
    let handle = unwrap_tagged(HANDLE_TAG, value).and_then(|number| number.parse::<usize>().ok());
    SHARED_VALUES.with_borrow(|shared_values| {
        read(
            handle
                .and_then(|handle| shared_values.get(handle))
                .unwrap_or(value),
        )
    })
}

pub(crate) fn clear_shared_values() {
    SHARED_VALUES.with_borrow_mut(Vec::clear);
}

/// Empty data becomes an empty string, because the engine treats every wrapper as true.
pub(crate) fn from_bytes(bytes: &[u8]) -> Value {
    match bytes {
        [] => Value::String(String::new()),
        _ => wrap_tagged(BINARY_TAG, BASE64_STANDARD.encode(bytes)),
    }
}

/// Returns a string if `bytes` is UTF-8, and binary data otherwise.
pub(crate) fn from_text_or_bytes(bytes: Vec<u8>) -> Value {
    String::from_utf8(bytes).map_or_else(|error| from_bytes(error.as_bytes()), Value::String)
}

/// Returns `None` unless `value` is binary data.
pub(crate) fn as_base64(value: &Value) -> Option<&str> {
    unwrap_tagged(BINARY_TAG, value)
}

pub(crate) fn is_binary(value: &Value) -> bool {
    as_base64(value).is_some()
}

/// Converts a float without a fraction to an integer, and returns any other value unchanged.
pub(crate) fn normalize_number(value: &Value) -> Cow<'_, Value> {
    if let Value::Number(number) = value
        && let NumberKind::Float(float) = number.kind()
        && let Ok(normalized) = expr::Number::Float(float).normalize().into_value()
    {
        return Cow::Owned(normalized);
    }
    Cow::Borrowed(value)
}

fn wrap_tagged(tag: &str, text: String) -> Value {
    Value::Object(HashMap::from([(tag.to_owned(), Value::String(text))]))
}

fn unwrap_tagged<'a>(tag: &str, value: &'a Value) -> Option<&'a str> {
    match value {
        Value::Object(wrapper) => match wrapper.get(tag)? {
            Value::String(text) => Some(text),
            _ => None,
        },
        _ => None,
    }
}

pub(crate) fn from_json(json: Json) -> Value {
    match json {
        Json::Null => Value::Nil,
        Json::Bool(flag) => Value::Bool(flag),
        Json::Number(number) => match (number.as_u64(), number.as_i64()) {
            (Some(integer), _) => integer.into(),
            (_, Some(integer)) => integer.into(),
            _ => from_float(number.as_f64().unwrap_or_default()),
        },
        Json::String(text) => Value::String(text),
        Json::Array(items) => Value::Array(items.into_iter().map(from_json).collect()),
        Json::Object(fields) => Value::Map(
            fields
                .into_iter()
                .map(|(name, field)| (name, from_json(field)))
                .collect(),
        ),
    }
}

/// The engine treats every float as true, so zero is converted to an integer.
pub(crate) fn from_float(float: f64) -> Value {
    Value::Number(match float == 0.0 {
        true => Number::unsigned(0),
        false => Number::float(float),
    })
}

/// Compact, with the keys of a map sorted.
pub(crate) fn to_json(value: &Value) -> Result<String, FuncError> {
    if let Some(json) = unwrap_tagged(JSON_TEXT_TAG, value) {
        return Ok(json.to_owned());
    }
    Ok(match value {
        Value::NoValue | Value::Function(_) => return Err(create_missing_error()),
        Value::Nil => "null".to_owned(),
        Value::Bool(flag) => flag.to_string(),
        Value::Number(number) => match number.kind() {
            NumberKind::Float(float) => Json::from(float).to_string(),
            _ => number.to_string(),
        },
        Value::String(text) => Json::from(&**text).to_string(),
        Value::Object(_) => unwrap_tagged(BINARY_TAG, value)
            .map(|base64| format!("\"{base64}\""))
            .ok_or_else(|| create_error("a list or an object cannot be used here"))?,
        Value::Array(items) => {
            let items: Result<Vec<_>, _> = items.iter().map(to_json).collect();
            format!("[{}]", items?.join(","))
        }
        Value::Map(fields) => {
            let mut fields: Vec<_> = fields.iter().collect();
            fields.sort_unstable_by_key(|(name, _)| *name);
            let members: Result<Vec<_>, FuncError> = fields
                .into_iter()
                .map(|(name, field)| Ok(format!("{}:{}", Json::from(&**name), to_json(field)?)))
                .collect();
            format!("{{{}}}", members?.join(","))
        }
    })
}

/// Returns a string unchanged, binary data as text if it is UTF-8 and else as base64, and any other
/// value as JSON.
pub(crate) fn to_text(value: &Value) -> Result<Cow<'_, str>, FuncError> {
    match (value, unwrap_tagged(BINARY_TAG, value)) {
        (Value::String(text), _) => Ok(text.into()),
        (_, Some(base64)) => {
            Ok(String::from_utf8(decode_base64(base64)?).map_or(base64.into(), Cow::Owned))
        }
        (Value::Nil, _) => Err(create_missing_error()),
        _ => to_json(value).map(Cow::Owned),
    }
}

pub(crate) fn to_bytes(value: &Value) -> Result<Cow<'_, [u8]>, FuncError> {
    if let Some(base64) = unwrap_tagged(BINARY_TAG, value) {
        return decode_base64(base64).map(Cow::Owned);
    }
    Ok(match to_text(value)? {
        Cow::Borrowed(text) => text.as_bytes().into(),
        Cow::Owned(text) => text.into_bytes().into(),
    })
}

fn decode_base64(text: &str) -> Result<Vec<u8>, FuncError> {
    BASE64_STANDARD
        .decode(text)
        .map_err(|decode_error| create_error(format!("not base64: {decode_error}")))
}

pub(crate) fn create_missing_error() -> FuncError {
    create_error(
        "a function argument is a missing or null field; add `| default \"…\"` before the function",
    )
}
