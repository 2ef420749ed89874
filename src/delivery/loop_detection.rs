//! Loop detection: a message that the gateway published is not forwarded again when an input
//! receives it. Such a message is called an echo.
//!
//! MQTT 3.1.1 has no headers in which to mark a message, so an echo is identified by its topic and
//! payload. Each sent message matches one received message. An uncertain match is discarded,
//! because a missed echo only causes a duplicate, while a false match loses a message.

mod cycles;
mod expected;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::connector::{InputCapabilities, OutputCapabilities, Ticket};
use crate::model::topic::TopicSyntax;
use crate::model::{Event, Message};
use cycles::{CycleDetector, have_common_server, may_be_same_server};
use expected::{ExpectedEchoes, compute_fingerprint};

/// Inputs and outputs are identified by their indexes in the slices passed to
/// [`LoopDetector::new`].
#[derive(Default)]
pub(crate) struct LoopDetector {
    detector: Arc<CycleDetector>,
    /// This field and the next cover every possible cycle. `detector` determines which ones exist.
    by_input: Vec<Option<Arc<Mutex<ExpectedEchoes>>>>,
    by_output: Vec<Vec<Arc<EchoReceiver>>>,
}

/// An input that may receive what one output sends.
struct EchoReceiver {
    input: usize,
    output: usize,
    detector: Arc<CycleDetector>,
    topic_syntax: TopicSyntax,
    filters: Vec<String>,
    expected: Arc<Mutex<ExpectedEchoes>>,
}

impl LoopDetector {
    /// `edges` holds each pair of an input and an output that a chain of routes joins.
    pub(crate) fn new(
        inputs: &[InputCapabilities],
        outputs: &[OutputCapabilities],
        edges: &[(usize, usize)],
    ) -> Self {
        let mut loop_detector = Self {
            detector: Arc::new(CycleDetector {
                input_endpoints: inputs.iter().map(|it| it.endpoints.clone()).collect(),
                output_endpoints: outputs.iter().map(|it| it.endpoints.clone()).collect(),
                edges: edges.to_vec(),
                ..CycleDetector::default()
            }),
            by_input: vec![None; inputs.len()],
            by_output: vec![Vec::new(); outputs.len()],
        };
        for (input, output) in loop_detector.detector.find_possible_cycles().returns {
            let expected = loop_detector.by_input[input]
                .get_or_insert_with(|| Arc::new(Mutex::new(ExpectedEchoes::new())));
            loop_detector.by_output[output].push(Arc::new(EchoReceiver {
                input,
                output,
                detector: loop_detector.detector.clone(),
                topic_syntax: inputs[input].topic_syntax,
                filters: inputs[input].filters.clone(),
                expected: expected.clone(),
            }));
        }
        loop_detector
    }

    /// Returns a tracker for the messages of `output`, if an input may receive them.
    pub(crate) fn create_tracker(&self, output: usize) -> Option<EchoTracker> {
        let receivers = self
            .by_output
            .get(output)
            .filter(|receivers| !receivers.is_empty())?;
        Some(EchoTracker {
            receivers: receivers.clone(),
            unacknowledged: HashMap::new(),
        })
    }

    /// Whether the gateway published this event. It is true once for each publish.
    pub(crate) fn is_echo(&self, input: usize, event: &Event) -> bool {
        let Some(Some(expected)) = self.by_input.get(input) else {
            return false;
        };
        if !self
            .detector
            .inspect_cycles(|cycles| cycles.inputs.contains(&input))
        {
            return false;
        }
        let received = compute_fingerprint(&event.subject, &event.payload);
        expected.lock().match_echo(received)
    }

    /// Whether an echo on `input` must be kept from `output`.
    pub(crate) fn is_cyclic(&self, input: usize, output: usize) -> bool {
        self.detector
            .inspect_cycles(|cycles| cycles.routes.contains(&(input, output)))
    }

    /// Returns the maximum memory in bytes for `input`, with any routes.
    pub(crate) fn get_memory_bytes(
        input: &InputCapabilities,
        mut outputs: impl Iterator<Item = OutputCapabilities>,
    ) -> usize {
        let may_loop = outputs.any(|output| {
            have_common_server(&output.endpoints, &input.endpoints, may_be_same_server)
        });
        usize::from(may_loop) * ExpectedEchoes::MEMORY_BYTES
    }
}

impl EchoReceiver {
    /// Returns the fingerprint of the echo of `message`, if the input subscribes to it.
    fn get_echo_fingerprint(&self, message: &Message) -> Option<u64> {
        let pair = (self.input, self.output);
        if !self
            .detector
            .inspect_cycles(|cycles| cycles.returns.contains(&pair))
        {
            return None;
        }
        let subject = self.topic_syntax.sanitize_topic(&message.topic);
        let is_subscribed = self
            .filters
            .iter()
            .any(|filter| self.topic_syntax.matches(filter, &subject));
        is_subscribed.then(|| compute_fingerprint(&subject, &message.payload))
    }
}

/// Tells the inputs on a cycle which echoes to expect from one output.
pub(crate) struct EchoTracker {
    receivers: Vec<Arc<EchoReceiver>>,
    unacknowledged: HashMap<Ticket, Message>,
}

impl EchoTracker {
    /// Whether the output should pause for an input that lags behind its echoes.
    pub(crate) fn is_input_lagging(&self) -> bool {
        self.receivers
            .iter()
            .any(|receiver| receiver.expected.lock().is_catching_up())
    }

    pub(crate) fn record_send(&mut self, ticket: Ticket, message: &Message) {
        for receiver in &self.receivers {
            let Some(echo) = receiver.get_echo_fingerprint(message) else {
                continue;
            };
            if receiver.expected.lock().add(echo) {
                self.unacknowledged.insert(ticket, message.clone());
            }
        }
    }

    pub(crate) fn record_response(&mut self, ticket: Ticket, is_delivered: bool) {
        if let Some(message) = self
            .unacknowledged
            .remove(&ticket)
            .filter(|_| !is_delivered)
        {
            self.remove_expected_echo(&message);
        }
    }

    fn remove_expected_echo(&self, message: &Message) {
        for receiver in &self.receivers {
            if let Some(echo) = receiver.get_echo_fingerprint(message) {
                receiver.expected.lock().remove(echo);
            }
        }
    }
}

/// An unacknowledged message may not have been sent, and the next connection resends it.
impl Drop for EchoTracker {
    fn drop(&mut self) {
        self.unacknowledged
            .values()
            .for_each(|message| self.remove_expected_echo(message));
    }
}

#[cfg(test)]
mod tests;
