//! `msg.data`. The payload is scanned once for all routes, and only the byte ranges of the
//! referenced fields are recorded, so memory use does not depend on its size or structure.

use std::cell::OnceCell;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use bytestring::ByteString;
use serde::de::{DeserializeSeed, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use crate::expr::{Datum, DatumError, Reference};
pub(crate) use crate::model::trim_json_padding;
use crate::model::trim_text_padding;

const MAX_LINEAR_SCAN_FIELDS: usize = 16;

/// The fields that routes refer to, as a tree with each level sorted by name.
#[derive(Default)]
pub struct FieldProjection(Vec<(String, FieldProjection)>);

impl FieldProjection {
    pub(crate) fn from_references<'a>(references: impl IntoIterator<Item = &'a Reference>) -> Self {
        let mut projection = Self::default();
        for Reference { path, .. } in references {
            if let [msg, data, fields @ ..] = &path[..]
                && msg == "msg"
                && (data == "data" || data == "parent")
            {
                fields.iter().fold(&mut projection, |current, name| {
                    current.find_or_insert(name)
                });
            }
        }
        projection
    }

    fn find_or_insert(&mut self, name: &str) -> &mut Self {
        let field_index = self.binary_search(name).unwrap_or_else(|field_index| {
            self.0
                .insert(field_index, (name.to_owned(), Self::default()));
            field_index
        });
        &mut self.0[field_index].1
    }

    /// Called for every key of every payload. For a few fields a linear scan is faster, because
    /// comparing lengths excludes most of them.
    fn find_index(&self, name: &str) -> Option<usize> {
        let has_name = |(field_name, _): &(String, Self)| field_name == name;
        match self.0.len() {
            ..=MAX_LINEAR_SCAN_FIELDS => self.0.iter().position(has_name),
            _ => self.binary_search(name).ok(),
        }
    }

    fn binary_search(&self, name: &str) -> Result<usize, usize> {
        self.0
            .binary_search_by(|(field_name, _)| field_name.as_str().cmp(name))
    }
}

pub(super) struct Payload<'a> {
    pub bytes: &'a Bytes,
    projection: &'a FieldProjection,
    content: OnceCell<Content>,
}

enum Content {
    Json(ByteString, FieldSpan),
    /// `text` is `None` if the payload is not UTF-8.
    NotJson {
        text: Option<ByteString>,
        /// Computed when a route names a field.
        error: OnceCell<DatumError>,
    },
}

/// The byte range of a value in the JSON text, and its referenced fields, sorted by their index in
/// [`FieldProjection`].
struct FieldSpan {
    span: Range<usize>,
    fields: Vec<(usize, FieldSpan)>,
}

impl<'a> Payload<'a> {
    pub(super) fn new(bytes: &'a Bytes, projection: &'a FieldProjection) -> Self {
        Self {
            bytes,
            projection,
            content: OnceCell::new(),
        }
    }

    pub(crate) fn with_bytes(&self, bytes: &'a Bytes) -> Self {
        Self::new(bytes, self.projection)
    }

