//! The JetStream API calls of inputs, outputs and buckets, made through the library's `Context`.
//!
//! A call uses `Context::request` where the library's typed method is not sufficient. See
//! docs/libraries.md.

mod consumer_info;
mod error;

use async_nats::datetime::DateTime;
use async_nats::jetstream::response::Response;
use async_nats::jetstream::stream::RawMessage;
use async_nats::jetstream::{self, ErrorCode, consumer, message};
use async_nats::{Message, Subject};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use serde_json::{Value, json};
use tracing::debug;

pub(crate) use self::consumer_info::ConsumerInfo;
pub(crate) use self::error::{ApiError, allow_not_found};
pub(crate) use async_nats::jetstream::stream::Info as StreamInfo;

use self::consumer_info::merge_config;
use super::client::Client;
use super::convert;
use crate::model::Event;

/// A message that was read directly from its stream.
pub(super) struct StoredMessage {
    pub seq: u64,
    /// When the stream stored it, in nanoseconds since 1970.
    pub timestamp: i64,
    pub event: Event,
}

/// The library parses an acknowledgement subject only as part of a message, which owns a
/// `Context`. Reusing one message avoids a clone of that per delivery.
pub(super) struct AckSubjectParser(jetstream::Message);

impl AckSubjectParser {
    pub(super) fn new(client: &Client) -> Self {
        let message = Message {
            subject: Subject::from_static(""),
            reply: None,
            payload: Default::default(),
            headers: None,
            status: None,
            description: None,
            length: 0,
        };
        let context = client.jetstream().clone();
        Self(jetstream::Message { message, context })
    }

    pub(super) fn parse(&mut self, ack_subject: Subject) -> Option<message::Info<'_>> {
        self.0.message.reply = Some(ack_subject);
        self.0.info().ok()
    }
}

impl Client {
    pub(super) fn format_api_subject(&self, call: &str) -> String {
        format!("{}.{call}", self.settings().format_api_prefix())
    }

    /// Runs a library call that sends one request to `subject` and transfers about `byte_count`.
    pub(super) async fn call_api<T, E: Into<async_nats::Error>>(
        &self,
        subject: &str,
        byte_count: usize,
        request: impl Future<Output = Result<T, E>>,
    ) -> Result<T, ApiError> {
        // Boxed, to keep the futures of the many callers small.
        let result = Box::pin(self.run_request(subject, byte_count, Box::pin(request))).await;
        let result = result.map_err(|error| ApiError::from_request(subject, error))?;
        result.map_err(|error| ApiError::from_library(subject, error.into()))
    }

    async fn request_json<T: DeserializeOwned>(
        &self,
        call: &str,
        body: Value,
        byte_count: usize,
    ) -> Result<T, ApiError> {
        let subject = self.format_api_subject(call);
        let request = self.jetstream().request(call.to_owned(), &body);
        match self.call_api(&subject, byte_count, request).await? {
            Response::Ok(response) => Ok(response),
            Response::Err { error: source } => Err(ApiError::Rejected { subject, source }),
        }
    }

    pub(super) async fn check_jetstream(&self) -> Result<(), ApiError> {
        self.request_json::<IgnoredAny>("INFO", json!({}), 0)
            .await?;
        Ok(())
    }

    /// Returns the names of all streams that have subjects under `filter`.
    pub(super) async fn list_streams_by_subject(
        &self,
        filter: &str,
    ) -> Result<Vec<String>, ApiError> {
        #[derive(Deserialize)]
        struct Names {
            streams: Option<Vec<String>>,
        }
        let body = json!({ "subject": filter });
        let names: Names = self.request_json("STREAM.NAMES", body, 0).await?;
        Ok(names.streams.unwrap_or_default())
    }

    pub(super) async fn fetch_stream_info(&self, stream: &str) -> Result<StreamInfo, ApiError> {
        let subject = self.format_api_subject(&format!("STREAM.INFO.{stream}"));
        let request = self.jetstream().get_stream(stream);
        let result = self.call_api(&subject, 0, request).await;
        Ok(require_stream(result, stream)?.cached_info().clone())
    }

