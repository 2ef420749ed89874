use super::*;

/// The bytes that this thread has passed to `write` and its variants.
fn get_written_bytes() -> usize {
    let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
    let value = counters.lines().find_map(|it| it.strip_prefix("wchar: "));
    value.unwrap().parse().unwrap()
}

/// Values are 256 random bytes, which do not compress.
fn put_random_values(namespace: &Namespace, numbers: impl Iterator<Item = usize>) {
    let mut batch = Batch::default();
    for number in numbers {
        let mut value = [0; 256];
        fastrand::fill(&mut value);
        batch.put(format!("{number:06}"), value);
    }
    namespace.commit(batch).unwrap();
}

/// Counts the bytes written by 30 flushes, each of 50 updates spread over `key_count` keys.
fn measure_flush_bytes(key_count: usize) -> usize {
    let directory = tempfile::tempdir().unwrap();
    let namespace = open_state(directory.path());
    put_random_values(&namespace, 0..key_count);
    namespace.flush().unwrap();
    let measure_round = |round: usize| {
        put_random_values(&namespace, (round..key_count).step_by(key_count / 50));
        let start_bytes = get_written_bytes();
        namespace.flush().unwrap();
        get_written_bytes() - start_bytes
    };
    (0..30).map(measure_round).sum()
}

#[test]
fn bytes_written_depend_on_the_changes_and_not_on_the_size_of_the_namespace() {
    let changed_bytes = 30 * 50 * 256;
    let [small, large] = [4000, 64_000].map(measure_flush_bytes);
    println!("{changed_bytes} bytes of changes: {small} and {large} bytes written");
    assert!(small >= 2 * changed_bytes, "{small}");
    assert!(large <= small + small / 20, "{large} against {small}");
    // Rewriting the large namespace even once, in one copy, would take 42 times `changed_bytes`.
    assert!(large <= 10 * changed_bytes, "{large}");
}

#[test]
fn an_idle_namespace_writes_nothing() {
    let directory = tempfile::tempdir().unwrap();
    put_numbered_pairs(&open_internal(directory.path()), 0..10);
    let state = open_state(directory.path());
    put_numbered_pairs(&state, 0..10);
    state.flush().unwrap();

    let start_bytes = get_written_bytes();
    for namespace in [open_state, open_internal].map(|open| open(directory.path())) {
        namespace.flush_if_due().unwrap();
        assert_eq!(list_pairs(&namespace, "").len(), 10);
    }
    state.flush().unwrap();
    assert_eq!(get_written_bytes(), start_bytes);
}
