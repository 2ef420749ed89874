//! What the page needs to know about connectors: their types, and which ones accept messages.

use std::collections::BTreeMap;

use actix_web::web::Json;
use serde::Serialize;
use utoipa::ToSchema;

use super::{AppState, assets};
use crate::connector::{AcceptedMessages, ConnectorType};

#[derive(Serialize, ToSchema)]
pub(super) struct ConnectorTypeList {
    items: Vec<ConnectorTypeInfo>,
}

#[derive(Serialize, ToSchema)]
struct ConnectorTypeInfo {
    /// The value of `type` in the config.
    name: &'static str,
    title: &'static str,
    summary: &'static str,
    has_input: bool,
    has_output: bool,
    has_server: bool,
    /// Whether it has a point driver, and with it the endpoints below `/api/v1/NAME`.
    has_points: bool,
    /// Config keys that the form shows first.
    primary_keys: Vec<&'static str>,
    /// Placeholder values, by config key.
    examples: BTreeMap<&'static str, &'static str>,
    /// Field labels, by config key.
    labels: BTreeMap<&'static str, &'static str>,
    /// The URL of the JavaScript module that extends the page, relative to the page.
    #[schema(required)]
    extension: Option<String>,
}

impl From<&ConnectorType> for ConnectorTypeInfo {
    fn from(connector_type: &ConnectorType) -> Self {
        let page = connector_type.page;
        Self {
            name: connector_type.name,
            title: connector_type.title,
            summary: page.summary,
            has_input: connector_type.input.is_some(),
            has_output: connector_type.output.is_some(),
            has_server: connector_type.server.is_some(),
            has_points: connector_type.point_driver().is_some(),
            primary_keys: page.primary_keys.to_vec(),
            examples: page.examples.iter().copied().collect(),
            labels: page.labels.iter().copied().collect(),
            extension: assets::find_extension_url(connector_type),
        }
    }
}

/// The connector types of this build
#[utoipa::path(
    get,
    path = "/api/v1/connector-types",
    tag = "config",
    responses((status = OK, description = "OK", body = ConnectorTypeList))
)]
pub(crate) async fn list_connector_types(app: AppState) -> Json<ConnectorTypeList> {
    let connector_types = app.gateway.get_config().connector_types;
    let items = connector_types.iter().map(Into::into).collect();
    Json(ConnectorTypeList { items })
}

#[derive(Serialize, ToSchema)]
pub(super) struct RouteTargetList {
    items: Vec<String>,
}

/// The names that a route's `to` can list
///
/// All outputs, followed by the inputs that accept messages or commands.
#[utoipa::path(
    get,
    path = "/api/v1/route-targets",
    tag = "config",
    responses((status = OK, description = "OK", body = RouteTargetList))
)]
pub(crate) async fn list_route_targets(app: AppState) -> Json<RouteTargetList> {
    let config = app.gateway.get_config();
    let outputs = config.outputs.iter().map(|output| &output.name);
    let inputs = config
        .inputs
        .iter()
        .filter(|input| input.connector.capabilities().accepts != AcceptedMessages::Replies)
        .filter(|input| !input.connector.is_read_only())
        .map(|input| &input.name);
    let items = outputs.chain(inputs).cloned().collect();
    Json(RouteTargetList { items })
}
