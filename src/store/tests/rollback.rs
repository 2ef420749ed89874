//! The rollback log. The payload of each record is a label, such as `old-3`.

use fastrand::Rng;

use super::*;
use TrialScope::{Both, NewOnly, OldOnly};

const OLD_DIGEST: u64 = 1;
const NEW_DIGEST: u64 = 2;

fn build_append(fixture: &Fixture, trial: &Trial, records: &[(&str, TrialScope)]) -> Append {
    let mut append = Append::default();
    for (label, scope) in records {
        let (message, timestamp) = (Message::new("t", label.to_string()), Timestamp::default());
        append.push_in_trial((trial, *scope), &fixture.queue, &message, timestamp, false);
    }
    append
}

fn commit_label(fixture: &mut Fixture, label: &str) {
    let (mut append, message) = (Append::default(), Message::new("t", label.to_owned()));
    append.push(&fixture.queue, &message, Timestamp::default(), false);
    fixture.store.commit([append]).unwrap();
}

/// Starts a trial in which both configs agree on `a` and `c`, and differ on `b`.
fn start_trial() -> (Fixture, Trial) {
    let mut fixture = Fixture::new();
    commit_label(&mut fixture, "before");
    let trial = fixture.store.queues().begin_trial(NEW_DIGEST);
    let records = [
        ("a", Both),
        ("new-b", NewOnly),
        ("old-b", OldOnly),
        ("c", Both),
    ];
    let append = build_append(&fixture, &trial, &records);
    fixture.store.commit([append]).unwrap();
    (fixture, trial)
}

fn deliver_labels(fixture: &Fixture, max_count: usize) -> Vec<String> {
    let mut reader = fixture.queue.create_reader(WINDOW_BYTES);
    let deliver_next = || {
        let record = read_next(&mut reader)?;
        reader.acknowledge(record.id, DeliveryOutcome::Delivered);
        Some(
            str::from_utf8(&record.message.payload)
                .unwrap()
                .trim_end()
                .to_owned(),
        )
    };
    std::iter::from_fn(deliver_next).take(max_count).collect()
}

fn drain_labels(fixture: &mut Fixture) -> Vec<String> {
    while fixture.store.queues().has_log_task() {
        fixture.store.commit([]).unwrap();
    }
    assert_eq!(
        fixture.store.queues().get_rollback_log().get_stats().bytes,
        0
    );
    deliver_labels(fixture, usize::MAX)
}

#[test]
fn a_rollback_replaces_the_undelivered_records_of_the_trial() {
    let (mut fixture, trial) = start_trial();
    fixture
        .store
        .queues()
        .end_trial(&trial, TrialOutcome::RolledBack);
    assert!(deliver_labels(&fixture, 1).is_empty());
    commit_label(&mut fixture, "after");
    assert_eq!(
        drain_labels(&mut fixture),
        ["before", "a", "old-b", "c", "after"]
    );
}

#[test]
fn a_rollback_does_not_repeat_a_common_record_that_was_delivered() {
    let (mut fixture, trial) = start_trial();
    assert_eq!(deliver_labels(&fixture, 2), ["before", "a"]);
    fixture
        .store
        .queues()
        .end_trial(&trial, TrialOutcome::RolledBack);
    assert_eq!(drain_labels(&mut fixture), ["old-b", "c"]);
}

#[test]
fn the_routes_at_the_next_start_decide_an_interrupted_trial() {
    for (digest, expected) in [(OLD_DIGEST, "old-b"), (NEW_DIGEST, "new-b")] {
        // A command that opens the store in between must leave the log alone.
        let mut fixture = start_trial().0.crash().restart();
        fixture.store.recover_trial(digest);
        assert_eq!(drain_labels(&mut fixture), ["before", "a", expected, "c"]);
    }
}

