//! Sends batches to the write API, one request at a time.

use std::io::{self, Read, Write};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use hyper::header::{self, HeaderValue};
use hyper::{Method, Request, Uri};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio::time::timeout;

use super::super::client::BUFFER_BYTES;
use super::super::endpoint::Endpoint;
use super::super::request::Credentials;
use super::super::response::HttpResponse;
use super::super::session::Session;
use super::collisions::RecentSamples;
use super::encoder::{InfluxEncoder, Schema};
use super::field_types::{self, FieldTypes};
use super::partial_write::{Line, is_line_error, split_failed_lines};
use super::syntax;
use crate::connector::{
    ConfigSnapshot, ConnectorError, GatewayContext, InvalidRecordError, LineEncoder, LineFormat,
    Output, OutputCapabilities, OutputContext, RequestTarget, Response, RunFuture, WireMessage,
};
use crate::model::{Address, Headers, Message, Record};
use crate::store::kv::KvStore;

const CONTENT_TYPE: &str = "text/plain; charset=utf-8";
/// A batch that is decompressed and compressed again, the codec's state, and `RecentSamples`.
const BATCH_MEMORY_BYTES: usize = 1 << 20;
const MAX_QUOTED_CHARS: usize = 400;

pub(super) struct InfluxOutput {
    pub endpoint: Endpoint,
    pub target: Uri,
    /// The server's address and `target`, for previews.
    pub write_url: Address,
    pub timeout: Duration,
    pub schema: Arc<Schema>,
    /// It outlives a connection, so that a resend gets the same timestamps.
    pub recent_samples: Arc<Mutex<RecentSamples>>,
}

impl LineFormat for InfluxOutput {
    fn get_content_type(&self) -> &'static str {
        CONTENT_TYPE
    }

    fn create_encoder(
        &self,
        config_snapshot: watch::Receiver<Arc<ConfigSnapshot>>,
        kv: Option<&KvStore>,
    ) -> Box<dyn LineEncoder> {
        Box::new(InfluxEncoder {
            schema: self.schema.clone(),
            config_snapshot,
            field_types: FieldTypes::new(kv),
            recent_samples: kv.map_or_default(|_| self.recent_samples.clone()),
        })
    }
}

impl Output for InfluxOutput {
    fn capabilities(&self) -> OutputCapabilities {
        OutputCapabilities {
            has_literal_dots: true,
            response_timeout: self.timeout,
            base_memory_bytes: 4 * BUFFER_BYTES + BATCH_MEMORY_BYTES + field_types::MEMORY_BYTES,
            ..OutputCapabilities::default()
        }
    }

    fn get_line_format(&self) -> Option<&dyn LineFormat> {
        Some(self)
    }

    /// The payload of `record` is already line protocol.
    fn prepare_message(&self, record: Record) -> Result<WireMessage, InvalidRecordError> {
        let credentials = Credentials::mask(&self.endpoint).map_err(InvalidRecordError::new)?;
        let request = self.build_request(&credentials, record.message.payload.clone(), false);
        let headers = request.headers().iter();
        let headers: Headers = headers
            .map(|(name, value)| (name.as_str(), String::from_utf8_lossy(value.as_bytes())))
            .collect();
        Ok(WireMessage {
            message: Message {
                headers,
                ..record.message
            },
            request: Some(Box::new(RequestTarget {
                method: request.method().to_string(),
                url: self.write_url.clone(),
            })),
            ..WireMessage::default()
        })
    }

    fn run(&self, context: OutputContext) -> RunFuture<'_> {
        Box::pin(async move {
            let (outbox, reporter) = (context.outbox, context.reporter);
            let opening = Session::open(&self.endpoint);
            let mut session = reporter.wait_with_heartbeat(opening).await?;
            outbox.set_connected(1);
            while let Some((ticket, batch)) =
                reporter.wait_with_heartbeat(outbox.next_record()).await
            {
                let writing = self.write_batch(&mut session, &batch.message);
                outbox.respond(ticket, reporter.wait_with_heartbeat(writing).await?);
            }
            Ok(())
        })
    }

    fn describe_timeout(&self, _: &str, timeout: Duration, _: bool) -> ConnectorError {
        self.endpoint.describe_timeout(timeout)
    }

    /// Writes no lines, which checks the credentials and that the database exists.
    fn test_connection<'a>(&'a self, _: &'a GatewayContext) -> RunFuture<'a> {
        Box::pin(async {
            let mut session = Session::open(&self.endpoint).await?;
            let request = self.build_request(&session.credentials, Bytes::new(), false);
            let http_response = timeout(self.timeout, session.send_request(request))
                .await
                .map_err(|_| self.endpoint.describe_timeout(self.timeout))??;
            match self.classify_response(&http_response)? {
                // Version 2 rejects an empty body, after it has checked everything else.
                _ if http_response.text.contains("requires points") => Ok(()),
                Response::Throttled(error)
                | Response::Rejected(error)
                | Response::Unavailable(error) => Err(error),
                _ => Ok(()),
            }
        })
    }
}

