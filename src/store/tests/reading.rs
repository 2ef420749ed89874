use std::assert_matches;

use super::*;

#[test]
fn records_and_ids_are_unchanged_after_a_crash_and_after_a_restart() {
    let mut fixture = Fixture::new();
    fixture.commit(0..1000);
    fixture.commit(1000..1001);
    let scan = |fixture: &Fixture| fixture.queue.scan().map(Result::unwrap).collect::<Vec<_>>();
    let before = scan(&fixture);
    fixture = fixture.crash();
    assert_eq!(scan(&fixture), before);
    fixture = fixture.restart();
    assert_eq!(scan(&fixture), before);
    assert_eq!(
        fixture.queue.get_stats().oldest_timestamp,
        Some(before[0].timestamp)
    );

    fixture.commit(1001..1002);
    assert_ne!(scan(&fixture)[1001].id.epoch, before[0].id.epoch);
    assert_eq!(fixture.drain(), collect_range(0..1002));
    assert!(fixture.list_alarms().is_empty());
}

#[test]
fn only_unacknowledged_records_are_redelivered_after_a_clean_stop() {
    let mut fixture = Fixture::new();
    fixture.commit(0..6);
    let mut reader = fixture.queue.create_reader(WINDOW_BYTES);
    let records: Vec<_> = std::iter::from_fn(|| read_next(&mut reader)).collect();
    for seq in [4, 1, 2] {
        reader.acknowledge(records[seq].id, DeliveryOutcome::Delivered);
    }
    assert_eq!(fixture.restart().drain(), [0, 3, 5]);
}

#[test]
fn the_window_bounds_unacknowledged_bytes_but_admits_one_large_record() {
    let mut fixture = Fixture::new();
    let mut append = Append::default();
    for bytes in [4000, 4000, 50_000, 10] {
        let message = build_random_message(&mut fastrand::Rng::with_seed(1), bytes);
        append.push(&fixture.queue, &message, Timestamp::default(), false);
    }
    fixture.store.commit([append]).unwrap();
    let mut reader = fixture.queue.create_reader(10_000);
    for expected in [&[0, 1][..], &[2], &[3]] {
        let ids: Vec<_> = std::iter::from_fn(|| Some(read_next(&mut reader)?.id)).collect();
        assert_eq!(ids.iter().map(|id| id.seq).collect::<Vec<_>>(), expected);
        ids.into_iter()
            .for_each(|id| reader.acknowledge(id, DeliveryOutcome::Delivered));
    }
}

#[test]
fn a_stale_reader_neither_yields_nor_acknowledges() {
    let mut fixture = Fixture::new();
    fixture.commit(0..3);
    let mut stale = fixture.queue.create_reader(WINDOW_BYTES);
    let taken = read_next(&mut stale).unwrap();
    let mut current = fixture.queue.create_reader(WINDOW_BYTES);
    stale.acknowledge(taken.id, DeliveryOutcome::Delivered);
    assert_eq!(read_next(&mut stale), None);
    assert_eq!(read_next(&mut current), Some(taken));
    drop(stale);
    assert_eq!(deliver_next(&mut current), Some(1));
}

#[test]
fn live_first_sends_new_records_before_the_backlog() {
    let mut fixture = Fixture::new();
    fixture.queue.configure(QueueLimits {
        live_first: true,
        ..QueueLimits::default()
    });
    let mut reader = fixture.queue.create_reader(WINDOW_BYTES);
    fixture.commit(0..5000);
    assert_eq!(deliver_next(&mut reader), Some(0));
    fixture.commit(5000..5002);
    let order = [(); 3].map(|()| deliver_next(&mut reader).unwrap());
    assert_eq!(order, [5000, 5001, 1]);
    assert_eq!(fixture.restart().drain(), collect_range(2..5000));
}

#[test]
fn a_rejected_record_is_either_still_queued_or_a_dead_letter() {
    let reject_first = |fixture: &Fixture| {
        let mut reader = fixture.queue.create_reader(WINDOW_BYTES);
        let id = read_next(&mut reader).unwrap().id;
        reader.acknowledge(id, DeliveryOutcome::Rejected("no such topic".into()));
        assert_eq!((id.seq, deliver_next(&mut reader)), (0, Some(1)));
    };
    let mut fixture = Fixture::new();
    fixture.commit(0..3);
    reject_first(&fixture);
    fixture = fixture.crash();
    reject_first(&fixture);
    fixture = fixture.restart();

    assert_eq!(fixture.drain(), [2]);
    let letters = fixture.store.queues().dead_letters().list(0, 10).unwrap();
    let [
        StoredDeadLetter {
            dead_letter: letter,
            ..
        },
    ] = &letters[..]
    else {
        panic!("{letters:?}")
    };
    assert_eq!(letter.origin, Origin::Output("out".into()));
    assert_eq!(
        (&*letter.reason, &letter.message),
        ("no such topic", &build_message(0))
    );
}

