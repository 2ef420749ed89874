//! Decides which samples of the old routes a rollback must add to their windows.

use std::collections::HashMap;

use crate::route::RouteAction;
use crate::route::aggregate::Sample;

/// Removes one of `old_samples` for each new sample of the same route, an equal one if possible.
pub(super) fn remove_counterparts<'a>(
    old_samples: &mut Vec<RouteAction>,
    new_actions: impl Iterator<Item = &'a RouteAction>,
) {
    let (mut by_payload, mut by_route) = (HashMap::new(), HashMap::new());
    for new in new_actions.filter_map(get_sample) {
        let route = &new.origin.route;
        let key = (route.clone(), new.payload.clone());
        *by_payload.entry(key).or_insert(0) += 1;
        *by_route.entry(route.clone()).or_insert(0) += 1;
    }
    old_samples.retain(|old| {
        get_sample(old).is_none_or(|old| {
            let key = (old.origin.route.clone(), old.payload.clone());
            !(take_one(by_payload.get_mut(&key)) && take_one(by_route.get_mut(&key.0)))
        })
    });
    old_samples.retain(|old| {
        get_sample(old).is_none_or(|old| !take_one(by_route.get_mut(&old.origin.route)))
    });
}

fn get_sample(action: &RouteAction) -> Option<&Sample> {
    match action {
        RouteAction::Aggregate { sample, .. } => Some(sample),
        _ => None,
    }
}

/// Decrements `count` unless it is zero, and returns whether it did.
fn take_one(count: Option<&mut usize>) -> bool {
    count.filter(|it| **it > 0).map(|it| *it -= 1).is_some()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::{Timestamp, WindowOrigin};

    fn create_actions(payloads: &[&'static str]) -> Vec<RouteAction> {
        let create_action = |payload: &&'static str| RouteAction::Aggregate {
            route: 0,
            sample: Box::new(Sample {
                origin: WindowOrigin {
                    route: "summary".into(),
                    topic: "t".into(),
                    dotless_topic: None,
                },
                input: "local".into(),
                subject: "t".into(),
                time: Timestamp::default(),
                stored_at: Timestamp::default(),
                is_acknowledged: true,
                is_withheld: false,
                payload: (*payload).into(),
            }),
        };
        payloads.iter().map(create_action).collect()
    }

    #[test]
    fn the_elements_of_a_split_that_the_trial_filtered_are_kept() {
        let cases: [(&[_], &[_]); 3] = [
            (&["2"], &["1", "2", "3"]),
            (&["3", "reshaped"], &["2", "2"]),
            (&[], &["1", "2", "2", "3"]),
        ];
        for (new, expected) in cases {
            let mut old_samples = create_actions(&["1", "2", "2", "3"]);
            remove_counterparts(&mut old_samples, create_actions(new).iter());
            assert_eq!(old_samples, create_actions(expected));
        }
    }
}
