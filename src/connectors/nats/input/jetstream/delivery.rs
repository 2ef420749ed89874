//! What is kept of a delivered message until it is acknowledged.

use std::ops::RangeInclusive;

use bytestring::ByteString;

use super::position::{MessageInfo, Position};

#[derive(Clone)]
pub(super) struct Delivery {
    pub ack_subject: ByteString,
    pub message: MessageInfo,
    /// The stream sequences just before the message that the consumer's filter excludes.
    pub skipped: RangeInclusive<u64>,
    /// An earlier delivery of the message was stored, so this one is not.
    pub is_duplicate: bool,
    /// A route failed, and the server is to deliver the message again.
    pub retry: bool,
}

impl Delivery {
    pub(crate) fn is_stored(&self) -> bool {
        !self.is_duplicate && !self.retry
    }
}

/// Adds a committed batch to `position`. Removes from `batch` each duplicate of a message that is
/// to be retried, because its acknowledgement would cancel the retry.
pub(crate) fn record_commit(position: &mut Position, batch: &mut Vec<Delivery>) {
    for delivery in batch.iter() {
        position.commit_range(delivery.skipped.clone());
        if delivery.is_stored() {
            position.commit_message(delivery.message);
        }
    }
    batch.retain(|it| !it.is_duplicate || position.is_committed(it.message.seq));
}