impl InfluxOutput {
    async fn write_batch(
        &self,
        session: &mut Session<'_>,
        batch: &Message,
    ) -> Result<Response, ConnectorError> {
        let is_compressed = batch.headers.get("Content-Encoding").is_some();
        let text = match is_compressed {
            true => decompress_body(&batch.payload).map_err(ConnectorError::local)?,
            false => batch.payload.clone(),
        };
        let (mut valid_lines, mut rejections) = (Vec::new(), Vec::new());
        for (index, line) in (0..).zip(syntax::split_lines(&text)) {
            match syntax::parse_comment(line) {
                Some(reason) => rejections.push((index, reason)),
                None => valid_lines.push((index, line)),
            }
        }
        // Without a request, a single record must not count as a response from the server.
        if let ([], [(_, reason)]) = (&valid_lines[..], &rejections[..]) {
            return Ok(Response::Invalid(reason.clone()));
        }
        let mut original_body = rejections.is_empty().then(|| batch.payload.clone());
        let mut groups = Vec::from_iter((!valid_lines.is_empty()).then_some(valid_lines));
        while let Some(lines) = groups.pop() {
            let body = match original_body.take() {
                Some(body) => body,
                None => build_body(&lines, is_compressed).map_err(ConnectorError::local)?,
            };
            let request = self.build_request(&session.credentials, body, is_compressed);
            let http_response = session.send_request(request).await?;
            let message = parse_error_message(&http_response.text);
            if !(matches!(http_response.status.as_u16(), 400 | 422) && is_line_error(&message)) {
                match self.classify_response(&http_response)? {
                    Response::Delivered => continue,
                    failure => return session.reload_credentials().map(|()| failure),
                }
            }
            match split_failed_lines(&lines, &message) {
                Some(parts) => groups.extend(parts.into_iter().rev()),
                None => {
                    let reason = self.describe_failure(&http_response);
                    rejections.extend(lines.iter().map(|(index, _)| (*index, reason.clone())));
                }
            }
        }
        rejections.sort_unstable_by_key(|(index, _)| *index);
        Ok(match rejections.is_empty() {
            true => Response::Delivered,
            false => Response::PartiallyDelivered(rejections),
        })
    }

    /// Classifies a response that blames no line. The error is a failed login.
    fn classify_response(&self, http_response: &HttpResponse) -> Result<Response, ConnectorError> {
        let describe = |advice: &str| self.describe_failure(http_response) + advice;
        let generic_response = http_response.classify(self.endpoint.get_server_name());
        Ok(match (http_response.status.as_u16(), generic_response) {
            (401 | 403, _) => {
                let advice = "; check the credentials and their write permission";
                return Err(ConnectorError::unauthorized(describe(advice)));
            }
            (404, _) => Response::Unavailable(ConnectorError::refused(describe(
                "; check `url`, and create the database or bucket",
            ))),
            (413, _) => Response::Invalid(describe("")),
            (500.., Ok(Response::Unavailable(error))) => Response::Unavailable(ConnectorError {
                message: describe("; trying again"),
                ..error
            }),
            (_, response) => response?,
        })
    }

    fn describe_failure(&self, http_response: &HttpResponse) -> String {
        let (server, status) = (self.endpoint.get_server_name(), http_response.status);
        let message = parse_error_message(&http_response.text);
        let message = Vec::from_iter(message.split_whitespace()).join(" ");
        let colon = if message.is_empty() { "" } else { ": " };
        format!("{server} answered {status}{colon}{message:.MAX_QUOTED_CHARS$}")
    }

    fn build_request(
        &self,
        credentials: &Credentials,
        body: Bytes,
        is_compressed: bool,
    ) -> Request<Bytes> {
        let mut headers = credentials.headers.clone();
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static(CONTENT_TYPE));
        headers.insert(header::CONTENT_LENGTH, body.len().into());
        if is_compressed {
            headers.insert(header::CONTENT_ENCODING, HeaderValue::from_static("gzip"));
        }
        let mut request = Request::new(body);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.target.clone();
        *request.headers_mut() = headers;
        request
    }
}

/// Version 1 responds with `{"error": ...}`, and version 2 with `{"message": ...}`.
fn parse_error_message(body: &str) -> String {
    let json: serde_json::Value = serde_json::from_str(body).unwrap_or_default();
    let message = json["error"].as_str().or(json["message"].as_str());
    message.unwrap_or(body).to_owned()
}

fn decompress_body(body: &[u8]) -> io::Result<Bytes> {
    let mut text = Vec::new();
    flate2::bufread::GzDecoder::new(body).read_to_end(&mut text)?;
    Ok(text.into())
}

fn build_body(lines: &[Line<'_>], is_compressed: bool) -> io::Result<Bytes> {
    let text = Vec::from_iter(lines.iter().map(|(_, line)| *line)).concat();
    if !is_compressed {
        return Ok(text.into());
    }
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::default());
    encoder.write_all(&text)?;
    Ok(encoder.finish()?.into())
}
