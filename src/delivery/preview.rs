//! What the delivery engine and an output make of a message, computed without I/O.

use std::sync::Arc;

use bytestring::ByteString;
use tokio::sync::watch;

use super::source::prepare_record;
use super::{UplinkSettings, get_topic};
use crate::connector::{ConfigSnapshot, InvalidRecordError, Output, WireMessage};
use crate::model::{Message, Record, RecordId, Timestamp};

pub(crate) struct DeliveryPreview {
    /// For a message in a batch: its line, with the batch's `retain` and `request`.
    pub wire: WireMessage,
    /// The topic on which the destination receives the batch, if the message is in one.
    pub batch_topic: Option<ByteString>,
}

pub(crate) fn preview_delivery(
    output: &dyn Output,
    settings: &UplinkSettings,
    gateway_id: &str,
    create_snapshot: impl FnOnce() -> ConfigSnapshot,
    message: Message,
    timestamp: Timestamp,
    has_embedded_timestamp: bool,
) -> Result<DeliveryPreview, InvalidRecordError> {
    let mut record = Record {
        id: RecordId {
            epoch: 0,
            priority: message.priority,
            seq: 0,
            count: 1,
        },
        timestamp,
        has_embedded_timestamp,
        message,
    };
    prepare_record(&mut record, !settings.headers);
    if let Some(format) = output.get_line_format() {
        let (_, config_snapshot) = watch::channel(Arc::new(create_snapshot()));
        let (mut encoder, mut line) = (format.create_encoder(config_snapshot, None), Vec::new());
        encoder.write_line(&record, &mut line)?;
        line.pop();
        record.message.payload = line.into();
    }
    let has_batch_topic = !record.message.retain && output.get_line_format().is_none();
    // A retained message is sent on its own topic.
    let Some(batch) = settings.batch.as_ref().filter(|_| has_batch_topic) else {
        return Ok(DeliveryPreview {
            wire: output.prepare_message(record)?,
            batch_topic: None,
        });
    };
    let empty_batch = Message::new(get_topic(&batch.topic, gateway_id, "batch"), "");
    let line = std::mem::replace(&mut record.message, empty_batch);
    let batch_wire = output.prepare_message(record)?;
    Ok(DeliveryPreview {
        batch_topic: Some(batch_wire.message.topic.clone()),
        wire: WireMessage {
            message: line,
            id_header: None,
            ..batch_wire
        },
    })
}
