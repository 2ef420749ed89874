use std::collections::BTreeMap;

use super::super::{KvError, STATE_LIMITS};
use super::*;

#[test]
fn matches_a_btree_map_across_commits_flushes_and_restarts() {
    for open in [open_state, open_internal] {
        let directory = tempfile::tempdir().unwrap();
        let mut namespace = open(directory.path());
        let mut model = BTreeMap::<String, String>::new();
        let mut random = fastrand::Rng::with_seed(3);
        for step in 0..200 {
            let prefix = random.u32(..30).to_string();
            let previous_count = model.len();
            match random.u8(..10) {
                0 | 1 => namespace.flush().unwrap(),
                2 => namespace = open(directory.path()),
                3 => {
                    model.retain(|key, _| !key.starts_with(&prefix));
                    let deleted_count = namespace.delete_prefix(&prefix).unwrap();
                    assert_eq!(deleted_count, previous_count - model.len());
                }
                4 => {
                    let existed = model.remove(&prefix).is_some();
                    assert_eq!(namespace.delete(&prefix).unwrap(), existed);
                }
                _ => {
                    let mut batch = Batch::default();
                    for _ in 0..100 {
                        let key = random.u32(..3000).to_string();
                        if random.u8(..5) == 0 {
                            model.remove(&key);
                            batch.delete(key);
                        } else {
                            model.insert(key.clone(), format!("{step:100}"));
                            batch.put(key, format!("{step:100}"));
                        }
                    }
                    namespace.commit(batch).unwrap();
                }
            }
            let mut expected = Pairs::from_iter(model.clone());
            expected.retain(|(key, _)| key.starts_with(&prefix));
            assert_eq!(list_pairs(&namespace, &prefix), expected);
            let expected_value = model.get(&prefix).map(|value| value.as_bytes().to_vec());
            assert_eq!(namespace.get(&prefix).unwrap(), expected_value);
            let usage = namespace.get_usage().unwrap();
            let sizes = model.iter().map(|(key, value)| key.len() + value.len());
            assert_eq!((usage.key_count, usage.bytes), (model.len(), sizes.sum()));
            assert_eq!(namespace.get_damage(), None);
        }
    }
}

#[test]
fn reading_an_unused_namespace_creates_no_file() {
    let directory = tempfile::tempdir().unwrap();
    for namespace in [open_state, open_internal].map(|open| open(directory.path())) {
        assert!(list_pairs(&namespace, "").is_empty());
        assert!(!namespace.delete("a").unwrap());
        namespace.flush().unwrap();
    }
    assert!(list_files(directory.path(), "").is_empty());
}

#[test]
fn a_full_state_namespace_rejects_growth_and_does_not_affect_other_namespaces() {
    let directory = tempfile::tempdir().unwrap();
    let store = KvStore::new(directory.path());
    let state = store.get_state_namespace();
    let put = |pairs: Pairs| state.commit_within_limits(make_batch(pairs)).unwrap();
    let accepted = put(make_numbered_pairs(0..STATE_LIMITS.max_keys + 1));
    let first_rejected = accepted.iter().position(|is_accepted| !is_accepted);
    assert_eq!(first_rejected, Some(STATE_LIMITS.max_keys));

    let internal = store.get_namespace("state", INTERNAL_LIMITS);
    internal.put("command", b"1").unwrap();
    assert_eq!(list_pairs(&internal, "").len(), 1);
    assert_eq!(state.get("command").unwrap(), None);

    let oversized = ("000001".to_owned(), "1".repeat(STATE_LIMITS.max_bytes));
    let mut pairs = make_numbered_pairs(0..1);
    pairs.push(oversized);
    assert_eq!(put(pairs), [true, false]);
    state.delete("000005").unwrap();
    assert_eq!(put(make_numbered_pairs(900_000..900_002)), [true, false]);
}

#[test]
fn a_batch_that_exceeds_a_limit_changes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    let open = |max_keys| {
        let limits = Limits {
            max_keys,
            max_bytes: 100,
        };
        KvStore::new(directory.path()).get_namespace("../test", limits)
    };
    let namespace = open(3);
    put_numbered_pairs(&namespace, 0..2);
    let mut batch = make_batch(make_numbered_pairs(2..5));
    batch.delete("000000");
    let error = namespace.commit(batch).unwrap_err();
    assert!(matches!(error, KvError::LimitExceeded { usage, .. } if usage.key_count == 4));
    assert!(namespace.put("large", &[0; 100]).is_err());
    assert_eq!(list_pairs(&open(3), ""), make_numbered_pairs(0..2));

    // A later delete makes room for an earlier put, also in a namespace above its limit.
    let namespace = open(1);
    let mut batch = make_batch(make_numbered_pairs(2..3));
    batch.delete("000000");
    namespace.commit(batch).unwrap();
    assert_eq!(list_pairs(&namespace, ""), make_numbered_pairs(1..3));
    assert!(directory.path().join("kv/%2E%2E%2Ftest").is_dir());
}

#[test]
fn a_commit_that_reaches_only_one_copy_is_rolled_back() {
    let directory = tempfile::tempdir().unwrap();
    let namespace = open_internal(directory.path());
    put_numbered_pairs(&namespace, 0..1);
    let second_copy = directory.path().join("kv/test/log-0.b");
    fs::remove_file(&second_copy).unwrap();
    fs::create_dir(&second_copy).unwrap();
    assert!(matches!(namespace.put("a", b"1"), Err(KvError::Io { .. })));
    assert_eq!(list_pairs(&namespace, ""), make_numbered_pairs(0..1));
    put_numbered_pairs(&namespace, 1..2);
}
