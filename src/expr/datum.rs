//! A value for an expression or a template, which stays JSON text until a tree is needed.

use std::borrow::Cow;
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::number::{MAX_EXACT_FLOAT, parse_large_integer};

/// In a tree a value takes about 200 bytes, and a 1 MiB payload can hold half a million values.
/// This limit is enough for a device with 10,000 points.
pub(crate) const MAX_VALUES: usize = 20_000;
/// An object's hash table takes about as much memory as this many values.
const OBJECT_WEIGHT: usize = 4;

/// A datum that cannot be converted to a tree.
#[derive(Debug, Clone, thiserror::Error)]
pub(crate) enum DatumError {
    #[error(
        "the field holds more than {max_values} values; refer to the nested fields that you need"
    )]
    TooManyValues { max_values: usize },
    /// The JSON nests too deep, or has a number that is out of range.
    #[error(transparent)]
    Json(Arc<serde_json::Error>),
    #[error("the payload is not valid JSON: {0}")]
    InvalidPayload(Arc<serde_json::Error>),
    #[error("the payload is not valid JSON: it is empty")]
    EmptyPayload,
    #[error("the payload is not valid JSON: it is UTF-16, and JSON must be UTF-8")]
    Utf16Payload,
    #[error("the payload is not valid JSON: invalid UTF-8 at byte offset {offset}")]
    BinaryPayload { offset: usize },
    #[error("the field is text, not binary data; decode it with `b64dec` or `hexdec`")]
    TextAsFrame,
}

