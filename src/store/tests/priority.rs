//! High-priority records and the retain flag.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::Wake;

use super::*;
use crate::model::Priority;

const QUEUE_BYTES: u64 = 256 << 10;

fn build_alarm(n: u64) -> Message {
    Message {
        priority: Priority::High,
        ..build_message(n)
    }
}

fn commit_messages(fixture: &mut Fixture, messages: impl IntoIterator<Item = Message>) {
    let mut append = Append::default();
    for message in messages {
        append.push(&fixture.queue, &message, crate::util::clock::now(), false);
    }
    fixture.store.commit([append]).unwrap();
}

fn drain_records(fixture: &Fixture) -> Vec<Record> {
    let mut reader = fixture.queue.create_reader(WINDOW_BYTES);
    let deliver_record = || {
        let record = read_next(&mut reader)?;
        reader.acknowledge(record.id, DeliveryOutcome::Delivered);
        Some(record)
    };
    std::iter::from_fn(deliver_record).collect()
}

fn drain_messages(fixture: &Fixture) -> Vec<Message> {
    Vec::from_iter(drain_records(fixture).into_iter().map(|it| it.message))
}

fn create_small_fixture(when_full: WhenFull) -> Fixture {
    let fixture = Fixture::new();
    fixture.queue.configure(QueueLimits {
        max_size: Some(QUEUE_BYTES),
        when_full,
        ..QueueLimits::default()
    });
    fixture
}

#[test]
fn high_priority_records_come_first_with_stable_ids_after_a_crash_or_a_restart() {
    let mut fixture = Fixture::new();
    for n in 0..5 {
        fixture.commit(n * 100..(n + 1) * 100);
        commit_messages(&mut fixture, [build_alarm(n)]);
    }
    let scanned: Vec<_> = fixture.queue.scan().map(Result::unwrap).collect();
    let fixture = fixture.crash().restart();
    assert_eq!(fixture.queue.get_stats().queued, 505);
    assert_eq!(fixture.store.queues().list().len(), 1);

    let records = drain_records(&fixture);
    assert_eq!(records, scanned);
    let expected = (0..5).map(build_alarm).chain((0..500).map(build_message));
    assert!(records.iter().map(|it| it.message.clone()).eq(expected));
    let ids = HashSet::<_>::from_iter(records.iter().map(|it| it.id.format_message_id("out")));
    assert_eq!(ids.len(), 505);
    assert_eq!(fixture.queue.get_stats().delivered, 505);
    assert!(drain_records(&fixture.restart()).is_empty());
}

#[test]
fn a_high_priority_record_wakes_an_idle_reader() {
    struct WakeFlag(AtomicBool);
    impl Wake for WakeFlag {
        fn wake(self: Arc<Self>) {
            self.0.store(true, Relaxed);
        }
    }
    let (mut fixture, flag) = (Fixture::new(), Arc::new(WakeFlag(false.into())));
    let (mut reader, waker) = (
        fixture.queue.create_reader(WINDOW_BYTES),
        flag.clone().into(),
    );
    assert!(
        reader
            .poll_next(&mut Context::from_waker(&waker))
            .is_pending()
    );
    commit_messages(&mut fixture, [build_alarm(0)]);
    assert!(flag.0.load(Relaxed));
    assert_eq!(read_next(&mut reader).unwrap().message, build_alarm(0));
}

#[test]
fn both_priorities_share_the_window_and_high_priority_gets_freed_space_first() {
    let mut fixture = Fixture::new();
    fixture.commit(0..100);
    let mut reader = fixture.queue.create_reader(4000);
    let in_flight: Vec<_> = std::iter::from_fn(|| read_next(&mut reader)).collect();
    let mut alarm = build_alarm(0);
    alarm.payload = vec![b'x'; 2000].into();
    commit_messages(&mut fixture, [alarm.clone()]);
    let mut acknowledged_count = 0;
    let next = in_flight.iter().find_map(|record| {
        reader.acknowledge(record.id, DeliveryOutcome::Delivered);
        acknowledged_count += 1;
        read_next(&mut reader)
    });
    assert_eq!(next.unwrap().message, alarm);
    assert!(acknowledged_count > 1);
}

