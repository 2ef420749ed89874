//! The JSON representation of events and messages.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use indexmap::IndexMap;
use serde::Serialize;
use utoipa::ToSchema;

use crate::control::{MASK, is_likely_secret_name};
use crate::model::Headers;
use crate::runtime::TappedEvent;

pub(crate) const JSON_LINES: &str = "application/x-ndjson";

#[derive(Serialize, ToSchema)]
#[schema(as = Event)]
pub(super) struct EventJson {
    input: String,
    subject: String,
    #[schema(format = DateTime)]
    time: String,
    #[serde(flatten)]
    content: ContentJson,
}

impl From<&TappedEvent> for EventJson {
    fn from(captured: &TappedEvent) -> Self {
        let event = &captured.event;
        Self {
            input: captured.input.clone(),
            subject: event.subject.to_string(),
            time: captured.timestamp.to_rfc3339(),
            content: ContentJson::new(&event.headers, &event.payload, captured.payload_bytes),
        }
    }
}

#[derive(Serialize, ToSchema)]
#[schema(as = Message)]
pub(super) struct MessageJson {
    pub topic: String,
    #[serde(flatten)]
    pub content: ContentJson,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Content)]
pub(super) struct ContentJson {
    /// The values of each header. Those of a header that may hold a credential are masked.
    headers: IndexMap<String, Vec<String>>,
    encoding: PayloadEncoding,
    payload: String,
    /// Bytes in the whole payload.
    size: usize,
    truncated: bool,
}

/// Base64 where the payload is not UTF-8.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum PayloadEncoding {
    Text,
    Base64,
}

impl ContentJson {
    /// `payload` may be a prefix of the whole payload, which has `size` bytes.
    pub(super) fn new(headers: &Headers, payload: &[u8], size: usize) -> Self {
        let truncated = payload.len() < size;
        let text = match str::from_utf8(payload) {
            // The truncation split a character.
            Err(error) if truncated && error.error_len().is_none() => {
                str::from_utf8(&payload[..error.valid_up_to()])
            }
            text => text,
        };
        let (encoding, payload) = match text {
            Ok(text) => (PayloadEncoding::Text, text.to_owned()),
            Err(_) => (PayloadEncoding::Base64, STANDARD.encode(payload)),
        };
        Self {
            headers: group_headers(headers),
            encoding,
            payload,
            size,
            truncated,
        }
    }
}

fn group_headers(headers: &Headers) -> IndexMap<String, Vec<String>> {
    let mut groups = IndexMap::<_, Vec<_>>::new();
    for (name, value) in headers.iter() {
        let value = if is_likely_secret_name(name) {
            MASK
        } else {
            value
        };
        groups.entry(name.into()).or_default().push(value.into());
    }
    groups
}

/// Appends `value` and a line break to `buffer`.
pub(crate) fn write_json_line(
    buffer: &mut Vec<u8>,
    value: &impl Serialize,
) -> serde_json::Result<()> {
    serde_json::to_writer(&mut *buffer, value)?;
    buffer.push(b'\n');
    Ok(())
}
