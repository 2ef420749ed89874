use std::time::Duration;

use futures_util::FutureExt;

use super::*;
use crate::model::Uptime;
use crate::util::clock;

const SMALL_QUEUE_BYTES: u64 = 64 << 10;

fn build_small_limits(when_full: WhenFull) -> QueueLimits {
    QueueLimits {
        max_size: Some(SMALL_QUEUE_BYTES),
        when_full,
        ..QueueLimits::default()
    }
}

fn list_segment_sizes(fixture: &Fixture) -> Vec<u64> {
    let segments = fixture
        .list_files()
        .into_iter()
        .filter(|path| has_extension(path, "pack"));
    segments
        .map(|path| fs::metadata(path).unwrap().len())
        .collect()
}

#[test]
fn a_blocking_queue_is_full_at_max_size_until_records_are_delivered() {
    let mut fixture = Fixture::new();
    fixture.queue.configure(build_small_limits(WhenFull::Block));
    let mut count = 0;
    while fixture.queue.has_capacity() {
        fixture.commit(count..count + 100);
        count += 100;
    }
    let stats = fixture.queue.get_stats();
    assert!(
        stats.is_full && (SMALL_QUEUE_BYTES..SMALL_QUEUE_BYTES * 9 / 8).contains(&stats.bytes),
        "{stats:?}"
    );
    let mut capacity_future = Box::pin(fixture.queue.wait_for_capacity());
    assert!((&mut capacity_future).now_or_never().is_none());
    assert_eq!(fixture.drain(), collect_range(0..count));
    assert!(capacity_future.now_or_never().is_some());
}

#[test]
fn uncommitted_appends_count_against_capacity() {
    let fixture = Fixture::new();
    fixture.queue.configure(build_small_limits(WhenFull::Block));
    let mut append = Append::default();
    (0..400).for_each(|n| {
        append.push(
            &fixture.queue,
            &build_message(n),
            Timestamp::default(),
            false,
        )
    });
    assert!(!fixture.queue.has_capacity());
    drop(append);
    assert!(fixture.queue.has_capacity());
}

#[test]
fn drop_oldest_keeps_the_newest_within_the_size_and_counts_the_rest() {
    let (mut fixture, mut overwritten) = (Fixture::new(), 0);
    for round in 0..30 {
        fixture
            .queue
            .configure(build_small_limits(WhenFull::DropOldest));
        fixture.commit(round * 500..(round + 1) * 500);
        assert!(
            fixture.queue.has_capacity() && fixture.queue.get_stats().bytes <= SMALL_QUEUE_BYTES
        );
        overwritten += take_loss_count(&fixture.queue, DropReason::Overwritten);
        if round % 4 == 1 {
            fixture = fixture.restart();
        }
    }
    let on_disk: u64 = list_segment_sizes(&fixture).iter().sum();
    assert!(
        (SMALL_QUEUE_BYTES / 2..=SMALL_QUEUE_BYTES * 9 / 8).contains(&on_disk),
        "{on_disk}"
    );
    assert_eq!(sum_gap_counts(&fixture.acknowledge_gaps()), overwritten);
    assert_eq!(fixture.drain(), collect_range(overwritten..15_000));
}

#[test]
fn max_age_expires_records_with_or_without_a_reader_unless_unsynchronized() {
    clock::assume_rtc(Some(true));
    let mut old = clock::now();
    old.wall_ms -= 7_200_000;
    let unsynchronized = Timestamp {
        wall_ms: 0,
        unsynchronized: Some(Uptime { boot: 1, ms: 0 }),
    };
    let mut fixture = Fixture::new();
    fixture.commit_at(0..10, old);
    fixture.commit_at(10..12, unsynchronized);
    fixture.commit_at(12..20, old);
    fixture.commit(20..21);
    fixture.store.maintain(false);
    assert_eq!(fixture.queue.get_stats().queued, 21);

    fixture.queue.configure(QueueLimits {
        max_age: Some(Duration::from_secs(3600)),
        ..QueueLimits::default()
    });
    while fixture.queue.get_stats().queued == 21 {
        fixture.store.maintain(false);
    }
    assert_eq!(take_loss_count(&fixture.queue, DropReason::Expired), 10);
    assert_eq!(fixture.drain(), [10, 11, 20]);
    assert_eq!(take_loss_count(&fixture.queue, DropReason::Expired), 8);
}

#[test]
fn a_backlog_that_grew_one_event_at_a_time_is_compressed_into_few_files() {
    let mut fixture = Fixture::new();
    for n in 0..1500 {
        fixture.commit(n..n + 1);
        if n % 100 == 99 {
            fixture = fixture.restart();
        }
    }
    let payload: usize = (0..1500).map(|n| build_message(n).payload.len()).sum();
    let [segment_bytes] = list_segment_sizes(&fixture)[..] else {
        panic!("{:?}", fixture.list_files())
    };
    assert!(
        segment_bytes as f64 / payload as f64 <= 0.2,
        "{segment_bytes} for {payload}"
    );
    assert_eq!(fixture.drain(), collect_range(0..1500));
}

#[test]
fn delivered_and_discarded_backlogs_free_their_disk_space() {
    let (mut fixture, mut random) = (Fixture::new(), fastrand::Rng::with_seed(4));
    let other = fixture.store.queues().get("other");
    for n in 0..60 {
        fixture.commit(n..n + 1);
        let mut append = Append::default();
        append.push(
            &other,
            &build_random_message(&mut random, 100_000),
            Timestamp::default(),
            false,
        );
        fixture.store.commit([append]).unwrap();
    }
    assert!(list_segment_sizes(&fixture).len() > 3);
    assert_eq!(fixture.drain(), collect_range(0..60));
    assert_eq!(
        (
            other.discard(),
            take_loss_count(&other, DropReason::Discarded)
        ),
        (60, 60)
    );
    let fixture = fixture.restart();
    let names: Vec<_> = fixture
        .list_files()
        .iter()
        .map(|path| path.file_name().unwrap().to_owned())
        .collect();
    assert_eq!(names, ["marks.a", "marks.b", "tip"]);
    assert!(fixture.list_alarms().is_empty());
}

#[test]
fn records_trimmed_before_a_crash_are_not_redelivered() {
    let mut fixture = Fixture::new();
    fixture
        .queue
        .configure(build_small_limits(WhenFull::DropOldest));
    fixture.commit(0..5000);
    let overwritten = take_loss_count(&fixture.queue, DropReason::Overwritten);
    assert!(overwritten > 0);
    let fixture = fixture.crash();
    fixture
        .queue
        .configure(build_small_limits(WhenFull::DropOldest));
    assert_eq!(fixture.drain(), collect_range(overwritten..5000));
}
