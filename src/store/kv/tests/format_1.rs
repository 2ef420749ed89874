use super::*;
use crate::util::redundant_file;

#[test]
fn an_imported_file_is_removed_only_once_its_value_is_stored() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("old");
    redundant_file::write(&path, b"value").unwrap();
    fs::write(&path, b"damaged").unwrap();
    let import = |store: KvStore, max_bytes| {
        let limits = Limits {
            max_keys: 1,
            max_bytes,
        };
        let value = store.get_namespace("test", limits).import_file("k", &path);
        assert_eq!(value.unwrap(), b"value");
        list_files(directory.path(), "old").len()
    };
    assert_eq!(import(KvStore::new_read_only(directory.path()), 100), 2);
    assert_eq!(import(KvStore::new(directory.path()), 1), 2);
    assert_eq!(import(KvStore::new(directory.path()), 100), 0);

    // A power cut between the commit and the removal leaves the file, which is then ignored.
    fs::write(&path, b"stale").unwrap();
    assert_eq!(import(KvStore::new(directory.path()), 100), 0);
}

/// Copies a directory that a format-1 gateway wrote before it was killed. `snapshot-1` has the
/// items 1000 to 1599, `journal-2` and `snapshot-3` add those to 1999, and `journal-4` ten more.
pub(super) fn copy_fixture() -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/store/kv/tests/format-1");
    copy_directory(&fixture, directory.path());
    directory
}

pub(super) fn list_fixture_pairs() -> Pairs {
    let make_pair = |n| (format!("item/{n}"), format!(r#"{{"n":{n}}}"#));
    (1000..2010).map(make_pair).collect()
}

#[test]
fn a_format_1_state_directory_is_readable_as_it_is_and_converted_by_the_first_flush() {
    let directory = copy_fixture();
    let state_directory = directory.path().join("state");
    let original_files = list_files(&state_directory, "");
    let namespace = open_state(directory.path());
    assert!(list_pairs(&namespace, "") == list_fixture_pairs());
    assert_eq!(list_files(&state_directory, ""), original_files);

    namespace.flush_if_due().unwrap();
    assert_eq!(namespace.get_damage(), None);
    let expected_files = ["run-0-5.a", "run-0-5.b"].map(|name| state_directory.join(name));
    assert_eq!(list_files(&state_directory, ""), expected_files);
    assert!(list_pairs(&open_state(directory.path()), "") == list_fixture_pairs());
}

#[test]
fn a_damaged_format_1_snapshot_is_rebuilt_from_the_previous_one() {
    for corrupt in &CORRUPTIONS[..4] {
        let directory = copy_fixture();
        corrupt(&directory.path().join("state/snapshot-3"));
        let (pairs, report) = recover_pairs(open_state, directory.path());
        assert!(pairs == list_fixture_pairs());
        assert!(report.contains("nothing was lost"), "{report}");
        assert!(directory.path().join("state/damaged/snapshot").exists());
    }
}

#[test]
fn with_both_format_1_snapshots_damaged_only_the_damaged_block_is_lost() {
    let directory = copy_fixture();
    for path in list_files(&directory.path().join("state"), "snapshot-") {
        flip_middle_bit(&path);
    }
    let (pairs, report) = recover_pairs(open_state, directory.path());
    assert!((750..1010).contains(&pairs.len()), "{}", pairs.len());
    assert!(report.contains("may be missing"), "{report}");
}
