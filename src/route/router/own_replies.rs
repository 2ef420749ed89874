//! Detects an input's own replies. An input that subscribes to `req.>` receives its reply on
//! `req.a.done`, and would reply to that on `req.a.done.done`, without end.

use std::collections::HashMap;
use std::hash::BuildHasher;

use parking_lot::Mutex;

use crate::connector::{AcceptedMessages, InputCapabilities};

/// In a queue group another gateway may receive the reply, so entries can accumulate. Clearing them
/// causes at most one more reply.
const MAX_TOPICS: usize = 4096;

/// The number of replies that the input is expected to receive back, by the hash of their topic.
#[derive(Default)]
pub(super) struct OwnReplies(Mutex<HashMap<u64, u32>>);

impl OwnReplies {
    pub(crate) fn record_reply(&self, input: &InputCapabilities, topic: &str) {
        // An input that is bound to a consumer does not know what it subscribes to.
        let subscribes = input.filters.is_empty()
            || input
                .filters
                .iter()
                .any(|filter| input.topic_syntax.matches(filter, topic));
        if input.accepts != AcceptedMessages::Replies || !subscribes {
            return;
        }
        let mut expected = self.0.lock();
        if expected.len() >= MAX_TOPICS {
            expected.clear();
        }
        let key = expected.hasher().hash_one(topic);
        let count = expected.entry(key).or_default();
        *count = count.saturating_add(1);
    }

    /// Whether an event on `subject` is an expected reply, which is then no longer expected.
    pub(crate) fn take_expected_reply(&self, subject: &str) -> bool {
        let mut expected = self.0.lock();
        let key = expected.hasher().hash_one(subject);
        let count = expected.remove(&key);
        expected.extend(count.filter(|n| *n > 1).map(|n| (key, n - 1)));
        count.is_some()
    }
}
