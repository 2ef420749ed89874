//! A subscription whose messages go to a callback on the socket's thread.

use async_nats::{Message, Subscriber};
use futures_util::StreamExt;
use tokio::task::JoinHandle;
use tokio::task::coop::unconstrained;
use tokio_util::sync::{CancellationToken, DropGuard};

/// While it runs, the socket is neither read nor written, so blocking in it applies backpressure.
pub(super) type MessageHandler = Box<dyn FnMut(Message) + Send>;

/// Unsubscribes when dropped.
pub(crate) struct Subscription {
    stop: DropGuard,
    task: JoinHandle<()>,
}

impl Subscription {
    /// Must be called on the socket's runtime.
    pub(super) fn spawn(mut subscriber: Subscriber, mut handler: MessageHandler) -> Self {
        let stop = CancellationToken::new();
        let guard = stop.clone().drop_guard();
        let task = tokio::spawn(async move {
            // Unconstrained, so that the channel is empty before the library reads again.
            let receiving = unconstrained(async {
                while let Some(message) = subscriber.next().await {
                    handler(message);
                }
            });
            stop.run_until_cancelled(receiving).await;
            // Fails only on a closed connection, which has no subscriptions.
            let _ = subscriber.unsubscribe().await;
        });
        Self { stop: guard, task }
    }

    /// Returns once the `UNSUB` is queued, so that it precedes whatever is published next.
    pub(crate) async fn close(self) {
        drop(self.stop);
        let _ = self.task.await;
    }
}
