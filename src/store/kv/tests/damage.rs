use super::*;

/// Writes a run of 9,000 pairs, a run of 1,000, and a log with ten commits of one pair.
fn write_two_runs_and_a_log(namespace: Namespace) {
    for numbers in [0..9000, 9000..9990] {
        put_numbered_pairs(&namespace, numbers);
        namespace.flush().unwrap();
    }
    for number in 9990..10_000 {
        put_numbered_pairs(&namespace, number..number + 1);
    }
}

/// Checks each corruption of each file whose name starts with `prefix`, and returns their count.
fn assert_no_file_is_essential(open: fn(&Path) -> Namespace, name: &str, prefix: &str) -> usize {
    let original = tempfile::tempdir().unwrap();
    write_two_runs_and_a_log(open(original.path()));
    let paths = list_files(&original.path().join(name), prefix);
    for path in &paths {
        for corrupt in CORRUPTIONS {
            let directory = tempfile::tempdir().unwrap();
            copy_directory(original.path(), directory.path());
            let path = directory.path().join(name).join(path.file_name().unwrap());
            corrupt(&path);
            let quarantined_count = usize::from(path.exists());
            let (pairs, report) = recover_pairs(open, directory.path());
            assert!(pairs == make_numbered_pairs(0..10_000), "{path:?}");
            assert!(report.contains("nothing was lost"), "{report}");
            let quarantine = list_files(&directory.path().join(name), "damaged");
            let quarantined = quarantine.iter().flat_map(|path| list_files(path, ""));
            assert_eq!(quarantined.count(), quarantined_count);
        }
    }
    paths.len()
}

#[test]
fn damage_to_any_file_of_an_internal_namespace_loses_nothing() {
    assert_eq!(assert_no_file_is_essential(open_internal, "kv/test", ""), 6);
}

#[test]
fn damage_to_any_run_of_the_state_namespace_loses_nothing() {
    assert_eq!(assert_no_file_is_essential(open_state, "state", "run-"), 4);
}

#[test]
fn a_copy_that_is_damaged_while_the_namespace_is_open_loses_nothing() {
    for extension in ["a", "b"] {
        let directory = tempfile::tempdir().unwrap();
        let namespace = open_internal(directory.path());
        write_two_runs_and_a_log(namespace.clone());
        for path in list_files(&directory.path().join("kv/test"), "") {
            if path.extension().unwrap() == extension {
                fs::remove_file(path).unwrap();
            }
        }
        assert!(list_pairs(&namespace, "") == make_numbered_pairs(0..10_000));
        namespace.put("000000", b"new").unwrap();
        let (pairs, _) = recover_pairs(open_internal, directory.path());
        assert_eq!((pairs.len(), pairs[0].1.as_str()), (10_000, "new"));
    }
}

#[test]
fn with_both_copies_of_a_run_damaged_only_the_damaged_block_is_lost() {
    let directory = tempfile::tempdir().unwrap();
    write_two_runs_and_a_log(open_state(directory.path()));
    for path in list_files(&directory.path().join("state"), "run-0-") {
        flip_middle_bit(&path);
    }
    let (pairs, report) = recover_pairs(open_state, directory.path());
    assert!((9490..10_000).contains(&pairs.len()), "{}", pairs.len());
    assert!(report.contains("may be missing"), "{report}");
    assert!(directory.path().join("state/damaged/run").exists());
}

#[test]
fn losing_both_copies_of_a_file_is_reported_as_data_loss() {
    let remove_file: fn(&Path) = |path| fs::remove_file(path).unwrap();
    for (prefix, corrupt, expected_count) in [
        ("run-0-", remove_file, 1000),
        ("run-2-", remove_file, 9010),
        ("log-", flip_middle_bit, 9999),
    ] {
        let directory = tempfile::tempdir().unwrap();
        write_two_runs_and_a_log(open_internal(directory.path()));
        for path in list_files(&directory.path().join("kv/test"), prefix) {
            corrupt(&path);
        }
        let (pairs, report) = recover_pairs(open_internal, directory.path());
        assert_eq!(pairs.len(), expected_count);
        assert!(report.contains("may be missing"), "{report}");
    }
}

