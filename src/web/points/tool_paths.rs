//! Generates the OpenAPI path items of the drivers' tools from their JSON Schemas.

use schemars::JsonSchema;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};

use super::list_driver_types;
use super::tools::{DeviceQuery, get_path};
use crate::connector::ConnectorType;
use crate::connector::tool::{BodyFormat, SchemaFn, Tool, ToolHandler};
use crate::web::openapi::ERROR_RESPONSE_NAME;

/// Adds an operation for each tool of each driver to the serialized OpenAPI `document`.
pub(crate) fn describe_tools(document: &mut Value, connector_types: &[ConnectorType]) {
    for driver_type in list_driver_types(connector_types) {
        for tool in driver_type.driver.tools {
            let path = driver_type.base_path() + &get_path(tool);
            let method = tool.request_body.map_or("get", |_| "post");
            document["paths"][path][method] = describe_operation(driver_type.name, tool);
        }
    }
}

fn describe_operation(type_name: &str, tool: &Tool) -> Value {
    let mut operation = json!({
        "tags": [type_name],
        "summary": tool.summary,
        "description": tool.description,
        "operationId": format!("{type_name}_{}", tool.name.replace('.', "_")),
        "parameters": describe_parameters(tool),
        "responses": {
            "200": {
                "description": "OK",
                "content": describe_body(tool.response, create_settings().for_serialize()),
            },
            "default": { "$ref": format!("#/components/responses/{ERROR_RESPONSE_NAME}") },
        },
    });
    if let Some(format) = tool.request_body {
        let content = describe_body(format, create_settings());
        operation["requestBody"] = json!({ "required": true, "content": content });
    }
    operation
}

fn describe_parameters(tool: &Tool) -> Vec<Value> {
    let input_name =
        json!({ "name": "name", "in": "path", "required": true, "schema": { "type": "string" } });
    let mut parameters = match tool.handler {
        ToolHandler::Request(_) => Vec::new(),
        ToolHandler::Input(_) => vec![input_name],
        ToolHandler::DeviceConfig(_) => {
            [vec![input_name], describe_query(DeviceQuery::json_schema)].concat()
        }
    };
    parameters.extend(tool.query.into_iter().flat_map(describe_query));
    parameters
}

/// Returns one parameter for each property of an object schema.
fn describe_query(build_schema: SchemaFn) -> Vec<Value> {
    let schema = build_schema(&mut create_settings().into_generator()).to_value();
    let required_names = schema["required"].as_array();
    let properties = schema["properties"].as_object().into_iter().flatten();
    properties
        .map(|(name, property)| {
            let is_required = required_names.is_some_and(|names| names.contains(&json!(name)));
            json!({ "name": name, "in": "query", "required": is_required, "schema": property })
        })
        .collect()
}

fn describe_body(format: BodyFormat, settings: SchemaSettings) -> Value {
    match format {
        BodyFormat::Json(build_schema) => {
            json!({ "application/json": { "schema": build_schema(&mut settings.into_generator()) } })
        }
        BodyFormat::Csv => json!({ "text/csv": { "schema": { "type": "string" } } }),
    }
}

fn create_settings() -> SchemaSettings {
    SchemaSettings::draft2020_12().with(|settings| settings.inline_subschemas = true)
}
