//! Builds a template's result, escaping each value for its syntactic context.

use std::borrow::Cow;

use serde_json::value::RawValue;

use super::EscapeContext;
use super::error::{RenderError, RenderResult};
use super::rewrite::{ActionStyle, Encoding};
use crate::expr::{Datum, QuoteState};

/// The syntax characters of a state path, besides the level separators `.` and `/`.
const PATH_SYNTAX: [char; 9] = ['[', ']', '{', '}', '"', '\'', '=', ',', '\\'];

pub(super) struct EscapingWriter {
    pub bytes: Vec<u8>,
    pub has_dot_in_value: bool,
    escape_context: EscapeContext,
    dots_separate: bool,
    quote_state: QuoteState,
    max_bytes: usize,
}

impl EscapingWriter {
    pub(super) fn new(
        escape_context: EscapeContext,
        dots_separate: bool,
        capacity: usize,
        max_bytes: usize,
    ) -> Self {
        Self {
            bytes: Vec::with_capacity(capacity),
            has_dot_in_value: false,
            escape_context,
            dots_separate,
            quote_state: QuoteState::Outside,
            max_bytes,
        }
    }

    pub(crate) fn write_literal(&mut self, text: &str) -> RenderResult<()> {
        if matches!(
            self.escape_context,
            EscapeContext::Json | EscapeContext::Path
        ) {
            self.quote_state = text.bytes().fold(self.quote_state, QuoteState::advance);
        }
        self.push(text.as_bytes())
    }

    /// Writes a field that bypassed the engine, applying the action's `toJson` if it has one.
    pub(crate) fn write_field(
        &mut self,
        datum: Option<Datum<'_>>,
        style: &ActionStyle,
    ) -> RenderResult<()> {
        match style.encoding {
            Encoding::Json if !matches!(datum, Some(Datum::Invalid(_))) => {
                self.write_value(datum.map(|datum| Datum::Text(datum.to_json())), style)
            }
            _ => self.write_value(datum, style),
        }
    }

    pub(super) fn write_value(
        &mut self,
        datum: Option<Datum<'_>>,
        style: &ActionStyle,
    ) -> RenderResult<()> {
        let written = match datum {
            Some(Datum::Invalid(error)) => Err(RenderError::InvalidPayload(error).into()),
            Some(datum) => self.write_escaped(&datum, style),
            None => Err(RenderError::MissingField.into()),
        };
        written.map_err(|error| {
            let action = style.label.clone();
            RenderError::InAction { action, error }.into()
        })
    }

    fn write_escaped(&mut self, datum: &Datum<'_>, style: &ActionStyle) -> RenderResult<()> {
        match (self.escape_context, self.quote_state, datum) {
            (_, QuoteState::AfterBackslash, _) => Err(RenderError::ValueAfterBackslash.into()),
            (EscapeContext::Json, QuoteState::Outside, _) => {
                self.write_json_value(datum, style.encoding)
            }
            (EscapeContext::Text, _, Datum::Bytes(bytes)) => self.push(bytes),
            (EscapeContext::Json, ..) => self.write_string_contents(&to_text(datum)?),
            (EscapeContext::Path, QuoteState::Inside, _) => {
                self.write_string_contents(&to_scalar_text(datum)?)
            }
            (EscapeContext::Path, ..) => {
                self.write_path_segment(&to_scalar_text(datum)?, style.is_multi_level)
            }
            (EscapeContext::Topic, ..) => {
                self.write_topic_level(&to_scalar_text(datum)?, style.is_multi_level)
            }
            // Line breaks are replaced when the header is added to the message.
            (EscapeContext::Header, ..) => self.push(to_scalar_text(datum)?.as_bytes()),
            _ => self.push(to_text(datum)?.as_bytes()),
        }
    }

    /// Writes exactly one JSON value, preserving its type.
    fn write_json_value(&mut self, datum: &Datum<'_>, encoding: Encoding) -> RenderResult<()> {
        let is_scalar = |text: &str| {
            serde_json::from_str::<&RawValue>(text).is_ok_and(|raw| !is_container(raw.get()))
        };
        match (datum, encoding) {
            (Datum::Text(json), Encoding::Json) => self.push(json.as_bytes()),
            (Datum::Text(text), Encoding::Printf) if is_scalar(text) => self.push(text.as_bytes()),
            (Datum::Text(text), _) => {
                self.push(b"\"")?;
                self.write_string_contents(text)?;
                self.push(b"\"")
            }
            _ => self.push(datum.to_json().as_bytes()),
        }
    }

    fn write_string_contents(&mut self, text: &str) -> RenderResult<()> {
        if !text
            .bytes()
            .any(|byte| matches!(byte, ..b' ' | b'"' | b'\\'))
        {
            return self.push(text.as_bytes());
        }
        let start = self.bytes.len();
        serde_json::to_writer(&mut self.bytes, text).map_err(RenderError::InvalidJson)?;
        self.bytes.pop();
        self.bytes.remove(start);
        self.push(b"")
    }

    /// Fails on path syntax, because replacing characters could map two values to one path.
    fn write_path_segment(&mut self, text: &str, is_multi_level: bool) -> RenderResult<()> {
        let is_separator = |c| !is_multi_level && matches!(c, '.' | '/');
        let is_forbidden = |c: char| is_separator(c) || PATH_SYNTAX.contains(&c) || c.is_control();
        if text.is_empty() || text.contains(is_forbidden) {
            return Err(RenderError::InvalidPathSegment.into());
        }
        self.push(text.as_bytes())
    }

    /// Wildcards and spaces are replaced when a topic is published, by the rules of its protocol.
    fn write_topic_level(&mut self, text: &str, is_multi_level: bool) -> RenderResult<()> {
        let start = self.bytes.len();
        self.push(text.as_bytes())?;
        if is_multi_level {
            return Ok(());
        }
        for (index, byte) in self.bytes.iter_mut().enumerate().skip(start) {
            self.has_dot_in_value |= *byte == b'.';
            let is_separator = *byte == b'/' || (*byte == b'.' && self.dots_separate);
            // Servers reserve names that start with `$`.
            if is_separator || (index == 0 && *byte == b'$') {
                *byte = b'_';
            }
        }
        Ok(())
    }

    fn push(&mut self, bytes: &[u8]) -> RenderResult<()> {
        if self.bytes.len() + bytes.len() > self.max_bytes {
            return Err(RenderError::TooLarge {
                max_bytes: self.max_bytes,
            }
            .into());
        }
        self.bytes.extend_from_slice(bytes);
        Ok(())
    }
}

fn is_container(json: &str) -> bool {
    json.starts_with(['[', '{'])
}

fn to_text<'a>(datum: &'a Datum<'_>) -> RenderResult<Cow<'a, str>> {
    match datum {
        Datum::Text(text) => Ok(Cow::Borrowed(text)),
        Datum::Bytes(_) => Ok(datum.to_json().trim_matches('"').to_owned().into()),
        _ if datum.is_null() => Err(RenderError::NullField.into()),
        _ => Ok(datum.to_json()),
    }
}

fn to_scalar_text<'a>(datum: &'a Datum<'_>) -> RenderResult<Cow<'a, str>> {
    let text = to_text(datum)?;
    if !matches!(datum, Datum::Text(_)) && is_container(&text) {
        return Err(RenderError::NotScalar.into());
    }
    Ok(text)
}
