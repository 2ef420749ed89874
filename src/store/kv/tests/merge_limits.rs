use std::io::ErrorKind;

use super::super::change::Change;
use super::super::database::Database;
use super::super::directory::{Directory, Generations};
use super::super::run::BlockIndexEntry;
use super::super::run_writer::{RunSize, write_run};
use super::super::wal::WalKind;
use super::*;

fn open_database(path: PathBuf, wal_kind: WalKind) -> Database {
    Database::open(&Directory(path), wal_kind).unwrap().0
}

#[test]
fn a_format_1_snapshot_stays_in_use_until_there_is_space_to_merge_it() {
    let directory = format_1::copy_fixture();
    let state_directory = directory.path().join("state");
    let mut database = open_database(state_directory.clone(), WalKind::Sled);
    database.flush_within_budget(100).unwrap();
    assert!(!database.is_flush_due());
    let expected_files =
        ["run-4-5.a", "run-4-5.b", "snapshot-3"].map(|name| state_directory.join(name));
    assert_eq!(list_files(&state_directory, ""), expected_files);

    let namespace = open_state(directory.path());
    assert!(list_pairs(&namespace, "") == format_1::list_fixture_pairs());
    assert_eq!(namespace.get_damage(), None);
    namespace.flush_if_due().unwrap();
    assert_eq!(list_files(&state_directory, "").len(), 2);
    assert!(list_pairs(&open_state(directory.path()), "") == format_1::list_fixture_pairs());
}

#[test]
fn without_space_to_merge_flushes_succeed_up_to_the_run_limit() {
    let directory = tempfile::tempdir().unwrap();
    let namespace_directory = directory.path().join("kv/test");
    let mut database = open_database(namespace_directory.clone(), WalKind::Mirrored);
    for number in 0..=32 {
        let batch = make_batch(make_numbered_pairs(number..number + 1));
        database
            .commit(database.prepare_batch(batch, None).unwrap())
            .unwrap();
        let error_kind = database.flush_within_budget(0).err().map(|it| it.kind());
        assert_eq!(error_kind, (number == 32).then_some(ErrorKind::StorageFull));
    }
    let namespace = open_internal(directory.path());
    namespace.flush().unwrap();
    assert_eq!(list_pairs(&namespace, ""), make_numbered_pairs(0..33));
    assert_eq!(list_files(&namespace_directory, "").len(), 2);
}

#[test]
fn a_merge_that_exceeds_its_estimate_falls_back_to_a_flush_without_a_merge() {
    let directory = tempfile::tempdir().unwrap();
    let namespace = open_internal(directory.path());
    namespace.put("compressible", &[0; 10_000]).unwrap();
    namespace.flush().unwrap();
    let mut random_value = [0; 10_000];
    fastrand::fill(&mut random_value);
    namespace.put("random", &random_value).unwrap();
    let namespace_directory = directory.path().join("kv/test");
    let mut database = open_database(namespace_directory.clone(), WalKind::Mirrored);
    database.flush_within_budget(5000).unwrap();
    assert_eq!(list_files(&namespace_directory, "").len(), 4);
    let stored_value = open_internal(directory.path()).get("random").unwrap();
    assert!(stored_value.unwrap() == random_value);
}

#[test]
fn the_index_and_filters_of_a_64_mib_run_use_less_than_450_kib() {
    let directory = tempfile::tempdir().unwrap();
    let changes = (0..400_000).map(|number| {
        Ok(Change {
            key: format!("{number:060}"),
            value: Some(bytes::Bytes::from_static(&[0; 100])),
            updated: Default::default(),
        })
    });
    let size = RunSize {
        encoded_bytes: 400_000 * 176,
        max_disk_bytes: u64::MAX,
    };
    let generations = Generations { first: 0, last: 0 };
    let run = write_run(
        &Directory(directory.path().into()),
        generations,
        size,
        changes,
    )
    .unwrap();
    let entry_sizes = run.index.iter().map(|entry| {
        size_of::<BlockIndexEntry>() + entry.first_key.len() + entry.filter.size_bytes()
    });
    let memory_bytes: usize = entry_sizes.sum();
    assert!(memory_bytes < 450 << 10, "{memory_bytes}");
    let last_key = format!("{:060}", 399_999);
    assert!(run.find_change(&last_key, &mut None).unwrap().is_some());
}