#[test]
fn an_append_that_is_committed_after_the_trial_follows_its_outcome() {
    use TrialOutcome::{Confirmed, RolledBack};
    for (outcome, expected) in [(Confirmed, "new"), (RolledBack, "old")] {
        let (mut fixture, trial) = start_trial();
        let late = build_append(&fixture, &trial, &[("new-d", NewOnly), ("old-d", OldOnly)]);
        fixture.store.queues().end_trial(&trial, outcome);
        fixture.store.commit([late]).unwrap();
        let (b, d) = (format!("{expected}-b"), format!("{expected}-d"));
        assert_eq!(drain_labels(&mut fixture), ["before", "a", &b, "c", &d]);
    }
}

#[test]
fn a_rejected_record_of_the_new_routes_is_a_dead_letter_only_if_they_are_confirmed() {
    for (outcome, expected) in [(TrialOutcome::Confirmed, 1), (TrialOutcome::RolledBack, 0)] {
        let (mut fixture, trial) = start_trial();
        deliver_labels(&fixture, 2);
        let mut reader = fixture.queue.create_reader(WINDOW_BYTES);
        let id = read_next(&mut reader).unwrap().id;
        reader.acknowledge(id, DeliveryOutcome::Rejected("no such topic".into()));
        fixture.store.flush().unwrap();
        fixture.store.queues().end_trial(&trial, outcome);
        fixture.store.flush().unwrap();
        assert_eq!(fixture.store.queues().dead_letters().count(), expected);
    }
}

#[test]
fn a_long_replay_keeps_its_order_under_load_and_across_crashes() {
    for seed in 0..4 {
        let (mut fixture, mut random) = (Fixture::new(), Rng::with_seed(seed));
        let trial = fixture.store.queues().begin_trial(NEW_DIGEST);
        let mut expected = Vec::new();
        for n in 0..120 {
            let (old, new) = (format!("old-{n:<30000}"), format!("new-{n}"));
            let records = match random.bool() {
                true => vec![(&*old, Both)],
                false => vec![(&*new, NewOnly), (&*old, OldOnly)],
            };
            let append = build_append(&fixture, &trial, &records);
            fixture.store.commit([append]).unwrap();
            expected.push(format!("old-{n}"));
        }
        fixture
            .store
            .queues()
            .end_trial(&trial, TrialOutcome::RolledBack);
        let mut step_count = 0;
        while fixture.store.queues().has_log_task() {
            expected.push(format!("after-{step_count}"));
            commit_label(&mut fixture, &expected[expected.len() - 1]);
            step_count += 1;
            if random.u8(..4) == 0 {
                fixture = fixture.crash();
                fixture.store.recover_trial(OLD_DIGEST);
            }
        }
        assert!(step_count > 5);
        assert_eq!(drain_labels(&mut fixture), expected, "seed {seed}");
    }
}

/// The entry of the failed commit names sequence numbers that later records reuse.
#[test]
fn the_log_entry_of_a_failed_commit_is_not_replayed_after_a_crash() {
    let mut fixture = Fixture::new();
    commit_label(&mut fixture, "before");
    let trial = fixture.store.queues().begin_trial(NEW_DIGEST);
    let append = build_append(&fixture, &trial, &[("new", NewOnly), ("old", OldOnly)]);
    wal::FAIL_NEXT_SYNC.set(true);
    assert!(fixture.store.commit([append]).is_err());
    let before_sealing = copy_directory(fixture.directory.path());

    fixture
        .store
        .queues()
        .end_trial(&trial, TrialOutcome::RolledBack);
    super::damage::wait_for_recovery(&mut fixture);
    commit_label(&mut fixture, "after");

    // The deletion of a sealed generation is not synced, so a power cut can undo it.
    let generations = wal::list_generations(&before_sealing.path().join("store")).unwrap();
    let [generation] = &generations[..] else {
        panic!("{generations:?}")
    };
    let relative_path = generation.strip_prefix(&before_sealing).unwrap();
    fs::rename(generation, fixture.directory.path().join(relative_path)).unwrap();
    let mut fixture = fixture.crash();
    fixture.store.recover_trial(OLD_DIGEST);
    assert_eq!(drain_labels(&mut fixture), ["before", "after"]);
    assert!(fixture.list_alarms().is_empty());
}
