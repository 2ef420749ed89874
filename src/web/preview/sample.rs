//! The sample events in a preview request.

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::Value as Json;
use utoipa::ToSchema;

use super::SizedSample;
use crate::config::ValidatedConfig;
use crate::model::{ReplyTo, Timestamp, format_suggestion};
use crate::simulator::{SampleError, SampleEvent, decode_hex, parse_timestamp};
use crate::util::clock;
use crate::web::ApiResult;
use crate::web::error::ApiError;

const MAX_SAMPLES: usize = 1000;
/// Stands for the requester of a sample event, so that a preview shows the reply to it.
const REQUESTER_TOPIC: &str = "";

#[derive(Deserialize, ToSchema)]
#[schema(as = SampleEvent)]
pub(super) struct SampleEventJson {
    /// Default, and for the name of a route: the first input whose events reach the route.
    input: Option<String>,
    subject: String,
    /// A string is the payload in `encoding`. Any other value is encoded as JSON.
    #[schema(value_type = Value)]
    payload: Json,
    #[serde(default)]
    encoding: SampleEncoding,
    #[serde(default)]
    headers: IndexMap<String, Vec<String>>,
    /// Default: the `time` in the payload of a point input's event, or else the current time.
    #[schema(format = DateTime)]
    time: Option<String>,
}

#[derive(Default, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum SampleEncoding {
    #[default]
    Text,
    Hex,
    Base64,
}

#[derive(Debug, thiserror::Error)]
enum SampleJsonError {
    #[error("there are {count} events, over the limit of {MAX_SAMPLES}")]
    TooMany { count: usize },
    #[error("there is no input `{name}`; {suggestion}")]
    UnknownInput { name: String, suggestion: String },
    #[error("`payload` must be a string if `encoding` is `hex` or `base64`")]
    PayloadNotString,
    #[error("the payload is not base64: {0}")]
    InvalidBase64(#[from] base64::DecodeError),
    #[error(transparent)]
    Sample(#[from] SampleError),
}

/// `route_inputs` are the inputs whose events can reach the route.
pub(super) fn convert_samples(
    events: Vec<SampleEventJson>,
    plan: &ValidatedConfig,
    route_inputs: &[usize],
) -> ApiResult<Vec<SizedSample>> {
    let (count, now) = (events.len(), clock::now());
    let samples = (count <= MAX_SAMPLES)
        .ok_or(SampleJsonError::TooMany { count })
        .and_then(|()| {
            (events.into_iter())
                .map(|event| event.into_sample(plan, route_inputs, now))
                .collect()
        });
    samples.map_err(|error| ApiError::InvalidSample(error.into()))
}

impl SampleEventJson {
    fn into_sample(
        self,
        plan: &ValidatedConfig,
        route_inputs: &[usize],
        now: Timestamp,
    ) -> Result<SizedSample, SampleJsonError> {
        let input = self.find_input(plan, route_inputs)?;
        let payload: Bytes = match (self.payload, self.encoding) {
            (Json::String(text), SampleEncoding::Text) => text.into(),
            (Json::String(text), SampleEncoding::Hex) => decode_hex(&text)?,
            (Json::String(text), SampleEncoding::Base64) => {
                BASE64_STANDARD.decode(text.trim())?.into()
            }
            (value, SampleEncoding::Text) => value.to_string().into(),
            _ => return Err(SampleJsonError::PayloadNotString),
        };
        let payload_bytes = payload.len();
        let mut sample = SampleEvent::new(plan, input, &self.subject, payload);
        sample.event.headers = (self.headers.iter())
            .flat_map(|(name, values)| values.iter().map(move |value| (name, value)))
            .collect();
        if plan.topology.inputs[input].capabilities.has_reply_addresses {
            sample.event.reply_to = Some(ReplyTo {
                topic: REQUESTER_TOPIC.into(),
                correlation: None,
            });
        }
        sample.timestamp = match &self.time {
            Some(time) => parse_timestamp(time)?,
            None => sample.read_payload_time(plan).unwrap_or(now),
        };
        Ok((sample, payload_bytes))
    }

    fn find_input(
        &self,
        plan: &ValidatedConfig,
        route_inputs: &[usize],
    ) -> Result<usize, SampleJsonError> {
        let names = plan.topology.inputs.iter().map(|input| &*input.name);
        let name = self.input.as_deref().unwrap_or_default();
        let uses_default = self.input.is_none() || plan.routes.contains_key(name);
        let default = route_inputs.first().copied().filter(|_| uses_default);
        let index = names.clone().position(|known| known == name).or(default);
        index.ok_or_else(|| SampleJsonError::UnknownInput {
            name: name.to_owned(),
            suggestion: format_suggestion(name, names),
        })
    }
}
