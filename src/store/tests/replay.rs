//! Delivered records that are held for a replay, and reading ahead.

use std::time::{Duration, Instant};

use super::*;

const WINDOW: Duration = Duration::from_secs(3600);

fn create_holding_fixture(count: u64) -> Fixture {
    let mut fixture = Fixture::new();
    fixture.queue.set_replay_window(WINDOW);
    fixture.commit(0..count);
    assert_eq!(fixture.drain(), collect_range(0..count));
    fixture
}

#[test]
fn a_held_record_is_replayed_at_most_three_times() {
    let mut fixture = create_holding_fixture(5);
    assert!(fixture.drain().is_empty());
    assert!(fixture.queue.requeue_held_records() > 0);
    fixture.commit(5..8);
    assert_eq!(fixture.drain(), collect_range(0..8));
    for expected in [0..8, 0..8, 5..8, 0..0] {
        fixture.queue.requeue_held_records();
        assert_eq!(fixture.drain(), collect_range(expected));
    }
}

#[test]
fn held_records_survive_a_crash_and_a_trial_until_the_window_is_zero() {
    let mut fixture = create_holding_fixture(5);
    fixture.queue.begin_trial();
    fixture.queue.end_trial(false);
    assert!(fixture.drain().is_empty());
    fixture.store.flush().unwrap();
    let fixture = fixture.crash();
    fixture.queue.set_replay_window(WINDOW);
    assert_eq!(fixture.drain(), collect_range(0..5));
    fixture.queue.set_replay_window(Duration::ZERO);
    assert!(fixture.restart().drain().is_empty());
}

#[test]
fn a_record_is_held_until_one_window_after_the_next_delivery() {
    let mut fixture = Fixture::new();
    fixture.queue.set_replay_window(WINDOW);
    fixture.commit(0..4);
    let start = Instant::now();
    for (seq, window_count) in [(0, 0), (1, 5), (2, 10), (3, 10)] {
        let get_time = || start + WINDOW * window_count;
        (fixture.queue).with_state(|state| state.complete_delivery(seq, 100, get_time));
    }
    fixture.queue.requeue_held_records();
    assert_eq!(fixture.drain(), [1, 2, 3]);
}

#[test]
fn held_records_never_fill_the_queue() {
    let mut fixture = create_holding_fixture(0);
    fixture.queue.configure(QueueLimits {
        max_size: Some(64 << 10),
        ..QueueLimits::default()
    });
    for start in (0..20_000).step_by(200) {
        assert!(fixture.queue.has_capacity(), "{start}");
        fixture.commit(start..start + 200);
        assert_eq!(fixture.drain(), collect_range(start..start + 200));
    }
    fixture.queue.requeue_held_records();
    let replayed = fixture.drain();
    assert!(replayed[0] > 0);
    assert_eq!(replayed, collect_range(replayed[0]..20_000));
}

#[test]
fn reading_ahead_visits_each_queued_record_once_and_removes_none() {
    let mut fixture = Fixture::new();
    let (mut cursor, mut seqs) = (LookaheadCursor::default(), Vec::new());
    for numbers in [0..3, 3..7] {
        fixture.commit(numbers);
        (fixture.queue).read_ahead(&mut cursor, &mut |record| seqs.push(record.id.seq));
    }
    assert_eq!(seqs, collect_range(0..7));
    assert_eq!(fixture.drain(), seqs);
}
