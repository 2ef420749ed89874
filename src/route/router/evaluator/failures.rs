//! Collects the failures for one event, so that each route gets one dead letter.

use super::RouteEvaluator;
use crate::route::RouteAction;
use crate::route::context::RouteContext;
use crate::route::error::RuleError;
use crate::route::split::compute_element_key;

pub(super) struct RouteFailure {
    route: usize,
    /// The index of its `RouteAction::Failed`.
    action_index: usize,
    /// Set if the first failure, which gives the reason, was on an element.
    first_element_index: Option<usize>,
    element_keys: Vec<u64>,
    has_failed_on_whole_event: bool,
}

impl RouteEvaluator<'_> {
    pub(super) fn record_failure(
        &mut self,
        route: usize,
        error: &RuleError,
        context: RouteContext<'_>,
    ) {
        let reason = error.to_string();
        self.router.routes[route].counters.record_failure(&reason);
        let is_first = !self.has_failed(route);
        let failure = self.find_or_insert_failure(route, reason);
        match context.element {
            None => failure.has_failed_on_whole_event = true,
            Some(element) => {
                failure
                    .element_keys
                    .push(compute_element_key(Some(element)));
                if is_first {
                    failure.first_element_index = Some(element.index);
                }
            }
        }
    }

    /// A route that is reached by two chains gets one dead letter: a retry follows both.
    pub(super) fn push_failure(&mut self, route: usize, reason: String) {
        self.find_or_insert_failure(route, reason);
    }

    pub(super) fn has_failed(&self, route: usize) -> bool {
        self.failures.iter().any(|failure| failure.route == route)
    }

    fn find_or_insert_failure(&mut self, route: usize, reason: String) -> &mut RouteFailure {
        let found = self.failures.iter().position(|it| it.route == route);
        let index = found.unwrap_or_else(|| {
            self.failures.push(RouteFailure {
                route,
                action_index: self.actions.len(),
                first_element_index: None,
                element_keys: Vec::new(),
                has_failed_on_whole_event: false,
            });
            self.actions.push(RouteAction::Failed {
                route,
                reason,
                element_keys: Vec::new(),
            });
            self.failures.len() - 1
        });
        &mut self.failures[index]
    }

    /// Adds the failed elements to each `RouteAction::Failed`, for an event that was split.
    pub(super) fn complete_failures(&mut self) {
        for failure in self.failures.drain(..) {
            let RouteAction::Failed {
                reason,
                element_keys,
                ..
            } = &mut self.actions[failure.action_index]
            else {
                continue;
            };
            let route = &self.router.routes[failure.route];
            *element_keys = failure.element_keys;
            if let Some(index) = failure.first_element_index {
                *reason = match element_keys.len() {
                    1 => format!("the element at index {index} failed: {reason}"),
                    count => {
                        format!("{count} elements failed, the first at index {index}: {reason}")
                    }
                };
                route.counters.set_last_error(reason);
            }
            // Without any key a retry would also run the elements that another chain has brought.
            let may_have_elements = !element_keys.is_empty() || route.settings.from.len() > 1;
            if failure.has_failed_on_whole_event && may_have_elements {
                element_keys.push(compute_element_key(None));
            }
        }
    }
}
