//! A record in the form in which an output sends it.

use std::error::Error;

use crate::model::{Address, Message};

/// The result of [`super::Output::prepare_message`].
#[derive(Debug, Clone, Default)]
pub struct WireMessage {
    /// The topic, headers and payload as the destination receives them, with credentials masked.
    pub message: Message,
    /// The name of a further header, which carries the record's id.
    pub id_header: Option<&'static str>,
    /// Whether the destination keeps the message for later subscribers.
    pub retain: bool,
    /// Present if the message is sent as an HTTP request.
    pub request: Option<Box<RequestTarget>>,
}

/// The method and the URL of an HTTP request.
#[derive(Debug, Clone)]
pub struct RequestTarget {
    pub method: String,
    /// It may contain secrets.
    pub url: Address,
}

impl From<Message> for WireMessage {
    fn from(message: Message) -> Self {
        Self {
            message,
            ..Self::default()
        }
    }
}

/// Why an output can never send a record, which then becomes a dead letter.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub struct InvalidRecordError(Box<dyn Error + Send + Sync>);

impl InvalidRecordError {
    pub fn new(cause: impl Error + Send + Sync + 'static) -> Self {
        Self(Box::new(cause))
    }
}
