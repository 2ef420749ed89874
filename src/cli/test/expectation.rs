//! Compares what a test expects with what the simulator produced.
//!
//! Both sides are formatted as canonical text, in which equal values have equal lines. A test
//! passes if the texts are equal, and their diff is its report.

use std::collections::BTreeMap;
use std::fmt::{self, Write};

use bytes::Bytes;
use serde_json::Value;

use crate::control::{format_unified_diff, mask_url};
use crate::model::{Headers, Priority};
use crate::simulator::{Effect, MessageKind, SentMessage};

/// A sequence of results whose order a test checks. Different channels have no mutual order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Channel {
    /// The failures of one route, or the events that one input rejects.
    Failures(String),
    /// An output, or an input that a route names in `to`.
    Output(String),
    Replies,
}

/// One element of `expected`. A field that is `None` is not compared, except for `error`.
pub(super) struct Expectation {
    pub channel: Channel,
    pub topic: Option<String>,
    pub payload: Option<ExpectedPayload>,
    pub headers: Vec<(String, Vec<String>)>,
    pub retain: Option<bool>,
    pub priority: Option<Priority>,
    pub url: Option<String>,
    pub reply_to: Option<String>,
    /// A substring of the error message.
    pub error: Option<String>,
}

pub(super) struct ExpectedPayload {
    pub bytes: Bytes,
    /// It is compared byte by byte, even if it is valid JSON.
    pub is_binary: bool,
}

impl fmt::Display for Channel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Failures(name) => write!(f, "failures of `{name}`"),
            Self::Output(name) => write!(f, "messages to `{name}`"),
            Self::Replies => f.write_str("replies"),
        }
    }
}

/// Returns a diff for each channel that differs. It is empty if the test passes.
pub(super) fn compare_effects<'a>(
    expected: &'a [Expectation],
    effects: impl Iterator<Item = &'a Effect>,
) -> String {
    let mut channels = BTreeMap::<Channel, (Vec<_>, Vec<_>)>::new();
    for expectation in expected {
        let (expectations, _) = channels.entry(expectation.channel.clone()).or_default();
        expectations.push(expectation);
    }
    for effect in effects {
        let channel = match effect {
            Effect::Sent(sent) if sent.kind == MessageKind::Reply => Channel::Replies,
            Effect::Sent(sent) => Channel::Output(sent.destination.clone()),
            Effect::Failed { origin, .. } => Channel::Failures(origin.clone()),
            Effect::Passed(_) | Effect::Aggregated => continue,
        };
        channels.entry(channel).or_default().1.push(effect);
    }
    let mut report = String::new();
    for (channel, (expectations, effects)) in channels {
        let expected_text: String = expectations.iter().map(|it| it.format()).collect();
        let actual_text: String = (effects.iter().enumerate())
            .map(|(index, effect)| {
                observe_effect(effect, &channel, expectations.get(index).copied())
            })
            .map(|observed| observed.format())
            .collect();
        if expected_text != actual_text {
            let _ = write!(
                report,
                "{channel}: {} expected (-), {} actual (+)\n{}",
                expectations.len(),
                effects.len(),
                format_unified_diff(&expected_text, &actual_text)
            );
        }
    }
    report
}

/// Describes `effect` in the fields that `expected` sets. Without `expected`, those are the topic
/// and the payload.
fn observe_effect(
    effect: &Effect,
    channel: &Channel,
    expected: Option<&Expectation>,
) -> Expectation {
    let mut observed = Expectation {
        channel: channel.clone(),
        topic: None,
        payload: None,
        headers: Vec::new(),
        retain: None,
        priority: None,
        url: None,
        reply_to: None,
        error: None,
    };
    let error = match effect {
        Effect::Sent(sent) => {
            observe_message(sent, expected, &mut observed);
            sent.error.as_ref()
        }
        Effect::Failed { reason, .. } => Some(reason),
        Effect::Passed(_) | Effect::Aggregated => None,
    };
    observed.error = match (error, expected.map(|it| &it.error)) {
        (Some(error), Some(Some(part))) if error.contains(part) => Some(part.clone()),
        // `failed` alone accepts any reason.
        (_, Some(None)) if matches!(channel, Channel::Failures(_)) => None,
        (error, _) => error.cloned(),
    };
    observed
}