#[test]
fn a_trial_retains_delivered_records_until_it_is_confirmed() {
    let start_trial = || {
        let mut fixture = Fixture::new();
        fixture.commit(0..2000);
        fixture.queue.begin_trial();
        fixture.queue.configure(QueueLimits {
            max_size: Some(1),
            when_full: WhenFull::DropOldest,
            max_age: Some(std::time::Duration::ZERO),
            ..QueueLimits::default()
        });
        fixture.commit_at(2000..2001, Timestamp::default());
        assert_eq!(fixture.drain(), collect_range(0..2001));
        fixture.queue.configure(QueueLimits::default());
        fixture.store.flush().unwrap();
        fixture
    };
    assert_eq!(start_trial().crash().drain(), collect_range(0..2001));
    assert_eq!(start_trial().restart().drain(), collect_range(0..2001));
    let reverted = start_trial();
    reverted.queue.end_trial(true);
    assert_eq!(reverted.drain(), collect_range(0..2001));
    let confirmed = start_trial();
    confirmed.queue.end_trial(false);
    assert!(confirmed.restart().drain().is_empty());
}

#[test]
fn gaps_are_immutable_until_acknowledged() {
    let build_timestamp = |wall_ms| Timestamp {
        wall_ms,
        unsynchronized: None,
    };
    let mut fixture = Fixture::new();
    fixture
        .queue
        .add_loss_to_gap(DropReason::QueueFull, 2, build_timestamp(10));
    fixture
        .queue
        .add_loss_to_gap(DropReason::QueueFull, 3, build_timestamp(20));
    assert_eq!(fixture.queue.freeze_gaps(), None);
    fixture.store.maintain(true);
    let [first] = &fixture.queue.freeze_gaps().unwrap()[..] else {
        panic!()
    };
    assert_eq!(
        (first.count, first.from, first.to),
        (Some(5), build_timestamp(10), build_timestamp(20))
    );
    fixture
        .queue
        .add_loss_to_gap(DropReason::QueueFull, 7, build_timestamp(30));
    fixture = fixture.restart();
    assert_eq!(
        fixture.queue.freeze_gaps().unwrap(),
        std::slice::from_ref(first)
    );

    fixture.queue.acknowledge_gap(first.id);
    let second = fixture.restart().acknowledge_gaps().remove(0);
    assert_eq!(second.count, Some(7));
    assert_ne!(second.id, first.id);
}

#[test]
fn a_gap_sent_before_a_crash_is_not_merged_with_later_losses() {
    let (mut fixture, now) = (Fixture::new(), crate::util::clock::now());
    fixture.queue.add_loss_to_gap(DropReason::QueueFull, 2, now);
    fixture.store.flush().unwrap();
    let sent = fixture.queue.freeze_gaps().unwrap().remove(0);
    fixture.queue.acknowledge_gap(sent.id);
    fixture = fixture.crash();
    fixture.queue.add_loss_to_gap(DropReason::QueueFull, 7, now);
    let gaps = fixture.acknowledge_gaps();
    assert_eq!((&gaps[0], sum_gap_counts(&gaps[1..])), (&sent, 7));
}

#[test]
fn an_idle_store_writes_nothing() {
    let state = |fixture: &Fixture| {
        let modified = |path: PathBuf| (fs::metadata(&path).unwrap().modified().unwrap(), path);
        fixture
            .list_files()
            .into_iter()
            .map(modified)
            .collect::<Vec<_>>()
    };
    let mut fixture = Fixture::new();
    fixture.commit(0..10);
    fixture = fixture.restart();
    let before = state(&fixture);
    fixture.store.maintain(false);
    fixture.store.flush().unwrap();
    assert_eq!(state(&fixture.restart()), before);
}

#[test]
fn open_fails_on_a_locked_directory_or_a_newer_format() {
    let fixture = Fixture::new();
    let get_open_error = || Store::open(fixture.directory.path()).err();
    assert_matches!(get_open_error(), Some(OpenError::Locked(_)));
    let newer = checkpoint::Checkpoint {
        format: checkpoint::FORMAT + 1,
        serial: 0,
        queues: Vec::new(),
    };
    newer.save(fixture.queue.disk()).unwrap();
    drop(fixture.store);
    assert_matches!(get_open_error(), Some(OpenError::NewerFormat { .. }));
}
