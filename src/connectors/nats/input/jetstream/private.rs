//! The consumer of an input that names none.
//!
//! Each connection replaces it with one that starts at the position, so no delivery of an earlier
//! connection has to be recovered. Two names alternate, which lets the old consumer be found
//! after a crash and lets both exist at once.

use std::time::Duration;

use async_nats::jetstream::consumer::AckPolicy;
use async_nats::jetstream::stream::RetentionPolicy;
use serde_json::Value;

use super::Session;
use super::position::Position;
use crate::connector::ConnectorError;
use crate::connectors::nats::api::{ConsumerInfo, StreamInfo};

/// How long the server keeps the consumer of a gateway that does not reconnect.
const INACTIVE_THRESHOLD: Duration = Duration::from_hours(30 * 24);
/// A work queue keeps its messages without a consumer, and an unused one blocks its subjects.
const WORK_QUEUE_INACTIVE_THRESHOLD: Duration = Duration::from_mins(2);

impl Session<'_> {
    pub(crate) async fn replace_private_consumer(
        self,
        stream_name: &str,
    ) -> Result<ConsumerInfo, ConnectorError> {
        let stream = self.verify_stream(stream_name).await?;
        let prefix = format!("tagferry-{}-{}", self.instance, self.consumer.key);
        let names = ["a", "b"].map(|suffix| format!("{prefix}-{suffix}"));
        let mut old_names = Vec::new();
        for name in &names {
            if let Some(old) = self.client.fetch_consumer_info(stream_name, name).await? {
                self.recover_progress(&stream, &old).await?;
                old_names.push(name);
            }
        }
        if old_names.is_empty() {
            self.report_lost_interest(&stream);
        }

        // An interest stream discards a message as soon as no consumer needs it, so one old
        // consumer stays until the new one exists. A work queue allows only one at a time.
        let is_interest = stream.config.retention == RetentionPolicy::Interest;
        let name = &names[usize::from(old_names.last() == Some(&&names[0]))];
        let retained_name = old_names.pop_if(|_| is_interest);
        for old_name in old_names {
            self.client.delete_consumer(stream_name, old_name).await?;
        }
        let mut config = self.consumer.build_default_config();
        config.inactive_threshold = match stream.config.retention {
            RetentionPolicy::WorkQueue => WORK_QUEUE_INACTIVE_THRESHOLD,
            _ => INACTIVE_THRESHOLD,
        };
        let info = self
            .create_consumer(&stream, name, config, &Value::Null)
            .await?;
        self.lock_position().consumer_id = prefix;
        if let Some(old_name) = retained_name {
            self.client.delete_consumer(stream_name, old_name).await?;
        }
        let mut state = self.consumer.state.lock();
        state.is_needed_after_stop = is_interest;
        state.has_parse_error = false;
        Ok(info)
    }

    /// After a crash, `old` knows of commits that the saved position does not.
    async fn recover_progress(
        self,
        stream: &StreamInfo,
        old: &ConsumerInfo,
    ) -> Result<(), ConnectorError> {
        {
            let mut position = self.lock_position();
            if !position.is_known() {
                *position = Position::at_start_of(stream);
                position.consumer_id.clone_from(&old.name);
                position.raise_floor(old.get_ack_floor());
            } else if position.consumer_id.is_empty() {
                // `verify_stream` found that the sequence numbers which `old` acknowledged repeat.
                return Ok(());
            } else if old.config.ack_policy != AckPolicy::None {
                position.raise_floor(old.get_ack_floor());
            }
        }
        if self.consumer.state.lock().has_parse_error {
            self.fetch_range(old, 1..=old.delivered.stream_sequence)
                .await?;
        }
        Ok(())
    }

    /// Call at a stop, once the position is saved. The input may never run again.
    pub(crate) async fn release_private_consumer(
        self,
        info: &ConsumerInfo,
    ) -> Result<(), ConnectorError> {
        if self.consumer.state.lock().is_needed_after_stop {
            return Ok(());
        }
        // The response could wait behind a backlog of deliveries, and would delay the stop.
        let call = format!("CONSUMER.DELETE.{}.{}", info.stream_name, info.name);
        let (subject, inbox) = (
            self.client.format_api_subject(&call),
            self.client.create_inbox(),
        );
        self.client.send(subject, Some(inbox), "").await
    }
}
