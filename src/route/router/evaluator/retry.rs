//! Evaluates a dead letter again: only the route that failed, on the elements that failed.

use std::collections::{BTreeMap, BTreeSet};

use super::RouteEvaluator;
use crate::model::{Event, Timestamp};
use crate::route::context::RouteContext;
use crate::route::error::RuleError;
use crate::route::split::{SplitError, compute_element_key};
use crate::route::{RouteAction, Router};

pub(super) struct Retry {
    pub failed_route: usize,
    /// `failed_route` and its ancestors.
    ancestors: BTreeSet<usize>,
    /// The keys of the failed elements, and whether each has been found. Empty for a whole event.
    elements: BTreeMap<u64, bool>,
    /// The first failure on the way to `failed_route`.
    preceding_failure: Option<String>,
}

impl Router {
    /// Evaluates a dead letter again, with only `route` and the routes chained after it.
    /// `element_keys` are from [`RouteAction::Failed`]. Commands and replies are never replayed.
    pub(crate) fn retry_event(
        &self,
        input: usize,
        (route, element_keys): (usize, &[u64]),
        event: &Event,
        timestamp: Timestamp,
        actions: &mut Vec<RouteAction>,
    ) {
        let mut evaluator = RouteEvaluator::new(self, input, event, actions);
        if !self.list_reachable_routes(input).contains(&route) {
            let reason = "the route is disabled, or no longer reads this input".to_owned();
            return evaluator.push_failure(route, reason);
        }
        evaluator.retry = Some(Box::new(Retry {
            failed_route: route,
            ancestors: self.compute_transitive_closure([route], |route| &route.links.parents),
            elements: element_keys.iter().map(|key| (*key, false)).collect(),
            preceding_failure: None,
        }));
        evaluator.evaluate(event, timestamp);
        if let Some(reason) = evaluator.retry.take().and_then(|it| it.into_failure()) {
            evaluator.push_failure(route, reason);
        }
    }
}

impl Retry {
    /// Once all elements are found, a preceding failure was on one that has its own dead letter.
    fn into_failure(self) -> Option<String> {
        if self.elements.is_empty() {
            return self.preceding_failure;
        }
        let format_not_found = || RuleError::from(SplitError::ElementsNotFound).to_string();
        (!self.elements.values().all(|is_found| *is_found))
            .then(|| self.preceding_failure.unwrap_or_else(format_not_found))
    }

    /// Returns whether the dead letter covers the event or element of `context`.
    fn mark_as_found(&mut self, context: RouteContext<'_>) -> bool {
        self.elements.is_empty()
            || (self.elements.get_mut(&compute_element_key(context.element)))
                .map(|is_found| *is_found = true)
                .is_some()
    }
}

impl RouteEvaluator<'_> {
    pub(super) fn reevaluate_route(&mut self, index: usize, context: RouteContext<'_>) {
        let route = &self.router.routes[index];
        let Some(retry) = &mut self.retry else { return };
        let visit = if retry.failed_route != index {
            if !retry.ancestors.contains(&index) || route.settings.aggregate.is_some() {
                return;
            }
            Self::reevaluate_ancestor
        } else if retry.mark_as_found(context) {
            self.evaluate_route(index, context);
            return route.counters.offered.add(1);
        } else if route.rule.split.is_some() {
            Self::reevaluate_element
        } else {
            return;
        };
        if !self.is_selected(route, context) {
            return;
        }
        let Some(list) = &route.rule.split else {
            return visit(self, index, context);
        };
        if let Err(error) = self.visit_elements(index, list, context, visit) {
            self.record_preceding_failure(index, &error.into());
        }
    }

    fn reevaluate_element(&mut self, index: usize, context: RouteContext<'_>) {
        if self
            .retry
            .as_mut()
            .is_some_and(|it| it.mark_as_found(context))
        {
            self.evaluate_element(index, context);
            self.router.routes[index].counters.offered.add(1);
        }
    }

    /// The ancestors of the route that failed have already delivered and counted the event.
    fn reevaluate_ancestor(&mut self, index: usize, context: RouteContext<'_>) {
        let route = &self.router.routes[index];
        match self.evaluate_rule(route, context) {
            Ok(None) => {}
            Ok(Some(changes)) => changes.apply(context, |result| {
                self.list_enabled_children(route)
                    .for_each(|child| self.reevaluate_route(child, result));
            }),
            Err(error) => self.record_preceding_failure(index, &error),
        }
    }

    fn record_preceding_failure(&mut self, index: usize, error: &RuleError) {
        let Some(retry) = &mut self.retry else { return };
        let name = self.router.get_route_name(index);
        let format_reason = || match index == retry.failed_route {
            true => error.to_string(),
            false => format!("the preceding route `{name}` failed: {error}"),
        };
        retry.preceding_failure.get_or_insert_with(format_reason);
    }
}
