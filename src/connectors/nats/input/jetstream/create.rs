//! Checks the position against its stream, and creates a consumer at that position.

use async_nats::jetstream::consumer::Config;
use async_nats::jetstream::stream::RetentionPolicy;
use serde_json::{Value, json};
use tracing::debug;

use super::Session;
use super::config::choose_deliver_policy;
use super::position::{Position, format_time, is_same_time};
use crate::connector::ConnectorError;
use crate::connectors::nats::api::{ConsumerInfo, StreamInfo};
use crate::model::DropReason;

/// The largest committed message that is downloaded again to identify its stream.
const MAX_REFERENCE_BYTES: usize = 16 * 1024;

impl Session<'_> {
    /// Creates a consumer at the position, or according to `deliver_policy` if that is unknown.
    pub(super) async fn create_consumer(
        self,
        stream: &StreamInfo,
        name: &str,
        mut config: Config,
        raw_config: &Value,
    ) -> Result<ConsumerInfo, ConnectorError> {
        self.apply_settings(&mut config, &stream.config.name, name)
            .await?;
        let policy = self.consumer.settings.deliver_policy;
        config.deliver_policy = choose_deliver_policy(stream, &self.lock_position(), policy);
        let info = self
            .client
            .put_consumer(&stream.config.name, &config, raw_config)
            .await?;
        let mut position = self.lock_position();
        if !position.is_known() {
            *position = Position::at_start_of(stream);
        }
        position.raise_floor(info.get_ack_floor());
        Ok(info)
    }

    /// Moves the position to the start of the stream if it refers to an earlier stream.
    pub(crate) async fn verify_stream(self, name: &str) -> Result<StreamInfo, ConnectorError> {
        let stream = self.client.fetch_stream_info(name).await?;
        let position = self.lock_position().clone();
        if !position.is_known() {
            return Ok(stream);
        }
        if self.is_same_stream(&stream, &position).await? {
            self.lock_position().stream_created = format_time(stream.created);
        } else {
            debug!(
                stream = name,
                "discarding the position of an earlier stream"
            );
            *self.lock_position() = Position::at_start_of(&stream);
        }
        Ok(stream)
    }

    /// The creation time alone is not enough. It changes when an older server restarts and then
    /// updates the stream, and it stays when a server crash makes sequence numbers repeat.
    async fn is_same_stream(
        self,
        stream: &StreamInfo,
        position: &Position,
    ) -> Result<bool, ConnectorError> {
        if position.stream != stream.config.name
            || position.get_max_seq() > stream.state.last_sequence
        {
            return Ok(false);
        }
        if let Some(newest) = position.newest
            && newest.byte_count <= MAX_REFERENCE_BYTES
        {
            let query = json!({ "seq": newest.seq });
            let stored = self
                .client
                .fetch_message(&position.stream, query, newest.byte_count);
            if let Some(stored) = stored.await? {
                return Ok(stored.timestamp == newest.timestamp);
            }
        }
        Ok(is_same_time(&position.stream_created, stream.created))
    }

    /// Call when the input's consumer does not exist.
    pub(crate) fn report_lost_interest(self, stream: &StreamInfo) {
        let position = self.lock_position();
        if stream.config.retention == RetentionPolicy::Interest
            && position.is_known()
            && position.get_resume_seq() < stream.state.first_sequence
        {
            let detail = format_args!(
                "the interest stream `{}` had no consumer for this input, and discarded an unknown number of its messages",
                stream.config.name
            );
            self.reporter
                .record_dropped_events(DropReason::Expired, 0, detail);
        }
    }
}