#[derive(Debug, Clone)]
pub(crate) enum Datum<'a> {
    Text(Cow<'a, str>),
    /// Valid JSON, as it was written.
    Json(&'a str),
    Bytes(&'a [u8]),
    Tree(Cow<'a, Value>),
    Fields(Vec<(&'static str, Datum<'a>)>),
    /// A field of a payload that is not JSON. Reading it or testing its presence is an error.
    Invalid(DatumError),
}

impl<'a> Datum<'a> {
    pub(crate) fn from_text(text: &'a str) -> Self {
        Self::Text(text.into())
    }

    /// `json` must be valid, with no surrounding whitespace.
    pub(crate) fn from_json(json: &'a str) -> Self {
        let quoted = json.strip_circumfix('"', '"');
        match quoted {
            Some(text) if !text.contains('\\') => Self::from_text(text),
            Some(_) => serde_json::from_str(json).map_or(Self::Json(json), Self::Text),
            None => Self::Json(json),
        }
    }

    pub(crate) fn from_field(value: &'a Value, fields: &[String]) -> Option<Self> {
        Some(
            match fields
                .iter()
                .try_fold(value, |current, name| current.get(name))?
            {
                Value::String(text) => Self::from_text(text),
                other => Self::Tree(Cow::Borrowed(other)),
            },
        )
    }

    pub(crate) fn from_owned_field(mut value: Value, fields: &[String]) -> Option<Self> {
        for name in fields {
            value = value.get_mut(name)?.take();
        }
        Some(match value {
            Value::String(text) => Self::Text(text.into()),
            other => Self::Tree(Cow::Owned(other)),
        })
    }

    pub(crate) fn is_null(&self) -> bool {
        match self {
            Self::Json(json) => *json == "null",
            Self::Tree(tree) => tree.is_null(),
            _ => false,
        }
    }

    /// Bytes become base64.
    pub(crate) fn into_tree(self) -> Result<Value, DatumError> {
        Ok(match self {
            Self::Text(text) => text.into(),
            Self::Json(json) => {
                // A short text cannot exceed `MAX_VALUES`.
                if json.len() * OBJECT_WEIGHT > MAX_VALUES {
                    check_value_count(json)?;
                }
                parse_json(json).map_err(|error| DatumError::Json(error.into()))?
            }
            Self::Bytes(bytes) => BASE64_STANDARD.encode(bytes).into(),
            Self::Tree(tree) => tree.into_owned(),
            Self::Fields(fields) => fields
                .into_iter()
                .map(|(name, field)| Ok((name, field.into_tree()?)))
                .collect::<Result<_, DatumError>>()?,
            Self::Invalid(error) => return Err(error),
        })
    }

    /// Compact JSON. Keys keep their order and numbers their digits; bytes become base64. The
    /// caller must report [`Self::Invalid`] first.
    pub(crate) fn to_json(&self) -> Cow<'a, str> {
        match self {
            Self::Text(text) => Value::from(&**text).to_string().into(),
            Self::Json(json) if !json.starts_with(['[', '{']) => (*json).into(),
            Self::Json(json) => minify_json(json),
            Self::Bytes(bytes) => format!("\"{}\"", BASE64_STANDARD.encode(bytes)).into(),
            Self::Tree(tree) => tree.to_string().into(),
            Self::Fields(fields) => {
                let member = |(name, field): &(_, Self)| format!("\"{name}\":{}", field.to_json());
                let members: Vec<_> = fields.iter().map(member).collect();
                format!("{{{}}}", members.join(",")).into()
            }
            Self::Invalid(_) => "null".into(),
        }
    }
}

/// Whether a scan of JSON text is inside a string literal.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum QuoteState {
    Outside,
    Inside,
    AfterBackslash,
}

impl QuoteState {
    pub(crate) fn advance(self, byte: u8) -> Self {
        match (self, byte) {
            (Self::Outside, b'"') | (Self::AfterBackslash, _) => Self::Inside,
            (Self::Inside, b'"') => Self::Outside,
            (Self::Inside, b'\\') => Self::AfterBackslash,
            _ => self,
        }
    }
}

fn iter_unquoted_bytes(json: &str) -> impl Iterator<Item = (usize, u8)> {
    let mut quote_state = QuoteState::Outside;
    json.bytes().enumerate().filter(move |&(_, byte)| {
        quote_state = quote_state.advance(byte);
        quote_state == QuoteState::Outside
    })
}

/// Keeps a 64-bit integer exact even if it is written with a fraction or an exponent.
fn parse_json(json: &str) -> serde_json::Result<Value> {
    let tree = serde_json::from_str(json)?;
    match has_large_float(&tree) {
        true => serde_json::from_str(&expand_large_integers(json)),
        false => Ok(tree),
    }
}

fn has_large_float(tree: &Value) -> bool {
    match tree {
        Value::Array(items) => items.iter().any(has_large_float),
        Value::Object(fields) => fields.values().any(has_large_float),
        _ => {
            tree.is_f64()
                && tree
                    .as_f64()
                    .is_some_and(|float| float.abs() >= MAX_EXACT_FLOAT)
        }
    }
}

#[cold]
fn expand_large_integers(json: &str) -> String {
    let (mut expanded, mut copied_length) = (String::new(), 0);
    for (start, byte) in iter_unquoted_bytes(json) {
        if start < copied_length || !matches!(byte, b'-' | b'0'..=b'9') {
            continue;
        }
        let rest =
            json[start..].trim_start_matches(|c: char| c.is_ascii_digit() || "+-.eE".contains(c));
        let token = &json[start..json.len() - rest.len()];
        expanded.push_str(&json[copied_length..start]);
        match parse_large_integer(token) {
            Some(integer) => expanded.push_str(&integer.to_string()),
            None => expanded.push_str(token),
        }
        copied_length = start + token.len();
    }
    expanded + &json[copied_length..]
}

fn check_value_count(json: &str) -> Result<(), DatumError> {
    let weight = |(_, byte)| match byte {
        b'{' => OBJECT_WEIGHT,
        b'[' | b',' => 1,
        _ => 0,
    };
    if iter_unquoted_bytes(json).map(weight).sum::<usize>() > MAX_VALUES {
        return Err(DatumError::TooManyValues {
            max_values: MAX_VALUES,
        });
    }
    Ok(())
}

fn minify_json(json: &str) -> Cow<'_, str> {
    let (mut minified, mut start) = (String::new(), 0);
    for (current, _) in iter_unquoted_bytes(json).filter(|(_, byte)| byte.is_ascii_whitespace()) {
        minified.push_str(&json[start..current]);
        start = current + 1;
    }
    match start {
        0 => json.into(),
        _ => (minified + &json[start..]).into(),
    }
}
