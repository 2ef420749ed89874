use super::*;

const DELIVERED_COUNT: u64 = 700;
const TOTAL_COUNT: u64 = 6000;

/// A checkpoint, a segment of several blocks and, unless `is_closed`, a WAL of several commits.
fn create_used_directory(is_closed: bool) -> TempDir {
    let mut fixture = Fixture::new();
    fixture.commit(0..4000);
    let mut reader = fixture.queue.create_reader(WINDOW_BYTES);
    (0..DELIVERED_COUNT).for_each(|n| assert_eq!(deliver_next(&mut reader), Some(n)));
    fixture = fixture.restart();
    (40..60).for_each(|hundred| fixture.commit(hundred * 100..(hundred + 1) * 100));
    if is_closed {
        fixture = fixture.restart();
    }
    fixture.directory
}

#[derive(Debug, Clone, Copy)]
enum Corruption {
    /// At this percentage of the file's length without trailing zeroes.
    Flip(usize),
    Zero,
    Truncate(usize),
    Delete,
}

fn corrupt_file(path: &Path, corruption: Corruption) {
    let mut bytes = fs::read(path).unwrap();
    let written = bytes.iter().rposition(|byte| *byte != 0).unwrap();
    match corruption {
        Corruption::Flip(percent) => bytes[written * percent / 100] ^= 0x10,
        Corruption::Zero => bytes.fill(0),
        Corruption::Truncate(percent) => bytes.truncate(written * percent / 100),
        Corruption::Delete => return fs::remove_file(path).unwrap(),
    }
    fs::write(path, bytes).unwrap();
}

#[test]
fn store_opens_and_counts_the_loss_after_any_file_corruption() {
    use Corruption::*;
    for is_closed in [true, false] {
        let original = create_used_directory(is_closed);
        let flips = [0, 3, 20, 45, 70, 99].map(Flip);
        for file in list_files_recursively(original.path()) {
            for kind in flips
                .into_iter()
                .chain([Zero, Truncate(0), Truncate(60), Delete])
            {
                let copy = copy_directory(original.path());
                corrupt_file(
                    &copy.path().join(file.strip_prefix(&original).unwrap()),
                    kind,
                );
                assert_loss_is_accounted_for(Fixture::open(copy), &file, kind);
            }
        }
    }
}

fn assert_loss_is_accounted_for(mut fixture: Fixture, file: &Path, kind: Corruption) {
    let case = format!("{kind:?} {}", file.display());
    fixture.commit(TOTAL_COUNT..TOTAL_COUNT + 1);
    let arrived = fixture.drain();
    let damaged = take_loss_count(&fixture.queue, DropReason::Damaged);
    assert!(
        arrived.is_sorted() && arrived[0] >= DELIVERED_COUNT,
        "{case}"
    );
    assert_eq!(
        arrived.len() as u64 + damaged,
        TOTAL_COUNT + 1 - DELIVERED_COUNT,
        "{case}"
    );

    let max_lost_count = match (
        file.extension()
            .or(file.file_name())
            .and_then(|text| text.to_str()),
        kind,
    ) {
        (Some("db"), Corruption::Flip(_)) => 100,
        (Some("db"), _) => 2000,
        (Some("pack"), Corruption::Flip(_)) => 800,
        (Some("pack"), _) => TOTAL_COUNT,
        _ => 0,
    };
    assert!(damaged <= max_lost_count, "{case}: lost {damaged}");
    assert_eq!(
        fixture.list_alarms().contains(&"store_damaged"),
        damaged > 0,
        "{case}"
    );
    assert_eq!(
        sum_gap_counts(&fixture.acknowledge_gaps()),
        damaged,
        "{case}"
    );
    let is_quarantined = fixture.directory.path().join("store/damaged").exists();
    assert_eq!(
        is_quarantined,
        damaged > 0 && !matches!(kind, Corruption::Delete),
        "{case}"
    );

    let fixture = fixture.restart();
    assert!(
        fixture.list_alarms().is_empty() && fixture.drain().is_empty(),
        "{case}"
    );
}

#[test]
fn an_unreadable_wal_is_reported_as_a_loss_of_unknown_size() {
    let directory = create_used_directory(false);
    for file in list_files_recursively(directory.path()) {
        if file.ends_with("db") || file.ends_with("tip") {
            corrupt_file(&file, Corruption::Zero);
        }
    }
    let mut fixture = Fixture::open(directory);
    assert!(fixture.list_alarms().contains(&"unknown_loss"));
    assert_eq!(fixture.acknowledge_gaps()[0].count, None);
    assert_eq!(fixture.drain(), collect_range(DELIVERED_COUNT..4000));
}

#[test]
fn a_lost_cursor_causes_duplicates_and_no_loss() {
    let directory = create_used_directory(false);
    for name in ["store/marks.a", "store/marks.b"] {
        corrupt_file(&directory.path().join(name), Corruption::Zero);
    }
    let fixture = Fixture::open(directory);
    let arrived = fixture.drain();
    assert!(arrived[0] < DELIVERED_COUNT);
    assert_eq!(arrived, collect_range(arrived[0]..TOTAL_COUNT));
    assert!(fixture.queue.take_losses().is_empty());
}

#[test]
fn commits_fail_until_the_store_directory_can_be_created() {
    let directory = tempfile::tempdir().unwrap();
    let blocking_file = directory.path().join("store");
    fs::write(&blocking_file, "not a directory").unwrap();
    let mut fixture = Fixture::open(directory);
    assert_eq!(fixture.list_alarms(), ["store_failing"]);
    assert!(fixture.store.commit([]).is_err());

    fs::remove_file(blocking_file).unwrap();
    wait_for_recovery(&mut fixture);
    fixture.commit(0..5);
    assert_eq!(fixture.crash().drain(), collect_range(0..5));
}

#[test]
fn a_deleted_active_generation_is_sealed_from_memory() {
    let mut fixture = Fixture::new();
    fixture.commit(0..5);
    fs::remove_dir_all(fixture.directory.path().join("store")).unwrap();
    wait_for_recovery(&mut fixture);
    fixture.commit(5..10);
    assert_eq!(fixture.crash().drain(), collect_range(0..10));
}

pub(super) fn wait_for_recovery(fixture: &mut Fixture) {
    let recovered = (0..300).any(|_| {
        std::thread::sleep(MAINTENANCE_INTERVAL);
        fixture.store.maintain(false);
        fixture.list_alarms().is_empty()
    });
    assert!(recovered, "{:?}", fixture.list_alarms());
}