#[test]
fn a_full_blocking_queue_has_a_bounded_reserve_for_high_priority() {
    let mut fixture = create_small_fixture(WhenFull::Block);
    while fixture.queue.has_capacity() {
        fixture.commit(0..100);
    }
    let full_bytes = fixture.queue.get_stats().bytes;
    let high_priority = fixture.queue.select_by_priority(Priority::High).clone();
    let mut alarm_count = 0;
    while high_priority.has_capacity() {
        commit_messages(&mut fixture, (0..10).map(build_alarm));
        alarm_count += 10;
    }
    let stats = fixture.queue.get_stats();
    assert!(alarm_count >= 200, "{alarm_count}");
    assert!(stats.bytes - full_bytes < 70 << 10, "{stats:?}");
    assert_eq!(stats.limit_bytes, QUEUE_BYTES);
    assert_eq!(fixture.queue.discard(), stats.queued);
    assert_eq!(sum_gap_counts(&fixture.acknowledge_gaps()), stats.queued);
    assert!(fixture.queue.has_capacity() && high_priority.has_capacity());
}

#[test]
fn drop_oldest_evicts_normal_records_first_and_accounts_for_every_record() {
    let mut fixture = create_small_fixture(WhenFull::DropOldest);
    commit_messages(&mut fixture, [build_alarm(7)]);
    (0..200).for_each(|_| fixture.commit(0..200));
    let first = fixture.queue.scan().next().unwrap().unwrap();
    assert_eq!(first.message, build_alarm(7));

    (0..200).for_each(|_| commit_messages(&mut fixture, (0..200).map(build_alarm)));
    fixture.store.flush().unwrap();
    let stats = fixture.queue.get_stats();
    assert!(stats.bytes <= QUEUE_BYTES * 9 / 8, "{stats:?}");
    let overwritten_count = take_loss_count(&fixture.queue, DropReason::Overwritten);
    assert!(overwritten_count > 40_000);
    assert_eq!(stats.queued + overwritten_count, 80_001);
    let mut fixture = fixture.restart();
    assert_eq!(
        sum_gap_counts(&fixture.acknowledge_gaps()),
        overwritten_count
    );
}

#[test]
fn a_dead_letter_keeps_the_flags() {
    let mut fixture = Fixture::new();
    let message = Message {
        retain: true,
        ..build_alarm(0)
    };
    commit_messages(&mut fixture, [message.clone()]);
    let mut reader = fixture.queue.create_reader(WINDOW_BYTES);
    let id = read_next(&mut reader).unwrap().id;
    reader.acknowledge(id, DeliveryOutcome::Rejected("denied".into()));
    let fixture = fixture.restart();
    let letters = fixture.store.queues().dead_letters().list(0, 10).unwrap();
    assert_eq!(letters[0].dead_letter.message, message);
    assert_eq!(letters[0].dead_letter.origin, Origin::Output("out".into()));
    assert_eq!(fixture.queue.get_stats().queued, 0);
}

#[test]
fn a_rollback_after_a_crash_restores_the_flags() {
    let mut fixture = Fixture::new();
    fixture.commit(0..1);
    let trial = fixture.store.queues().begin_trial(2);
    let old_message = Message {
        retain: true,
        ..build_alarm(1)
    };
    let mut append = Append::default();
    for (scope, message) in [
        (TrialScope::NewOnly, &build_alarm(2)),
        (TrialScope::OldOnly, &old_message),
    ] {
        let timestamp = Timestamp::default();
        append.push_in_trial((&trial, scope), &fixture.queue, message, timestamp, false);
    }
    fixture.store.commit([append]).unwrap();
    let mut fixture = fixture.crash();
    fixture.store.recover_trial(1);
    while fixture.store.queues().has_log_task() {
        fixture.store.commit([]).unwrap();
    }
    assert_eq!(drain_messages(&fixture), [old_message, build_message(0)]);
}

#[test]
fn a_rewind_yields_high_priority_records_again() {
    let mut fixture = Fixture::new();
    fixture.queue.begin_trial();
    commit_messages(&mut fixture, [build_message(0), build_alarm(0)]);
    let delivered = drain_records(&fixture);
    fixture.queue.end_trial(true);
    assert_eq!((delivered.len(), drain_records(&fixture)), (2, delivered));
}
