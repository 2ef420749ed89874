//! Validates a notification message as a whole, and then yields its changes in parts.

use std::collections::VecDeque;

use opcua::types::{ObjectId, StatusCode};

use super::plan::PointCatalog;
use super::state::SubscriptionState;
use crate::connectors::opcua::error::DecodeError;
use crate::connectors::opcua::value_budget::ValueBudget;
use crate::connectors::opcua::wire::{Reader, Response};
use crate::points::{NotificationBatch, SourceSample};
use crate::util::clock;

pub(super) const MAX_BATCH_SAMPLE_COUNT: usize = 2500;
/// A batch ends once its strings and arrays take this much.
const MAX_BATCH_VALUE_BYTES: usize = 128 * 1024;
const DATA_CHANGE_TYPE: u32 = ObjectId::DataChangeNotification_Encoding_DefaultBinary as u32;
const STATUS_CHANGE_TYPE: u32 = ObjectId::StatusChangeNotification_Encoding_DefaultBinary as u32;
const OVERFLOW_CAUSE: &str =
    "the server's queue of changes was full; increase `queue_size` if the server allows it";

pub(super) struct Message {
    response: Response,
    pub subscription_id: u32,
    /// The messages that the server can send again. Empty in a republished message.
    pub available_sequences: Vec<u32>,
    /// Whether the server has further changes to send at once.
    pub has_more: bool,
    /// For a keep-alive, that of the next message.
    pub sequence: u32,
    pub publish_time_ms: i64,
    pub is_keep_alive: bool,
    /// `Some` if the server has ended the subscription, or moved it to another session.
    pub end_status: Option<StatusCode>,
    /// The offset in the body of each change that has not been taken.
    change_offsets: VecDeque<u32>,
}

impl Message {
    pub(super) fn from_publish(response: Response) -> Result<Self, DecodeError> {
        let mut reader = response.read_body();
        let subscription_id = reader.read_u32()?;
        let available_sequences = (0..reader.read_length()?).map(|_| reader.read_u32());
        let available_sequences = available_sequences.collect::<Result<_, _>>()?;
        let has_more = reader.read_u8()? != 0;
        let offset = response.read_body().0.len() - reader.0.len();
        Ok(Self {
            available_sequences,
            has_more,
            ..Self::parse(response, offset, subscription_id)?
        })
    }

    pub(super) fn from_republish(response: Response, id: u32) -> Result<Self, DecodeError> {
        Self::parse(response, 0, id)
    }

    /// The NotificationMessage starts at `offset` in the body.
    fn parse(response: Response, offset: usize, subscription_id: u32) -> Result<Self, DecodeError> {
        let mut reader = response.read_body();
        let body_bytes = reader.0.len();
        reader.read_slice(offset)?;
        let (sequence, publish_time_ms) = (reader.read_u32()?, reader.read_time_ms()?);
        let notification_count = reader.read_length()?;
        let (mut change_offsets, mut end_status) = (VecDeque::new(), None);
        for _ in 0..notification_count {
            match reader.read_extension_object()? {
                (DATA_CHANGE_TYPE, mut changes) => {
                    let end_offset = body_bytes - reader.0.len();
                    for _ in 0..changes.read_length()? {
                        change_offsets.push_back((end_offset - changes.0.len()) as u32);
                        changes.read_u32()?;
                        changes.read_data_value(&mut 0)?;
                    }
                    changes.skip_diagnostic_infos()?;
                    if !changes.0.is_empty() {
                        return Err(DecodeError("a notification is longer than its content"));
                    }
                }
                (STATUS_CHANGE_TYPE, mut change) => end_status = Some(change.read_status()?),
                _ => return Err(DecodeError("a notification has an unexpected type")),
            }
        }
        let publish_time_ms = publish_time_ms.or(response.time_ms);
        Ok(Self {
            response,
            subscription_id,
            available_sequences: Vec::new(),
            has_more: true,
            sequence,
            publish_time_ms: publish_time_ms.unwrap_or_else(|| clock::now().wall_ms),
            is_keep_alive: notification_count == 0,
            end_status,
            change_offsets,
        })
    }

    pub(super) fn has_changes(&self) -> bool {
        !self.change_offsets.is_empty()
    }

    /// Moves the next changes to `batch`.
    pub(super) fn take_changes(
        &mut self,
        catalog: &PointCatalog,
        state: &mut SubscriptionState,
        budget: &mut ValueBudget,
        batch: &mut NotificationBatch,
    ) -> Result<(), DecodeError> {
        let (body, mut total_bytes) = (self.response.read_body().0, 0);
        let change_count = self.change_offsets.len().min(MAX_BATCH_SAMPLE_COUNT);
        batch.samples.reserve_exact(change_count);
        while batch.samples.len() < MAX_BATCH_SAMPLE_COUNT
            && total_bytes < MAX_BATCH_VALUE_BYTES
            && let Some(offset) = self.change_offsets.pop_front()
        {
            let mut reader = Reader(&body[offset as usize..]);
            let handle = reader.read_u32()?;
            let Some(point) = catalog.find_point(handle) else {
                continue;
            };
            let (value, value_bytes) = budget.read_value(point, &mut reader)?;
            total_bytes += value_bytes;
            if (state.count_change(handle) || value.has_overflowed)
                && batch.gaps.iter().all(|gap| gap.0 != point.0)
            {
                batch.gaps.push((point.0, OVERFLOW_CAUSE.to_owned()));
            }
            batch.samples.push(SourceSample {
                device_index: point.0,
                point_index: point.1,
                time_ms: value.time_ms.unwrap_or(self.publish_time_ms),
                reading: value.reading,
            });
        }
        Ok(())
    }
}
