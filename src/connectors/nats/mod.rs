//! Core NATS and JetStream, in both directions, on async-nats.
//!
//! | Module | Job |
//! |---|---|
//! | `client` | Settings, failover, shared sockets, subscriptions and request timeouts |
//! | `api` | The JetStream API calls that the other modules share |
//! | `input`, `output` | The two connectors |
//! | `bucket` | Key-value buckets, for OTA config updates |
//! | `ota` | OTA config updates over a bucket |

mod api;
mod bucket;
mod client;
mod convert;
mod input;
mod ota;
mod output;

pub use bucket::{Bucket, Entry};
pub use client::{Client, ConnectionSettings};
// For the fuzz target.
pub use {client::PermissionViolation, convert::parse_stored_headers};

use crate::connector::{ConnectorFactory, ConnectorType, PageSettings};

pub const CONNECTOR_TYPE: ConnectorType = ConnectorType {
    name: "nats",
    title: "NATS",
    input: Some(ConnectorFactory::from_settings::<input::InputSettings>()),
    output: Some(ConnectorFactory::from_settings::<output::OutputSettings>()),
    server: None,
    ota: Some(ota::TRANSPORT),
    page: PageSettings {
        summary: "Core NATS or JetStream, on one server or a cluster.",
        primary_keys: &["servers", "subjects", "username", "password", "jetstream"],
        examples: &[
            ("servers", "nats://hub.example.com:4222"),
            ("subjects", "factory.>"),
        ],
        labels: &[
            ("tls_first", "TLS first"),
            ("nkey_seed", "NKey seed"),
            ("creds", "Credentials file"),
            ("jetstream", "JetStream"),
            ("jetstream_domain", "JetStream domain"),
        ],
        ..PageSettings::DEFAULT
    },
};
