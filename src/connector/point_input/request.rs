//! Lets another component submit a write to a point input.

use tokio::sync::oneshot;

use crate::connector::{DirectMessage, Responder};
use crate::model::{Message, WriteOrigin};
use crate::points::{WriteRequest, WriteResult};

impl DirectMessage {
    /// Returns the message to post to the input, and the receiver of the command's result.
    pub fn from_write_request(
        request: &WriteRequest,
        origin: WriteOrigin,
    ) -> (Self, oneshot::Receiver<WriteResult>) {
        let (sender, receiver) = oneshot::channel();
        let responder = Responder::new(|reply| {
            if let Ok(result) = serde_json::from_slice(&reply) {
                let _ = sender.send(result);
            }
        });
        let direct_message = Self {
            responder: Some(responder),
            origin: Some(Box::new(origin)),
            ..Self::new(Message::new("", serde_json::json!(request).to_string()))
        };
        (direct_message, receiver)
    }
}
