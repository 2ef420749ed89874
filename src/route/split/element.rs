//! The position of an element in the event that it was split from.

use ring::digest::{Context, SHA256};

use crate::route::payload::Payload;

pub(in crate::route) struct Element<'a> {
    /// The value of `msg.parent`.
    pub parent: &'a Payload<'a>,
    /// The route that split `parent`.
    pub route_name: &'a str,
    pub index: usize,
    pub count: usize,
    /// The element of an earlier split, from which `parent` was made.
    pub outer: Option<&'a Element<'a>>,
}

/// Identifies an element in a dead letter, so it must stay the same across versions. It includes
/// the length of each list, because indexes mean nothing once an edit of `split` has changed that.
pub(in crate::route) fn compute_element_key(element: Option<&Element<'_>>) -> u64 {
    let mut context = Context::new(&SHA256);
    for element in std::iter::successors(element, |element| element.outer) {
        for number in [element.index, element.count, element.route_name.len()] {
            context.update(&(number as u64).to_le_bytes());
        }
        context.update(element.route_name.as_bytes());
    }
    let hash = context.finish();
    let prefix = hash.as_ref().first_chunk();
    prefix.map_or(0, |prefix| u64::from_le_bytes(*prefix))
}
