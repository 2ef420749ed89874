use super::*;
use crate::model::DeliveryMetadata;
use crate::store::dead_letters::MAX_CURSOR_RANGES;

fn add_dead_letters(fixture: &mut Fixture, messages: impl IntoIterator<Item = Message>) {
    let (dead_letters, mut append) = (fixture.store.queues().dead_letters(), Append::default());
    for message in messages {
        let letter = DeadLetter {
            origin: Origin::Input("in".into()),
            reason: "too large".into(),
            timestamp: Timestamp::default(),
            message,
            element_keys: Vec::new(),
            meta: DeliveryMetadata::None,
        };
        append.push(
            dead_letters.get_queue(),
            &letter.encode(),
            Timestamp::default(),
            false,
        );
    }
    fixture.store.commit([append]).unwrap();
}

/// Rejects every record that the reader yields, and returns their count.
fn reject_all(reader: &mut Reader) -> u64 {
    let reject_next = || {
        let id = read_next(reader)?.id;
        reader.acknowledge(id, DeliveryOutcome::Rejected("no such topic".into()));
        Some(())
    };
    std::iter::from_fn(reject_next).count() as u64
}

/// Returns a store with 5,000 queued records, whose output has rejected all that it can.
fn fill_with_rejections() -> (Fixture, Reader) {
    let mut fixture = Fixture::new();
    fixture
        .store
        .queues()
        .dead_letters()
        .configure(Some(32 << 10));
    fixture.commit(0..5000);
    let mut reader = fixture.queue.create_reader(16 << 10);
    while reject_all(&mut reader) > 0 {
        fixture.store.flush().unwrap();
    }
    (fixture, reader)
}

#[test]
fn dead_letters_are_paged_and_removed_but_never_evicted() {
    let (mut fixture, mut random) = (Fixture::new(), fastrand::Rng::with_seed(3));
    let messages = [10, 20, 3 << 20, 30].map(|bytes| build_random_message(&mut random, bytes));
    add_dead_letters(&mut fixture, messages);
    assert_eq!(fixture.store.queues().dead_letters().remove(&[1, 1, 99]), 1);
    fixture = fixture.restart();
    let dead_letters = fixture.store.queues().dead_letters();
    let page = dead_letters.list(0, 2).unwrap();
    let seen: Vec<_> = page.iter().map(|one| (one.id, one.omitted_bytes)).collect();
    assert_eq!(seen, [(0, None), (2, Some(3 << 20))]);
    assert_eq!(dead_letters.list(3, 2).unwrap().len(), 1);

    (0..20)
        .for_each(|_| add_dead_letters(&mut fixture, [build_random_message(&mut random, 1 << 20)]));
    assert_eq!(dead_letters.take_losses(), []);
    assert_eq!((dead_letters.clear(), dead_letters.count()), (23, 0));
}

#[test]
fn an_output_pauses_while_the_dead_letter_queue_is_full_and_then_resumes() {
    let (mut fixture, mut reader) = fill_with_rejections();
    let dead_letters = fixture.store.queues().dead_letters();
    let stats = fixture.queue.get_stats();
    assert!(stats.awaits_dead_letter_capacity && stats.queued > 0);
    assert_eq!(stats.queued + dead_letters.count(), 5000);
    assert_eq!(dead_letters.list(0, 1).unwrap()[0].id, 0);

    let mut letter_count = 0;
    while letter_count < 5000 {
        letter_count += dead_letters.clear();
        fixture.store.flush().unwrap();
        reject_all(&mut reader);
    }
    let stats = fixture.queue.get_stats();
    assert_eq!((letter_count, stats.queued), (5000, 0));
    assert!(!stats.awaits_dead_letter_capacity);
}

#[test]
fn rejected_records_without_dead_letters_survive_a_crash_and_count_when_discarded() {
    let (fixture, _) = fill_with_rejections();
    let letter_count = fixture.store.queues().dead_letters().count();
    assert_eq!(fixture.crash().drain(), collect_range(letter_count..5000));

    let (fixture, _) = fill_with_rejections();
    let letter_count = fixture.store.queues().dead_letters().count();
    assert_eq!(fixture.queue.discard(), 5000 - letter_count);
    assert_eq!(fixture.queue.get_stats().queued, 0);
}

#[test]
fn route_dead_letters_leave_capacity_for_output_dead_letters() {
    let (mut fixture, mut random) = (Fixture::new(), fastrand::Rng::with_seed(5));
    let dead_letters = fixture.store.queues().dead_letters();
    dead_letters.configure(Some(64 << 10));
    while dead_letters.has_ingest_capacity() {
        add_dead_letters(&mut fixture, [build_random_message(&mut random, 2000)]);
    }
    let count_before = dead_letters.count();
    fixture.commit(0..10);
    assert_eq!(
        reject_all(&mut fixture.queue.create_reader(WINDOW_BYTES)),
        10
    );
    fixture.store.flush().unwrap();
    assert_eq!(dead_letters.count(), count_before + 10);
}

#[test]
fn removing_alternate_dead_letters_keeps_the_cursor_bounded_and_the_rest_intact() {
    const LETTER_COUNT: u64 = 6 * MAX_CURSOR_RANGES as u64;
    let mut fixture = Fixture::new();
    let build_numbered_message = |n: u64| Message::new("t", format!("{n:0400}"));
    add_dead_letters(&mut fixture, (0..LETTER_COUNT).map(build_numbered_message));
    let dead_letters = fixture.store.queues().dead_letters();
    for page in collect_range(0..LETTER_COUNT).chunks(2048) {
        dead_letters.remove(&page.iter().copied().step_by(2).collect::<Vec<_>>());
        fixture.store.commit([]).unwrap();
        let range_count = dead_letters
            .0
            .with_state(|backlog| backlog.cursor.range_count());
        assert!(range_count <= MAX_CURSOR_RANGES, "{range_count}");
    }

    let fixture = fixture.restart();
    let (dead_letters, mut found, mut from) =
        (fixture.store.queues().dead_letters(), Vec::new(), 0);
    while let page @ [.., last] = &dead_letters.list(from, 1000).unwrap()[..] {
        let payloads = page
            .iter()
            .map(|stored| &stored.dead_letter.message.payload);
        found.extend(payloads.map(|text| str::from_utf8(text).unwrap().parse::<u64>().unwrap()));
        from = last.id + 1;
    }
    found.sort();
    assert!(found.into_iter().eq((1..LETTER_COUNT).step_by(2)));
}