    /// Returns `None` if the consumer does not exist. A missing stream is an error.
    pub(super) async fn fetch_consumer_info(
        &self,
        stream: &str,
        consumer: &str,
    ) -> Result<Option<ConsumerInfo>, ApiError> {
        let call = format!("CONSUMER.INFO.{stream}.{consumer}");
        let result = require_stream(self.request_json(&call, json!({}), 0).await, stream);
        let json = allow_not_found(result, ErrorCode::CONSUMER_NOT_FOUND)?;
        let info = json.map(ConsumerInfo::from_json).transpose();
        info.map_err(convert_decode_error)
    }

    /// Creates or updates the durable consumer that `config` names. `raw_config` is the server's
    /// config that `config` was derived from, or null.
    pub(super) async fn put_consumer(
        &self,
        stream: &str,
        config: &consumer::Config,
        raw_config: &Value,
    ) -> Result<ConsumerInfo, ApiError> {
        let consumer = config.durable_name.as_deref().unwrap_or_default();
        debug!(
            stream,
            consumer,
            deliver_policy = ?config.deliver_policy,
            max_ack_pending = config.max_ack_pending,
            "creating or updating a consumer"
        );
        let call = format!("CONSUMER.DURABLE.CREATE.{stream}.{consumer}");
        let body = json!({ "stream_name": stream, "config": merge_config(config, raw_config) });
        let json = self.request_json(&call, body, 0).await?;
        ConsumerInfo::from_json(json).map_err(convert_decode_error)
    }

    /// Succeeds if the consumer does not exist.
    pub(super) async fn delete_consumer(
        &self,
        stream: &str,
        consumer: &str,
    ) -> Result<(), ApiError> {
        debug!(stream, consumer, "deleting a consumer");
        let subject = self.format_api_subject(&format!("CONSUMER.DELETE.{stream}.{consumer}"));
        let request = self
            .jetstream()
            .delete_consumer_from_stream(consumer, stream);
        let result = self.call_api(&subject, 0, request).await;
        allow_not_found(result, ErrorCode::CONSUMER_NOT_FOUND).map(drop)
    }

    /// Returns the message that `query` selects, even if its headers are malformed. `byte_count` is
    /// its expected maximum size, for the timeout.
    pub(super) async fn fetch_message(
        &self,
        stream: &str,
        query: Value,
        byte_count: usize,
    ) -> Result<Option<StoredMessage>, ApiError> {
        #[derive(Deserialize)]
        struct GetResponse {
            message: RawMessage,
        }
        let call = format!("STREAM.MSG.GET.{stream}");
        let result = self.request_json(&call, query, byte_count).await;
        let Some(GetResponse { message }) = allow_not_found(result, ErrorCode::NO_MESSAGE_FOUND)?
        else {
            return Ok(None);
        };
        let decode = |text: String| BASE64_STANDARD.decode(text).map_err(convert_decode_error);
        let event = Event {
            headers: convert::parse_stored_headers(&decode(message.headers.unwrap_or_default())?),
            ..Event::new(message.subject, decode(message.payload)?)
        };
        Ok(Some(StoredMessage {
            seq: message.sequence,
            timestamp: to_unix_nanos(message.time),
            event,
        }))
    }
}

pub(crate) fn to_unix_nanos(time: DateTime) -> i64 {
    time.unix_timestamp_nanos().try_into().unwrap_or_default()
}

fn convert_decode_error(error: impl Into<async_nats::Error>) -> ApiError {
    ApiError::InvalidResponse(error.into())
}

fn require_stream<T>(result: Result<T, ApiError>, stream: &str) -> Result<T, ApiError> {
    allow_not_found(result, ErrorCode::STREAM_NOT_FOUND)?.ok_or_else(|| ApiError::StreamNotFound {
        stream: stream.to_owned(),
    })
}
