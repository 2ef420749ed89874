//! The endpoint that evaluates an unsaved point against the live values of its sources.

use std::error::Error;
use std::time::Instant;

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::evaluate::{SourceReading, to_source_reading};
use super::point::{ComputedPoint, DeviceOptions, PointOptions};
use crate::connector::tool::{
    BodyFormat, Tool, ToolError, ToolHandler, ToolRequest, ToolResult, serialize_response,
};
use crate::points::gateway_variable::check_gateway_fields;
use crate::points::{LookupError, PointReference};

pub(super) const TOOLS: &[Tool] = &[Tool {
    name: "preview",
    summary: "Evaluate an expression against the live values of its sources",
    description: "The config is not changed. Status 422 reports an invalid expression or an \
        unknown source.",
    query: None,
    request_body: Some(BodyFormat::Json(PreviewRequest::json_schema)),
    response: BodyFormat::Json(Preview::json_schema),
    handler: ToolHandler::Request(preview_point),
}];

#[derive(Deserialize, JsonSchema)]
struct PreviewRequest {
    point: PointOptions,
    #[serde(default)]
    device: DeviceOptions,
}

#[derive(Serialize, JsonSchema)]
struct Preview {
    #[serde(flatten)]
    result: ReadingFields,
    /// Why the expression failed.
    error: Option<String>,
    sources: IndexMap<String, SourcePreview>,
}

#[derive(Serialize, JsonSchema)]
struct SourcePreview {
    point: PointReference,
    #[serde(flatten)]
    reading: ReadingFields,
    units: Option<Box<str>>,
}

#[derive(Serialize, JsonSchema)]
struct ReadingFields {
    /// Null, like `bad`, while a source waits for its first reading.
    value: Option<Json>,
    bad: Option<String>,
}

impl From<&SourceReading> for ReadingFields {
    fn from(reading: &SourceReading) -> Self {
        let reading = reading.as_ref().map(Result::as_ref);
        Self {
            value: reading.and_then(|reading| Some(reading.ok()?.to_json())),
            bad: reading.and_then(|reading| Some(reading.err()?.to_string())),
        }
    }
}

fn to_tool_error(error: impl Error + Send + Sync + 'static) -> ToolError {
    ToolError::InvalidSettings(error.into())
}

fn preview_point(request: &ToolRequest) -> ToolResult {
    let PreviewRequest { point, device } = request.parse_json()?;
    let (snapshot, now) = (&request.snapshot, Instant::now());
    let point = ComputedPoint::new(&point, &[&device]).map_err(to_tool_error)?;
    check_gateway_fields(&point.expression, &snapshot.gateway).map_err(to_tool_error)?;
    let (mut readings, mut sources) = (Vec::new(), IndexMap::new());
    for source in &point.sources {
        match snapshot.points.check_pattern(&(&source.reference).into()) {
            Ok(()) | Err(LookupError::Disabled { .. }) => {}
            Err(error) => return Err(to_tool_error(error)),
        }
        let handle = snapshot.points.find_point(&source.reference);
        let handle = handle.as_ref();
        let reading =
            to_source_reading(handle.map(|it| it.get_current_reading(point.max_age, now)));
        let preview = SourcePreview {
            point: source.reference.clone(),
            reading: (&reading).into(),
            units: handle.and_then(|handle| handle.descriptor().units.clone()),
        };
        sources.insert(source.variable.clone(), preview);
        readings.push(reading);
    }
    let (reading, error) = match point.evaluate(&readings, &snapshot.gateway) {
        Ok(reading) => (reading, None),
        Err(error) => (Some(Err(error.to_quality())), Some(error.to_string())),
    };
    serialize_response(&Preview {
        result: (&reading).into(),
        error,
        sources,
    })
}
