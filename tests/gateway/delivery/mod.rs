//! End-to-end tests of the delivery engine.

mod conformance;
mod scenarios;

use std::ops::Range;

use crate::support::{Destination, Gateway, Protocol, wait_until};

fn create_events(numbers: Range<u64>, pad_bytes: usize) -> impl Iterator<Item = Vec<u8>> {
    let pad = "x".repeat(pad_bytes);
    numbers.map(move |n| format!(r#"{{"n":{n},"pad":"{pad}"}}"#).into_bytes())
}

/// Waits for an empty queue, and asserts that the events `0..count` have arrived and that there
/// are `dead_letter_count` dead letters. Returns the numbers in order of first arrival.
#[track_caller]
fn assert_drained(
    gateway: &Gateway,
    destination: &Destination,
    count: u64,
    dead_letter_count: u64,
) -> Vec<u64> {
    gateway.wait_for_value("/outputs/cloud/queued", 0);
    assert_eq!(
        gateway.get_counter("/outputs/cloud/dropped"),
        dead_letter_count
    );
    let max_count = match destination.protocol {
        Protocol::SparkplugWithReplay => 4 * count,
        _ => count,
    };
    let delivered_count = gateway.get_counter("/outputs/cloud/delivered");
    assert!(
        (count..=max_count).contains(&delivered_count),
        "{delivered_count}"
    );
    gateway.wait_for_value("/dead_letters", dead_letter_count);
    wait_until("every event", || {
        destination.list_events().len() as u64 >= count
    });
    let numbers = Vec::from_iter(destination.list_events().into_iter().map(|(n, _)| n));
    assert!(numbers.iter().all(|n| *n < count));
    numbers
}
