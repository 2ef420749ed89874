//! What the gateway would do with an event, in terms of what its peers would receive.

use bytestring::ByteString;

use crate::config::ValidatedConfig;
use crate::connector::{AcceptedMessages, WireMessage};
use crate::delivery::preview_delivery;
use crate::model::{Message, Timestamp};

#[derive(Debug)]
pub(crate) enum Effect {
    Sent(SentMessage),
    /// The result of an isolated route that has no destination.
    Passed(Message),
    /// The event was added to a window.
    Aggregated,
    /// The event became a dead letter. `origin` is the route that failed, or the input that
    /// rejected the event.
    Failed {
        origin: String,
        reason: String,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Serialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MessageKind {
    Output,
    /// To the subscribers of a listener.
    Publish,
    Command,
    Reply,
}

#[derive(Debug)]
pub(crate) struct SentMessage {
    /// The name of an output, or of the input that sends or executes the message.
    pub destination: String,
    pub kind: MessageKind,
    /// With `error`, the message as it was queued.
    pub wire: WireMessage,
    /// The topic of the batch that contains the message.
    pub batch_topic: Option<ByteString>,
    /// The topic on which the result of a command is sent.
    pub reply_to: Option<ByteString>,
    /// Why the output can never send it, so that it becomes a dead letter.
    pub error: Option<String>,
}

impl SentMessage {
    pub(super) fn new(destination: &str, kind: MessageKind, message: Message) -> Self {
        Self {
            destination: destination.to_owned(),
            kind,
            wire: message.into(),
            batch_topic: None,
            reply_to: None,
            error: None,
        }
    }

    pub(super) fn for_output(
        config: &ValidatedConfig,
        output: usize,
        message: Message,
        timestamp: Timestamp,
        has_embedded_timestamp: bool,
    ) -> Self {
        let output = &config.outputs[output];
        let mut sent = Self::new(&output.name, MessageKind::Output, message.clone());
        match preview_delivery(
            &*output.connector,
            &output.settings.1,
            &config.gateway.id,
            || config.create_snapshot(),
            message,
            timestamp,
            has_embedded_timestamp,
        ) {
            Ok(preview) => (sent.wire, sent.batch_topic) = (preview.wire, preview.batch_topic),
            Err(error) => sent.error = Some(error.to_string()),
        }
        sent
    }

    pub(super) fn for_input(config: &ValidatedConfig, input: usize, message: Message) -> Self {
        let source = &config.topology.inputs[input];
        let kind = match source.capabilities.accepts {
            AcceptedMessages::Commands => MessageKind::Command,
            AcceptedMessages::Messages | AcceptedMessages::Replies => MessageKind::Publish,
        };
        let retain = message.retain;
        let mut sent = Self::new(&source.name, kind, message);
        sent.wire.retain = retain;
        sent
    }
}
