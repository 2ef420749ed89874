//! Who requested a write, as the audit trail records it.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

use super::Event;

/// The component through which a write arrived, and what that component knows of its sender.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct WriteOrigin {
    /// The component's path in the config, such as `inputs.local`, `servers.hmi` or
    /// `outputs.scada`; or `api`, or `watchdog`.
    pub source: String,
    /// The topic or subject on which the request arrived.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub topic: Option<String>,
    #[serde(flatten)]
    pub client: ClientIdentity,
}

/// A client that is connected to the gateway itself. A broker does not identify its publishers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientIdentity {
    /// The name under which the client was authenticated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub address: Option<SocketAddr>,
}

impl WriteOrigin {
    pub fn new(source: impl Into<String>) -> Self {
        Self {
            source: source.into(),
            ..Self::default()
        }
    }

    /// The origin of a command that a route makes from `event`.
    pub(crate) fn from_event(input: &str, event: &Event) -> Self {
        // Only the name of a built-in source has a dot.
        let prefix = if input.contains('.') { "" } else { "inputs." };
        Self {
            source: format!("{prefix}{input}"),
            topic: Some(event.subject.to_string()),
            client: event.client.as_deref().cloned().unwrap_or_default(),
        }
    }

    #[must_use]
    pub fn with_topic(mut self, topic: impl Into<String>) -> Self {
        self.topic = Some(topic.into());
        self
    }

    #[must_use]
    pub fn with_address(mut self, address: SocketAddr) -> Self {
        self.client.address = Some(address);
        self
    }
}
