//! Evaluates a route once for each element of its `split`, within limits for the whole event.

use std::collections::HashMap;

use bytes::Bytes;
use bytestring::ByteString;
use indexmap::IndexMap;

use super::RouteEvaluator;
use crate::expr::{Datum, Expression};
use crate::model::ReplyTo;
use crate::route::context::{RouteContext, is_parent_path};
use crate::route::headers;
use crate::route::router::table::Route;
use crate::route::split::{Element, SplitError, evaluate_list};

/// All actions for an event are in memory at once.
const MAX_MESSAGES: usize = 100_000;
/// A field of `msg.parent` is converted for each element, which would take quadratic time.
const MAX_PARENT_READ_BYTES: usize = 64 << 20;

/// Exists once an event has been split.
#[derive(Default)]
pub(super) struct SplitState {
    /// By route.
    element_counts: HashMap<usize, usize>,
    parent_read_bytes: usize,
    /// Later elements fail at once, since each would copy its headers before it fails.
    is_over_budget: bool,
    /// The first reply of each route on each topic. They wait until no element can fail any more.
    replies: IndexMap<(usize, ByteString), (ReplyTo, Bytes)>,
}

impl RouteEvaluator<'_> {
    pub(super) fn evaluate_split(
        &mut self,
        index: usize,
        list: &Expression,
        context: RouteContext<'_>,
    ) {
        match self.visit_elements(index, list, context, Self::evaluate_element) {
            // The caller counts one offered event.
            Ok(count) => {
                let offered = &self.router.routes[index].counters.offered;
                offered.add(count.saturating_sub(1) as u64);
            }
            Err(error) => self.record_failure(index, &error.into(), context),
        }
    }

    /// Calls `visit` with `index` and the context of each element. Returns their number.
    pub(super) fn visit_elements(
        &mut self,
        index: usize,
        list: &Expression,
        context: RouteContext<'_>,
        visit: fn(&mut Self, usize, RouteContext<'_>),
    ) -> Result<usize, SplitError> {
        let state = self.split_state.get_or_insert_default();
        let paths = list.references().iter().filter(|it| !it.is_presence_test);
        state.record_parent_reads(paths.map(|it| &it.path), context)?;
        let element_count = state.element_counts.entry(index).or_default();
        let list = evaluate_list(list, context, *element_count)?;
        *element_count += list.elements.len();
        self.render_budget.consume(list.allocated_bytes)?;

        let json_headers =
            headers::update_content_type(context.headers(), true, &[]).map(|header| {
                headers::merge_headers(context.headers(), &Default::default(), &[], &[header])
            });
        let (route_name, count) = (self.router.get_route_name(index), list.elements.len());
        for (element_index, bytes) in list.elements.iter().enumerate() {
            let element = Element {
                parent: context.payload,
                route_name,
                index: element_index,
                count,
                outer: context.element,
            };
            let context = RouteContext {
                payload: &context.payload.with_bytes(bytes),
                element: Some(&element),
                headers: json_headers.as_ref().or(context.headers),
                ..context
            };
            visit(self, index, context);
        }
        Ok(count)
    }

    /// Counts the evaluation of `route` for one element against the limits of the event.
    pub(super) fn check_split_limits(
        &mut self,
        route: &Route,
        context: RouteContext<'_>,
    ) -> Result<(), SplitError> {
        let state = self.split_state.get_or_insert_default();
        if state.is_over_budget {
            return Err(SplitError::OverBudget);
        }
        if self.actions.len() - self.first_action_index + state.replies.len() >= MAX_MESSAGES {
            return Err(SplitError::TooManyMessages {
                max_messages: MAX_MESSAGES,
            });
        }
        state.record_parent_reads(route.rule.iter_element_paths(), context)
    }

    /// Counts one element's copy of the forwarded headers against the render budget.
    pub(super) fn record_header_bytes(&mut self, bytes: usize) -> Result<(), SplitError> {
        let result = self.render_budget.consume(bytes);
        self.split_state.get_or_insert_default().is_over_budget = result.is_err();
        result
    }

    pub(super) fn defer_reply(&mut self, route: usize, to: ReplyTo, payload: Bytes) {
        let replies = &mut self.split_state.get_or_insert_default().replies;
        let key = (route, to.topic.clone());
        replies.entry(key).or_insert((to, payload));
    }

    pub(super) fn push_deferred_replies(&mut self, state: SplitState) {
        for ((route, _), (to, payload)) in state.replies {
            if !self.has_failed(route) {
                self.push_reply(route, to, payload);
            }
        }
    }
}

impl SplitState {
    fn record_parent_reads<'p>(
        &mut self,
        paths: impl Iterator<Item = &'p Vec<String>>,
        context: RouteContext<'_>,
    ) -> Result<(), SplitError> {
        for path in paths.filter(|path| is_parent_path(path)) {
            self.parent_read_bytes += match context.get(path) {
                Some(Datum::Json(json)) => json.len(),
                Some(Datum::Text(text)) => text.len(),
                Some(Datum::Bytes(bytes)) => bytes.len(),
                _ => 0,
            };
            if self.parent_read_bytes > MAX_PARENT_READ_BYTES {
                return Err(SplitError::ParentTooLarge {
                    max_bytes: MAX_PARENT_READ_BYTES,
                });
            }
        }
        Ok(())
    }
}