    /// Every field of a payload that is not JSON is [`Datum::Invalid`].
    pub(super) fn get(&self, fields: &[String]) -> Option<Datum<'_>> {
        match self.content.get_or_init(|| self.scan()) {
            Content::Json(text, root) => {
                let (mut projection, mut field_span) = (self.projection, root);
                for name in fields {
                    let field_index = projection.find_index(name)?;
                    projection = &projection.0[field_index].1;
                    field_span =
                        &field_span.fields[search_field(&field_span.fields, field_index).ok()?].1;
                }
                Some(Datum::from_json(&text[field_span.span.clone()]))
            }
            Content::NotJson { error, .. } if !fields.is_empty() => Some(Datum::Invalid(
                error.get_or_init(|| self.find_json_error()).clone(),
            )),
            Content::NotJson { text, .. } => Some(match text {
                Some(text) => Datum::from_text(text),
                None => Datum::Bytes(self.bytes),
            }),
        }
    }

    fn scan(&self) -> Content {
        let slice_text = |slice| ByteString::try_from(self.bytes.slice_ref(slice)).ok();
        if let Some(json) = slice_text(trim_json_padding(self.bytes))
            && let Ok(field_span) = self.scan_json(&json)
        {
            return Content::Json(json, field_span);
        }
        // A NUL byte next to other control characters is part of a binary frame.
        let is_binary = |byte: &u8| byte.is_ascii_control() && !byte.is_ascii_whitespace();
        let text = match trim_text_padding(self.bytes) {
            trimmed if trimmed.is_empty() || trimmed.iter().any(is_binary) => self.bytes,
            trimmed => trimmed,
        };
        Content::NotJson {
            text: slice_text(text),
            error: OnceCell::new(),
        }
    }

    fn scan_json(&self, json: &str) -> serde_json::Result<FieldSpan> {
        let scanner = PayloadScanner {
            payload: json,
            projection: self.projection,
        };
        match scanner.should_descend(json) {
            true => scanner.scan_value(json),
            false => serde_json::from_str::<&RawValue>(json)
                .and_then(|raw| scanner.scan_value(raw.get())),
        }
    }

    #[cold]
    fn find_json_error(&self) -> DatumError {
        let json = trim_json_padding(self.bytes);
        let Some(start) = json
            .first()
            .and_then(|first| self.bytes.element_offset(first))
        else {
            return DatumError::EmptyPayload;
        };
        if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [b'{', 0, b'"', 0, ..] = self.bytes[..] {
            return DatumError::Utf16Payload;
        }
        let text = match str::from_utf8(json) {
            Ok(text) => text,
            Err(error) => {
                return DatumError::BinaryPayload {
                    offset: start + error.valid_up_to(),
                };
            }
        };
        // The position in the error includes the leading whitespace.
        let with_whitespace = self.bytes[..start].trim_ascii_end().len()..start + json.len();
        let error = serde_json::from_slice::<IgnoredAny>(&self.bytes[with_whitespace])
            .and_then(|_| self.scan_json(text))
            .err();
        error.map_or(DatumError::EmptyPayload, |error| {
            DatumError::InvalidPayload(Arc::new(error))
        })
    }
}

fn search_field(fields: &[(usize, FieldSpan)], field_index: usize) -> Result<usize, usize> {
    fields.binary_search_by_key(&field_index, |(field_index, _)| *field_index)
}

#[derive(Clone, Copy)]
struct PayloadScanner<'a> {
    payload: &'a str,
    projection: &'a FieldProjection,
}

impl PayloadScanner<'_> {
    fn should_descend(self, json: &str) -> bool {
        json.starts_with('{') && !self.projection.0.is_empty()
    }

    /// `json` is a slice of the payload.
    fn scan_value(self, json: &str) -> serde_json::Result<FieldSpan> {
        let mut fields = Vec::new();
        if self.should_descend(json) {
            let mut reader = serde_json::Deserializer::from_str(json);
            fields = reader.deserialize_map(self)?;
            reader.end()?;
        }
        let start = json.as_ptr().addr() - self.payload.as_ptr().addr();
        Ok(FieldSpan {
            span: start..start + json.len(),
            fields,
        })
    }
}

impl<'de> Visitor<'de> for PayloadScanner<'_> {
    type Value = Vec<(usize, FieldSpan)>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<Self::Value, A::Error> {
        let mut fields = Vec::with_capacity(self.projection.0.len().min(MAX_LINEAR_SCAN_FIELDS));
        while let Some(key) = object.next_key_seed(self.projection)? {
            let Some(field_index) = key else {
                object.next_value::<IgnoredAny>()?;
                continue;
            };
            let projection = &self.projection.0[field_index].1;
            let json = object.next_value::<&RawValue>()?.get();
            let field_span = (PayloadScanner { projection, ..self }.scan_value(json))
                .map_err(serde::de::Error::custom)?;
            // Of duplicate keys the last one wins, as in most parsers.
            match search_field(&fields, field_index) {
                Ok(current) => fields[current].1 = field_span,
                Err(current) => fields.insert(current, (field_index, field_span)),
            }
        }
        Ok(fields)
    }
}

/// Deserializes a key to its index in the projection.
impl<'de> DeserializeSeed<'de> for &FieldProjection {
    type Value = Option<usize>;

    fn deserialize<D: Deserializer<'de>>(self, key: D) -> Result<Self::Value, D::Error> {
        key.deserialize_str(self)
    }
}

impl Visitor<'_> for &FieldProjection {
    type Value = Option<usize>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, name: &str) -> Result<Self::Value, E> {
        Ok(self.find_index(name))
    }
}