#[test]
fn a_zeroed_or_deleted_journal_loses_only_its_own_changes() {
    fn zero_files(path: &Path) {
        if path.is_dir() {
            list_files(path, "").iter().for_each(|it| zero_files(it));
        } else {
            edit_file(path, |bytes| bytes.fill(0));
        }
    }
    for is_deleted in [false, true] {
        let directory = tempfile::tempdir().unwrap();
        write_two_runs_and_a_log(open_state(directory.path()));
        let state_directory = directory.path().join("state");
        let journal = list_files(&state_directory, "journal-").remove(0);
        zero_files(&journal);
        if is_deleted {
            fs::remove_dir_all(journal).unwrap();
        }
        let (pairs, report) = recover_pairs(open_state, directory.path());
        assert!(pairs == make_numbered_pairs(0..9990));
        assert!(report.contains("may be missing"), "{report}");
        let is_quarantined = state_directory.join("damaged/journal").exists();
        assert_eq!(is_quarantined, !is_deleted);
    }
}

#[test]
fn a_flush_that_is_interrupted_at_any_rename_is_not_damage() {
    let (before, after) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    write_two_runs_and_a_log(open_internal(before.path()));
    copy_directory(before.path(), after.path());
    let namespace = open_internal(after.path());
    namespace.delete_prefix("00").unwrap();
    put_numbered_pairs(&namespace, 0..5);
    copy_directory(after.path(), before.path());
    namespace.flush().unwrap();
    let new_copies = list_files(&after.path().join("kv/test"), "");
    assert_eq!(new_copies.len(), 2);

    for extensions in [["a.tmp", "b.tmp"], ["a", "b.tmp"], ["a", "b"]] {
        let directory = tempfile::tempdir().unwrap();
        copy_directory(before.path(), directory.path());
        let namespace_directory = directory.path().join("kv/test");
        for (path, extension) in new_copies.iter().zip(extensions) {
            let target = namespace_directory.join(path.file_name().unwrap());
            fs::copy(path, target.with_extension(extension)).unwrap();
        }
        let namespace = open_internal(directory.path());
        put_numbered_pairs(&namespace, 5..6);
        assert_eq!(list_pairs(&namespace, ""), make_numbered_pairs(0..6));
        assert_eq!(namespace.get_damage(), None);
        namespace.flush().unwrap();
        assert_eq!(list_files(&namespace_directory, "").len(), 2);
    }
}

#[test]
fn a_read_only_handle_reads_a_damaged_namespace_without_changing_it() {
    let directory = tempfile::tempdir().unwrap();
    put_numbered_pairs(&open_internal(directory.path()), 0..3);
    let namespace_directory = directory.path().join("kv/test");
    fs::remove_file(namespace_directory.join("log-0.a")).unwrap();
    let namespace = KvStore::new_read_only(directory.path()).get_namespace("test", INTERNAL_LIMITS);
    assert_eq!(list_pairs(&namespace, ""), make_numbered_pairs(0..3));
    assert!(namespace.put("a", b"1").is_err());
    let expected = [namespace_directory.join("log-0.b")];
    assert_eq!(list_files(&namespace_directory, ""), expected);
}

#[test]
fn an_unsynced_commit_that_reaches_only_one_copy_is_not_damage() {
    for extension in ["a", "b"] {
        let directory = tempfile::tempdir().unwrap();
        let path = directory
            .path()
            .join("kv/test/log-0")
            .with_extension(extension);
        let namespace = open_internal(directory.path());
        namespace.put("id", b"reserved").unwrap();
        let synced_contents = fs::read(&path).unwrap();
        let mut batch = crate::store::kv::Batch::default();
        batch.put("id", "ok");
        namespace.commit_without_sync(batch).unwrap();
        fs::write(&path, synced_contents).unwrap();

        let namespace = open_internal(directory.path());
        assert_eq!(namespace.get("id").unwrap().as_deref(), Some(&b"ok"[..]));
        assert_eq!(namespace.get_damage(), None);
    }
}

#[test]
fn an_append_that_does_not_reach_the_second_copy_is_not_damage() {
    for (missing_bytes, expected_count) in [(0, 3), (5, 2)] {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("kv/test/log-0");
        let namespace = open_internal(directory.path());
        put_numbered_pairs(&namespace, 0..2);
        let second_copy = fs::read(path.with_extension("b")).unwrap();
        put_numbered_pairs(&namespace, 2..3);
        fs::write(path.with_extension("b"), second_copy).unwrap();
        edit_file(&path.with_extension("a"), |bytes| {
            bytes.truncate(bytes.len() - missing_bytes)
        });

        let namespace = open_internal(directory.path());
        assert_eq!(
            list_pairs(&namespace, ""),
            make_numbered_pairs(0..expected_count)
        );
        assert_eq!(namespace.get_damage(), None);
        let namespace_directory = directory.path().join("kv/test");
        let expected_files = ["run-0-1.a", "run-0-1.b"].map(|name| namespace_directory.join(name));
        assert_eq!(list_files(&namespace_directory, ""), expected_files);
    }
}
