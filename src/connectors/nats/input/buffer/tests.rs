use super::*;

fn create_event(number: usize) -> Event {
    Event::new(number.to_string(), vec![0; 1000])
}

fn drain_events(buffer: &BufferReceiver) -> Vec<Event> {
    let batches = std::iter::from_fn(|| buffer.try_receive_batch());
    batches.flat_map(|batch| batch.events).collect()
}

#[test]
fn a_burst_over_the_limit_blocks_the_sender_without_drops() {
    let buffer = BufferReceiver::new(10_000, OverflowPolicy::Drop, usize::MAX);
    let sender = buffer.create_sender();
    let writer = std::thread::spawn(move || (0..200).for_each(|n| sender.push(create_event(n), 0)));
    let mut subjects = Vec::new();
    while !writer.is_finished() {
        subjects.extend(drain_events(&buffer).into_iter().map(|event| event.subject));
        std::thread::yield_now();
    }
    subjects.extend(drain_events(&buffer).into_iter().map(|event| event.subject));
    assert!(subjects.into_iter().eq((0..200).map(|n| n.to_string())));
}

#[test]
fn a_drop_after_the_last_batch_wakes_the_receiver() {
    let buffer = BufferReceiver::new(1500, OverflowPolicy::Drop, usize::MAX);
    buffer.close();
    buffer.create_sender().push(create_event(0), 0);
    assert!(buffer.try_receive_batch().is_some());
    buffer.create_sender().push(create_event(1), 0);
    assert!(
        buffer
            .try_receive_batch()
            .is_some_and(|batch| batch.events.is_empty())
    );
    assert_eq!(buffer.take_dropped_count(), 1);
}

#[test]
fn overflow_is_counted_or_stored_as_a_stub() {
    let stub = OverflowPolicy::Stub {
        ack_wait: Duration::MAX,
    };
    for (overflow, kept, dropped) in [(OverflowPolicy::Drop, 2, 8), (stub, 10, 0)] {
        let buffer = BufferReceiver::new(3000, overflow, usize::MAX);
        buffer.close();
        (0..10).for_each(|n| buffer.create_sender().push(create_event(n), 0));
        let events = drain_events(&buffer);
        let bytes: usize = events.iter().map(|event| event.payload.len()).sum();
        assert_eq!((events.len(), bytes), (kept, 2000));
        assert_eq!(buffer.take_dropped_count(), dropped);
    }
}
