//! The old routes' actions for one event that no new action has matched yet. A split can make tens
//! of thousands, so matching all of them takes linear time.

use std::collections::{BTreeMap, HashMap, VecDeque};

use crate::route::RouteAction;

/// By target, each in its original order.
pub(super) struct UnmatchedActions(BTreeMap<usize, TargetActions>);

#[derive(Default)]
struct TargetActions {
    actions: VecDeque<RouteAction>,
    /// For each hash, the smallest length of `actions` at which they still include it. Built at the
    /// first mismatch.
    min_lengths: Option<HashMap<u64, usize>>,
}

impl UnmatchedActions {
    /// `actions` come with their targets.
    pub(super) fn new(actions: impl Iterator<Item = (usize, RouteAction)>) -> Self {
        let mut by_target = BTreeMap::<_, TargetActions>::new();
        for (target, action) in actions {
            by_target
                .entry(target)
                .or_default()
                .actions
                .push_back(action);
        }
        Self(by_target)
    }

    /// Removes and returns the actions of `target` up to the first that equals `new_action`, or none
    /// if there is no such action. Equal actions must have the same hash.
    pub(super) fn take_through_equal(
        &mut self,
        target: usize,
        new_action: &RouteAction,
        is_equal: impl Fn(&RouteAction) -> bool,
        compute_hash: impl Fn(&RouteAction) -> u64,
    ) -> Vec<RouteAction> {
        let TargetActions {
            actions,
            min_lengths,
        } = self.0.entry(target).or_default();
        if actions.front().is_some_and(|first| !is_equal(first)) {
            let min_lengths = min_lengths.get_or_insert_with(|| {
                let lengths = (1..=actions.len()).rev();
                actions.iter().map(&compute_hash).zip(lengths).collect()
            });
            let min_length = min_lengths.get(&compute_hash(new_action));
            if min_length.is_none_or(|min_length| actions.len() < *min_length) {
                return Vec::new();
            }
        }
        let count = actions.iter().position(is_equal).map_or(0, |it| it + 1);
        actions.drain(..count).collect()
    }

    pub(super) fn into_actions(self) -> impl Iterator<Item = RouteAction> {
        self.0.into_values().flat_map(|target| target.actions)
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    fn create_action(number: usize) -> RouteAction {
        RouteAction::Failed {
            route: number,
            reason: String::new(),
            element_keys: Vec::new(),
        }
    }

    #[test]
    fn matches_like_a_search_from_the_front_with_a_linear_number_of_comparisons() {
        let mut random = fastrand::Rng::with_seed(1);
        for max_number in [3, 100, 100_000] {
            let mut expected =
                Vec::from_iter((0..1000).map(|_| create_action(random.usize(..max_number))));
            let mut unmatched = UnmatchedActions::new(expected.iter().map(|it| (0, it.clone())));
            let comparison_count = Cell::new(0);
            for _ in 0..1000 {
                let new_action = create_action(random.usize(..max_number));
                let is_equal = |old: &RouteAction| {
                    comparison_count.update(|count| count + 1);
                    *old == new_action
                };
                let compute_hash = |action: &RouteAction| match action {
                    RouteAction::Failed { route, .. } => *route as u64,
                    _ => 0,
                };
                let taken = unmatched.take_through_equal(0, &new_action, is_equal, compute_hash);
                let index = expected.iter().position(|old| *old == new_action);
                let count = index.map_or(0, |index| index + 1);
                assert_eq!(taken, Vec::from_iter(expected.drain(..count)));
            }
            assert!(comparison_count.get() <= 2000);
            assert!(unmatched.into_actions().eq(expected));
        }
    }
}
