//! The webhook and InfluxDB outputs, and the minimal HTTP client that they use.

pub(crate) mod client;
mod endpoint;
pub(crate) mod influxdb;
mod output;
mod request;
mod response;
mod session;
mod settings;

use crate::connector::{ConnectorFactory, ConnectorType, PageSettings};

pub(crate) const CONNECTOR_TYPE: ConnectorType = ConnectorType {
    name: "http",
    title: "Webhook",
    input: None,
    output: Some(ConnectorFactory::from_settings::<settings::WebhookSettings>()),
    server: None,
    ota: None,
    page: PageSettings {
        summary: "An HTTP request to your own service for each event.",
        primary_keys: &["url", "token"],
        examples: &[("url", "https://example.com/events")],
        ..PageSettings::DEFAULT
    },
};