fn observe_message(sent: &SentMessage, expected: Option<&Expectation>, observed: &mut Expectation) {
    let message = &sent.wire.message;
    let create_payload = |is_binary| ExpectedPayload {
        bytes: message.payload.clone(),
        is_binary,
    };
    observed.topic = Some(message.topic.to_string());
    let Some(expected) = expected else {
        observed.payload = Some(create_payload(false));
        return;
    };
    observed.topic.take_if(|_| expected.topic.is_none());
    observed.payload = (expected.payload.as_ref()).map(|payload| create_payload(payload.is_binary));
    observed.headers = (expected.headers.iter())
        .map(|(name, _)| (name.clone(), list_header_values(&message.headers, name)))
        .collect();
    observed.retain = expected.retain.map(|_| sent.wire.retain);
    observed.priority = expected.priority.map(|_| message.priority);
    observed.url = (sent.wire.request.as_ref())
        .filter(|_| expected.url.is_some())
        .map(|request| mask_url(&request.url));
    observed.reply_to = (sent.reply_to.as_ref())
        .filter(|_| expected.reply_to.is_some())
        .map(ToString::to_string);
}

fn list_header_values(headers: &Headers, name: &str) -> Vec<String> {
    let matching = headers.iter().filter(|it| it.0.eq_ignore_ascii_case(name));
    matching.map(|(_, value)| value.to_owned()).collect()
}

impl Expectation {
    fn format(&self) -> String {
        let mut text = match self.channel {
            Channel::Failures(_) => "failure\n".to_owned(),
            _ => "message\n".to_owned(),
        };
        let mut add_field = |name: &str, value: Option<String>| {
            if let Some(value) = value {
                let _ = writeln!(text, "  {name}: {}", value.replace('\n', "\n  "));
            }
        };
        let quote = |text: &Option<String>| text.as_ref().map(|text| format!("{text:?}"));
        add_field("topic", quote(&self.topic));
        add_field("url", quote(&self.url));
        add_field("retain", self.retain.map(|retain| retain.to_string()));
        add_field(
            "priority",
            self.priority.map(|it| format!("{it:?}").to_lowercase()),
        );
        add_field("reply_to", quote(&self.reply_to));
        for (name, values) in &self.headers {
            add_field(&format!("header {name}"), Some(format!("{values:?}")));
        }
        if let Some((name, value)) = self.payload.as_ref().map(ExpectedPayload::format) {
            add_field(name, Some(value));
        }
        add_field("error", quote(&self.error));
        text
    }
}

impl ExpectedPayload {
    /// Returns a label and the canonical text.
    fn format(&self) -> (&'static str, String) {
        match str::from_utf8(&self.bytes) {
            Ok(text) if !self.is_binary => match serde_json::from_str::<Value>(text) {
                Ok(mut json) => {
                    json.sort_all_objects();
                    normalize_numbers(&mut json);
                    ("payload", format!("{json:#}"))
                }
                Err(_) => ("payload (not JSON)", format!("{text:?}")),
            },
            _ => ("payload_hex", hex::encode(&self.bytes)),
        }
    }
}

/// Converts each float that equals an integer to that integer, so that `60.0` equals `60`.
fn normalize_numbers(json: &mut Value) {
    match json {
        Value::Array(items) => items.iter_mut().for_each(normalize_numbers),
        Value::Object(members) => members.values_mut().for_each(normalize_numbers),
        Value::Number(number) if number.is_f64() => {
            let whole = number.as_f64().filter(|float| float.fract() == 0.0);
            if let Some(integer) = whole.and_then(|it| serde_json::Number::from_i128(it as i128)) {
                *number = integer;
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn payloads_are_compared_as_json_values_or_else_exactly() {
        let format = |text: &'static str| {
            let bytes = text.into();
            let is_binary = false;
            ExpectedPayload { bytes, is_binary }.format()
        };
        for (left, right, is_equal) in [
            (
                r#"{"a":60,"b":[1e2]}"#,
                r#"{ "b": [100], "a": 60.0 }"#,
                true,
            ),
            (r#""\u00fc""#, r#""ü""#, true),
            ("9007199254740993", "9007199254740992", false),
            ("9007199254740993", "9007199254740992.0", false),
            ("1e300", "2e300", false),
            ("[1,2]", "[2,1]", false),
            (r#"{"a":null}"#, "{}", false),
            (r#""60""#, "60", false),
            (r#""on""#, "on", false),
            ("on ", "on", false),
        ] {
            assert_eq!(format(left) == format(right), is_equal, "{left} {right}");
        }
    }
}
