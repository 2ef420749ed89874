//! A thread-safe log of the messages that a subscriber has received.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use serde_json::Value;

use super::wait_for;

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct ReceivedMessage {
    pub topic: String,
    pub payload: Vec<u8>,
    /// NATS headers, or MQTT user properties and `Content-Type`.
    pub headers: Vec<(String, String)>,
    pub reply_to: Option<String>,
    pub retained: bool,
}

impl ReceivedMessage {
    #[track_caller]
    pub(crate) fn parse_json(&self) -> Value {
        serde_json::from_slice(&self.payload)
            .unwrap_or_else(|_| panic!("not JSON: {}", self.to_text()))
    }

    pub(crate) fn to_text(&self) -> String {
        String::from_utf8_lossy(&self.payload).into()
    }

    /// Returns the field `n` of a payload from `generate_payloads`.
    pub(crate) fn parse_number(&self) -> u64 {
        self.parse_json()["n"].as_u64().unwrap()
    }

    pub(crate) fn get_header(&self, name: &str) -> Option<&str> {
        self.headers
            .iter()
            .find_map(|(header_name, value)| (header_name == name).then_some(value.as_str()))
    }
}

#[derive(Clone, Default)]
pub(crate) struct MessageLog(Arc<Mutex<Vec<ReceivedMessage>>>);

impl MessageLog {
    pub(crate) fn push(&self, message: ReceivedMessage) {
        self.0.lock().unwrap().push(message);
    }

    pub(crate) fn to_vec(&self) -> Vec<ReceivedMessage> {
        self.0.lock().unwrap().clone()
    }

    /// Waits for at least `count` messages, and returns all.
    #[track_caller]
    pub(crate) fn wait_for_count(&self, count: usize) -> Vec<ReceivedMessage> {
        wait_for(&format!("{count} messages"), || {
            let messages = self.0.lock().unwrap();
            (messages.len() >= count).then(|| messages.clone())
        })
    }

    /// Waits for a message that satisfies `predicate`, and returns it.
    #[track_caller]
    pub(crate) fn wait_for_match(
        &self,
        predicate: impl Fn(&ReceivedMessage) -> bool,
    ) -> ReceivedMessage {
        wait_for("a matching message", || {
            self.0
                .lock()
                .unwrap()
                .iter()
                .find(|message| predicate(message))
                .cloned()
        })
    }

    /// Waits for the message with `last_number`, and returns all sequence numbers in order of first
    /// arrival, without duplicates.
    #[track_caller]
    pub(crate) fn wait_for_sequence(&self, last_number: u64) -> Vec<u64> {
        let (mut numbers, mut seen, mut read_count) = (Vec::new(), HashSet::new(), 0);
        wait_for(&format!("message {last_number}"), || {
            let messages = self.0.lock().unwrap();
            numbers.extend(
                messages[read_count..]
                    .iter()
                    .map(ReceivedMessage::parse_number)
                    .filter(|n| seen.insert(*n)),
            );
            read_count = messages.len();
            seen.contains(&last_number).then(|| numbers.clone())
        })
    }
}
