//! Passes the values of one write request to their sources, as one command for each device.

use indexmap::IndexMap;
use serde_json::Value as Json;

use super::error::RequestError;
use crate::connector::GatewayContext;
use crate::model::WriteOrigin;
use crate::points::{PointDescriptor, PointReference, WriteRequest, WriteStatus};
use crate::util::token;

/// The commands of one request, by input and device.
#[derive(Default)]
pub(super) struct WritePlan<'a>(IndexMap<(&'a str, &'a str), DeviceCommand>);

#[derive(Default)]
struct DeviceCommand {
    steps: Vec<IndexMap<String, Json>>,
    exceeds_limit: bool,
}

impl<'a> WritePlan<'a> {
    pub(super) fn add_value(
        &mut self,
        source: &'a PointReference,
        descriptor: Option<&PointDescriptor>,
        value: Json,
    ) {
        let command = self.0.entry((&source.input, &source.device)).or_default();
        let policy = descriptor.and_then(|it| it.write.as_ref());
        command.exceeds_limit |= policy.is_some_and(|it| it.limits.check_value(&value).is_err());
        let name = source.point.clone();
        match command.steps.last_mut() {
            // A point that is mapped twice needs two steps.
            Some(step) if !step.contains_key(&name) => drop(step.insert(name, value)),
            _ => command.steps.push([(name, value)].into()),
        }
    }
}

/// Writes on behalf of one client.
pub(super) struct Writer<'a> {
    pub gateway_context: &'a GatewayContext,
    pub origin: WriteOrigin,
}

impl Writer<'_> {
    /// Adds the writes of a request that the server refuses itself to the audit trail.
    pub(super) fn record_refusal(&self, plan: WritePlan<'_>, error: &RequestError) {
        for ((input, device), command) in plan.0 {
            let request = WriteRequest {
                device: device.to_owned(),
                set: command.steps,
                ..WriteRequest::default()
            };
            (self.gateway_context).record_refused_write(
                input,
                &request,
                self.origin.clone(),
                error,
            );
        }
    }

    /// Stops at the first command that is not confirmed, and records the later ones as refused.
    pub(super) async fn execute_plan(&self, mut plan: WritePlan<'_>) -> Result<(), RequestError> {
        // A command that its input will refuse goes first, so that no other device is written.
        plan.0.sort_by_key(|_, command| !command.exceeds_limit);
        let mut commands = plan.0.into_iter().enumerate();
        while let Some((index, ((input, device), command))) = commands.next() {
            let request = WriteRequest {
                id: format!("modbus-{}", &token::generate_token()[..16]).into(),
                device: device.to_owned(),
                set: command.steps,
                ..WriteRequest::default()
            };
            let result = self
                .gateway_context
                .write_points(input, &request, self.origin.clone())
                .await;
            if result.status != WriteStatus::Ok {
                let error = RequestError::WriteFailed {
                    device: format!("{input}/{device}"),
                    result,
                    is_partly_written: index > 0,
                };
                self.record_refusal(WritePlan(commands.map(|(_, it)| it).collect()), &error);
                return Err(error);
            }
        }
        Ok(())
    }
}
