//! The two halves of a route with `aggregate`: from an event to a sample, and from a closed window
//! to the destinations.

use super::RouteEvaluator;
use crate::connector::AcceptedMessages;
use crate::model::{DeliveryMetadata, WindowOrigin};
use crate::route::RouteAction;
use crate::route::aggregate::{Sample, check_payload, shift_timestamp};
use crate::route::context::{RenderedTopic, RouteContext};
use crate::route::error::RuleError;

impl RouteEvaluator<'_> {
    pub(super) fn evaluate_sample(&mut self, index: usize, context: RouteContext<'_>) {
        match self.create_sample(index, context) {
            Ok(None) => {}
            Ok(Some(sample)) => {
                self.router.routes[index].counters.record_pass();
                let (route, sample) = (index, Box::new(sample));
                self.actions.push(RouteAction::Aggregate { route, sample });
            }
            Err(error) => self.record_failure(index, &error, context),
        }
    }

    fn create_sample(
        &mut self,
        index: usize,
        context: RouteContext<'_>,
    ) -> Result<Option<Sample>, RuleError> {
        let (route, event) = (&self.router.routes[index], context.event_context.event);
        let source = &self.router.topology.inputs[self.input];
        let is_polled = source.capabilities.accepts == AcceptedMessages::Commands;
        // A point input's status events are on `<input>/<device>/status`, and are no samples.
        let is_status = is_polled && event.subject.split('/').nth(2) == Some("status");
        if context.element.is_some() {
            self.check_split_limits(route, context)?;
        }
        if is_status || !route.rule.check_condition(context)? {
            return Ok(None);
        }
        let payload = context.payload.bytes;
        if let Some(settings) = &route.settings.aggregate {
            check_payload(payload, is_polled && *payload == event.payload, settings)?;
        }
        let timestamp = context.event_context.timestamp;
        Ok(Some(Sample {
            origin: WindowOrigin {
                route: self.router.get_storage_name(index).into(),
                topic: context.with_dot_separator(false).topic().clone(),
                dotless_topic: context.topic.and_then(|topic| topic.dotless.clone()),
            },
            input: source.name.as_str().into(),
            subject: event.subject.clone(),
            time: match event.meta {
                // The end of a window is exclusive.
                DeliveryMetadata::Window(_) => shift_timestamp(timestamp, -1),
                _ => timestamp,
            },
            stored_at: timestamp,
            is_acknowledged: false,
            is_withheld: false,
            payload: payload.clone(),
        }))
    }

    pub(super) fn evaluate_window(&mut self, origin: &WindowOrigin, context: RouteContext<'_>) {
        let router = self.router;
        let index = router.find_stored_route(&origin.route);
        let failed_route = self.retry.as_ref().map(|retry| retry.failed_route);
        let Some(index) = index.filter(|_| router.find_aggregate(&origin.route).is_some()) else {
            let reason = format!("the route `{}` no longer has `aggregate`", origin.route);
            return failed_route.map_or((), |failed| self.push_failure(failed, reason));
        };
        let route = &router.routes[index];
        let topic = RenderedTopic {
            text: origin.topic.clone(),
            dotless: origin.dotless_topic.clone(),
        };
        let topic = Some(&topic);
        let context = RouteContext { topic, ..context };
        match (
            route.rule.render(context, &self.render_budget),
            failed_route,
        ) {
            (Ok(changes), Some(failed)) if failed != index => changes.apply(context, |result| {
                self.list_enabled_children(route)
                    .for_each(|child| self.reevaluate_route(child, result));
            }),
            (Ok(_), Some(_)) if route.sends_commands => {
                self.push_failure(index, RuleError::CommandReplay.to_string());
            }
            (Ok(changes), _) => changes.apply(context, |result| {
                self.forward_result(index, &changes, result);
            }),
            (Err(error), Some(failed)) => self.push_failure(failed, error.to_string()),
            (Err(error), None) => {
                self.record_failure(index, &error, context);
                route.counters.offered.add(1);
            }
        }
    }
}
