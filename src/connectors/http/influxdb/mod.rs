//! The InfluxDB output. `docs/influxdb.md` describes its behaviour.
//!
//! | Module | Job |
//! |---|---|
//! | `settings` | The config keys, and the write URL |
//! | `encoder` | One line for each record |
//! | `syntax` | Escaping and scanning of line protocol |
//! | `field_types` | The type that each field keeps |
//! | `collisions` | Distinct timestamps for distinct samples |
//! | `output` | Sends batches and classifies responses |
//! | `partial_write` | Finds the lines that the server rejected |

mod collisions;
mod encoder;
mod field_types;
mod output;
mod partial_write;
mod settings;
mod syntax;
#[cfg(test)]
mod tests;

use crate::connector::{ConnectorFactory, ConnectorType, PageSettings};

pub(crate) const CONNECTOR_TYPE: ConnectorType = ConnectorType {
    name: "influxdb",
    title: "InfluxDB",
    input: None,
    output: Some(ConnectorFactory::from_settings::<settings::InfluxSettings>()),
    server: None,
    ota: None,
    page: PageSettings {
        summary: "Points written to a time series database, version 1 or 2.",
        primary_keys: &[
            "url", "database", "user", "password", "org", "bucket", "token",
        ],
        examples: &[("url", "http://historian.example.com:8086")],
        labels: &[
            ("database", "Database (version 1)"),
            ("org", "Organization (version 2)"),
            ("bucket", "Bucket (version 2)"),
            ("token", "Token (version 2)"),
        ],
        ..PageSettings::DEFAULT
    },
};
