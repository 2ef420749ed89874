//! The errors of JetStream API calls.

use std::error::Error;

use async_nats::jetstream::context::{
    self, CreateStreamError, CreateStreamErrorKind, GetStreamError, GetStreamErrorKind,
    RequestErrorKind,
};
use async_nats::jetstream::stream::{ConsumerError, ConsumerErrorKind};
use async_nats::jetstream::{self, ErrorCode};

use crate::connector::ConnectorError;
use crate::connectors::nats::client::RequestError;

#[derive(Debug, thiserror::Error)]
pub enum ApiError {
    #[error(transparent)]
    Connection(ConnectorError),
    #[error("JetStream does not respond to `{subject}`; check that it is enabled for this account")]
    NoResponse { subject: String },
    #[error("JetStream rejected `{subject}`: {source}")]
    Rejected {
        subject: String,
        source: jetstream::Error,
    },
    #[error("the JetStream request `{subject}` failed: {source}")]
    Client {
        subject: String,
        source: async_nats::Error,
    },
    #[error("invalid response from JetStream: {0}")]
    InvalidResponse(#[source] async_nats::Error),
    #[error("stream `{stream}` not found; create it first")]
    StreamNotFound { stream: String },
    #[error("consumer `{consumer}` not found on the stream `{stream}`; create it first")]
    ConsumerNotFound { stream: String, consumer: String },
}

impl ApiError {
    pub(super) fn from_request(subject: &str, error: RequestError) -> Self {
        match error {
            RequestError::Connection(error) => Self::Connection(error),
            RequestError::PermissionDenied(denial) => Self::Connection(denial.into()),
            RequestError::Timeout => Self::NoResponse {
                subject: subject.to_owned(),
            },
        }
    }

    pub(super) fn from_library(subject: &str, error: async_nats::Error) -> Self {
        let subject = subject.to_owned();
        let causes = || std::iter::successors(Some(&*error as &dyn Error), |it| (*it).source());
        let mut request_errors =
            causes().filter_map(<dyn Error>::downcast_ref::<context::RequestError>);
        if let Some(source) = causes().find_map(extract_server_error) {
            Self::Rejected { subject, source }
        } else if request_errors.any(|error| error.kind() == RequestErrorKind::NoResponders) {
            Self::NoResponse { subject }
        } else {
            Self::Client {
                subject,
                source: error,
            }
        }
    }

    pub(crate) fn has_code(&self, code: ErrorCode) -> bool {
        matches!(self, Self::Rejected { source, .. } if source.error_code() == code)
    }
}

impl From<ApiError> for ConnectorError {
    fn from(error: ApiError) -> Self {
        match error {
            ApiError::Connection(error) => error,
            error => Self::refused(error),
        }
    }
}

/// Converts the server error with `not_found_code` to `None`.
pub(crate) fn allow_not_found<T>(
    result: Result<T, ApiError>,
    not_found_code: ErrorCode,
) -> Result<Option<T>, ApiError> {
    match result {
        Err(error) if error.has_code(not_found_code) => Ok(None),
        result => result.map(Some),
    }
}

/// Each call of the library wraps the server's error in a type of its own.
fn extract_server_error(error: &(dyn Error + 'static)) -> Option<jetstream::Error> {
    if let Some(GetStreamErrorKind::JetStream(error)) =
        error.downcast_ref().map(GetStreamError::kind)
    {
        Some(error)
    } else if let Some(CreateStreamErrorKind::JetStream(error)) =
        error.downcast_ref().map(CreateStreamError::kind)
    {
        Some(error)
    } else if let Some(ConsumerErrorKind::JetStream(error)) =
        error.downcast_ref().map(ConsumerError::kind)
    {
        Some(error)
    } else {
        error.downcast_ref().cloned()
    }
}
