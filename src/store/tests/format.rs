//! `format-1` and `format-2` are the data directories of stores that were not closed, with the same
//! contents. Every later version must open them without loss, so they are never regenerated.

use super::*;
use crate::model::{DeliveryMetadata, Uptime};
use crate::store::checkpoint::Checkpoint;

fn build_expected_record(seq: u64) -> (Message, Timestamp, bool) {
    let message = Message {
        topic: format!("plant/{}", seq / 4).into(),
        payload: format!(r#"{{"n":{seq},"unit":"°C"}}"#).into(),
        headers: [("Content-Type", "application/json")].into_iter().collect(),
        ..Message::default()
    };
    let timestamp = Timestamp {
        wall_ms: 1_798_891_200_000 + seq as i64 / 2,
        unsynchronized: (seq >= 60).then_some(Uptime { boot: 7, ms: 1234 }),
    };
    (message, timestamp, seq.is_multiple_of(3))
}

fn build_expected_dead_letter() -> DeadLetter {
    DeadLetter {
        origin: Origin::Route {
            input: "local".into(),
            route: "alerts".into(),
        },
        reason: "no such key".into(),
        timestamp: build_expected_record(0).1,
        message: build_expected_record(0).0,
        element_keys: Vec::new(),
        meta: DeliveryMetadata::Mqtt {
            qos: 1,
            retained: true,
        },
    }
}

fn copy_fixture(name: &str) -> TempDir {
    copy_directory(
        &Path::new(env!("CARGO_MANIFEST_DIR"))
            .join("src/store/tests")
            .join(name),
    )
}

fn assert_fixture_contents(fixture: &Fixture) {
    let found = fixture.queue.scan().map(Result::unwrap);
    let found = found.map(|record| {
        (
            record.message,
            record.timestamp,
            record.has_embedded_timestamp,
        )
    });
    assert!(found.eq((10..20).chain(21..80).map(build_expected_record)));

    let letters = fixture.store.queues().dead_letters().list(0, 10).unwrap();
    let letters: Vec<_> = letters
        .into_iter()
        .map(|stored| stored.dead_letter)
        .collect();
    assert_eq!(letters, [build_expected_dead_letter()]);
    let gaps = fixture.queue.freeze_gaps().unwrap();
    let gaps: Vec<_> = gaps.iter().map(|gap| (gap.reason, gap.count)).collect();
    assert_eq!(gaps, [(DropReason::QueueFull, Some(3))]);
    assert!(fixture.list_alarms().is_empty());
}

fn read_checkpoint_formats(fixture: &Fixture) -> Vec<u32> {
    let checkpoints = Checkpoint::load(&fixture.store.queues().disk).unwrap();
    checkpoints
        .iter()
        .map(|checkpoint| checkpoint.format)
        .collect()
}

#[test]
fn a_format_1_directory_opens_without_loss() {
    assert_fixture_contents(&Fixture::open(copy_fixture("format-1")));
}

#[test]
fn a_format_2_directory_opens_without_loss() {
    assert_fixture_contents(&Fixture::open(copy_fixture("format-2")));
}

/// A binary that reads only format 1 refuses a checkpoint with a higher number.
#[test]
fn opening_a_format_1_directory_migrates_it() {
    let fixture = Fixture::open(copy_fixture("format-1"));
    assert_eq!(read_checkpoint_formats(&fixture), [2, 2]);
    assert!(
        !fixture
            .list_files()
            .iter()
            .any(|path| has_extension(path, "sled"))
    );
    assert_fixture_contents(&fixture.crash());
}

#[test]
fn an_interrupted_migration_is_completed_by_the_next_start() {
    let original = copy_fixture("format-1");
    for restored_names in [&["7d5d8a5f.sled"][..], &["7d5d8a5f.sled", "marks.b"]] {
        let directory = Fixture::open(copy_fixture("format-1")).directory;
        for name in restored_names {
            let path = Path::new("store").join(name);
            fs::copy(original.path().join(&path), directory.path().join(&path)).unwrap();
        }
        let fixture = Fixture::open(directory);
        assert_eq!(read_checkpoint_formats(&fixture), [2, 2]);
        assert_fixture_contents(&fixture);
    }
}

#[test]
fn a_new_directory_has_its_format_number_by_the_first_commit() {
    let mut fixture = Fixture::new();
    fixture.commit(0..1);
    assert_eq!(read_checkpoint_formats(&fixture), [2, 2]);
}
