use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;

use super::*;
use crate::connector::{Backpressure, CommitFuture};
use crate::model::{Message, Timestamp};
use crate::store::{Append, MAINTENANCE_INTERVAL, Queue, Store};

const BUDGET_BYTES: usize = 64 << 10;

struct Fixture {
    queue: Arc<IngestQueue>,
    actor: IngestHandle,
}

fn with_ingest(test: impl AsyncFnOnce(Fixture, Queue)) -> tempfile::TempDir {
    let directory = tempfile::tempdir().unwrap();
    let store = Store::open(directory.path()).unwrap();
    let queue = store.queues().get("out");
    actix::System::new().block_on(async {
        let ingest_queue = Arc::new(IngestQueue::new(BUDGET_BYTES));
        ingest_queue.set_poll_commit_delay(Duration::from_hours(1));
        let fixture = Fixture {
            actor: IngestHandle::start(store, ingest_queue.clone()),
            queue: ingest_queue,
        };
        test(fixture, queue).await
    });
    directory
}

async fn push_append(ingest: &Fixture, queue: &Queue, backpressure: Backpressure) -> CommitFuture {
    let mut append = Append::default();
    append.push(queue, &Message::new("t", "x"), Timestamp::default(), false);
    let permit = ingest
        .queue
        .reserve(append.size(), Backpressure::WaitForMemory)
        .await
        .unwrap();
    let (sender, commit) = CommitFuture::channel();
    let on_commit = Box::new(move |result| drop(sender.send(result)));
    ingest.queue.push(
        PendingAppend {
            append,
            permit,
            on_commit,
        },
        backpressure,
    );
    commit
}

#[test]
fn polled_data_is_committed_by_an_immediate_commit_a_flush_or_memory_pressure() {
    with_ingest(async |ingest, queue| {
        let polled = push_append(&ingest, &queue, Backpressure::NoWait).await;
        tokio::time::sleep(MAINTENANCE_INTERVAL * 2).await;
        assert_eq!(queue.get_stats().queued, 0);
        push_append(&ingest, &queue, Backpressure::WaitForCapacity)
            .await
            .await
            .unwrap();
        polled.now_or_never().unwrap().unwrap();

        let polled = push_append(&ingest, &queue, Backpressure::NoWait).await;
        ingest.actor.flush().await;
        polled.now_or_never().unwrap().unwrap();

        let polled = push_append(&ingest, &queue, Backpressure::NoWait).await;
        drop(
            ingest
                .queue
                .reserve(usize::MAX, Backpressure::WaitForMemory)
                .await,
        );
        polled.await.unwrap();
        push_append(&ingest, &queue, Backpressure::WaitForMemory)
            .await
            .await
            .unwrap();
        assert_eq!(queue.get_stats().queued, 5);
        ingest.actor.close().await;
    });
}

#[test]
fn no_wait_senders_have_a_reserved_budget() {
    with_ingest(async |ingest, _| {
        let _whole_budget = ingest
            .queue
            .reserve(BUDGET_BYTES, Backpressure::WaitForMemory)
            .await;
        let try_reserve = |bytes| {
            ingest
                .queue
                .reserve(bytes, Backpressure::NoWait)
                .now_or_never()
                .unwrap()
        };
        let permit = try_reserve(BUDGET_BYTES / 10);
        assert!(permit.is_some() && try_reserve(BUDGET_BYTES / 10).is_none());
        ingest.actor.close().await;
    });
}

#[test]
fn a_panic_fails_the_commit_and_the_actor_keeps_running() {
    with_ingest(async |ingest, queue| {
        let other_directory = tempfile::tempdir().unwrap();
        let foreign = Store::open(other_directory.path())
            .unwrap()
            .queues()
            .get("out");
        let failed = push_append(&ingest, &foreign, Backpressure::WaitForCapacity)
            .await
            .await;
        assert!(failed.unwrap_err().to_string().contains("panicked"));
        while push_append(&ingest, &queue, Backpressure::WaitForMemory)
            .await
            .await
            .is_err()
        {}
        assert_eq!(queue.get_stats().queued, 1);
        ingest.actor.close().await;
    });
}

#[test]
fn close_commits_pending_appends_rejects_later_ones_and_releases_the_lock() {
    let directory = with_ingest(async |ingest, queue| {
        let polled = push_append(&ingest, &queue, Backpressure::NoWait).await;
        ingest.actor.close().await;
        polled.await.unwrap();
        assert!(
            push_append(&ingest, &queue, Backpressure::NoWait)
                .await
                .await
                .is_err()
        );
    });
    let store = Store::open(directory.path()).unwrap();
    assert_eq!(store.queues().get("out").get_stats().queued, 1);
}
