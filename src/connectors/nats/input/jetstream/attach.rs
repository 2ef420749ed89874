//! Finds the stream, and creates, updates or binds the consumer.

use std::collections::BTreeSet;

use async_nats::jetstream::consumer::Config;
use serde::Deserialize;
use serde_json::Value;

use super::position::{Position, is_same_time};
use super::{Consumer, Session, create_consumer_not_found_error};
use crate::connector::ConnectorError;
use crate::connectors::nats::api::{ApiError, ConsumerInfo};
use crate::connectors::nats::client::Client;

impl Session<'_> {
    /// Returns the consumer's state just before the first delivery to this connection.
    pub(crate) async fn attach(self) -> Result<ConsumerInfo, ConnectorError> {
        let Self {
            consumer, client, ..
        } = self;
        let stream = consumer.find_stream(client).await?;
        let Some(name) = consumer.get_name() else {
            return self.replace_private_consumer(&stream).await;
        };
        let is_bound = consumer.settings.consumer.is_some();
        if self.lock_position().stream != stream {
            *self.lock_position() = Position::default();
        }
        let info = match client.fetch_consumer_info(&stream, name).await? {
            Some(existing) if is_bound => existing,
            None if is_bound => return Err(create_consumer_not_found_error(&stream, name)),
            Some(existing) => self.update_durable(existing).await?,
            None => self.create_durable(&stream, name).await?,
        };
        self.reconcile_position(&info).await?;
        self.recover_pending(info).await
    }

    async fn update_durable(self, existing: ConsumerInfo) -> Result<ConsumerInfo, ConnectorError> {
        let (stream, name) = (&existing.stream_name, &existing.name);
        let mut config = existing.config.clone();
        self.apply_settings(&mut config, stream, name).await?;
        if config == existing.config {
            return Ok(existing);
        }
        let updating = self
            .client
            .put_consumer(stream, &config, &existing.raw_config);
        match updating.await {
            // Server 2.9 has no error code for a field that cannot be updated.
            Err(ApiError::Rejected { source, .. }) if source.to_string().contains("update") => {
                Err(ConnectorError::refused(format!(
                    "JetStream rejected the update: {source}; `{name}` exists with other settings, so match them, delete it, or choose another `client_name`"
                )))
            }
            result => Ok(result?),
        }
    }

    async fn create_durable(
        self,
        stream: &str,
        name: &str,
    ) -> Result<ConsumerInfo, ConnectorError> {
        let stream = self.verify_stream(stream).await?;
        self.report_lost_interest(&stream);
        let saved_config = self.lock_position().consumer_config.clone();
        let (config, raw_config) = match Config::deserialize(&saved_config) {
            Ok(config) if self.consumer.is_compatible(&config) => (config, saved_config),
            _ => (self.consumer.build_default_config(), Value::Null),
        };
        let info = self
            .create_consumer(&stream, name, config, &raw_config)
            .await?;
        self.lock_position().record_consumer(&info);
        Ok(info)
    }

    /// Checks the position against a named consumer that may have changed since the last run.
    async fn reconcile_position(self, info: &ConsumerInfo) -> Result<(), ConnectorError> {
        let is_same_consumer = || is_same_time(&self.lock_position().consumer_id, info.created);
        // A server that crashed can have lost messages, and give their numbers to new ones.
        let is_behind = self.lock_position().get_max_seq() > info.delivered.stream_sequence;
        if !is_same_consumer() || is_behind || info.num_ack_pending > 0 {
            let stream = self.verify_stream(&info.stream_name).await?;
            if !is_same_consumer() {
                let old = self.lock_position().clone();
                if !old.consumer_id.is_empty() && !old.has_other_readers {
                    // Someone else recreated the consumer, possibly past uncommitted messages.
                    self.fetch_range(info, old.get_resume_seq()..=info.get_ack_floor())
                        .await?;
                }
                // If it starts before the position instead, that is a deliberate replay.
                *self.lock_position() = Position::at_start_of(&stream);
            }
        }
        self.lock_position().record_consumer(info);
        Ok(())
    }
}

impl Consumer {
    /// Checks that the stream and any bound consumer exist, and creates nothing.
    pub(crate) async fn check_existence(&self, client: &Client) -> Result<(), ConnectorError> {
        let stream = self.find_stream(client).await?;
        match &self.settings.consumer {
            Some(name) => fetch_bound_consumer(client, &stream, name).await.map(drop),
            None => Ok(client.fetch_stream_info(&stream).await.map(drop)?),
        }
    }

    async fn find_stream(&self, client: &Client) -> Result<String, ConnectorError> {
        if let Some(stream) = &self.settings.stream {
            return Ok(stream.clone());
        }
        let mut streams = BTreeSet::new();
        for subject in &self.subjects {
            let found = client.list_streams_by_subject(subject).await?;
            if found.is_empty() {
                return Err(ConnectorError::refused(format!(
                    "stream not found: none holds the subject `{subject}`; create one first"
                )));
            }
            streams.extend(found);
        }
        let streams = Vec::from_iter(streams);
        match &streams[..] {
            [stream] => Ok(stream.clone()),
            _ => Err(ConnectorError::refused(format!(
                "the subjects belong to several streams (`{}`), and an input reads one; give each an input with its name in `jetstream.stream`",
                streams.join("`, `")
            ))),
        }
    }
}

async fn fetch_bound_consumer(
    client: &Client,
    stream: &str,
    name: &str,
) -> Result<ConsumerInfo, ConnectorError> {
    let info = client.fetch_consumer_info(stream, name).await?;
    info.ok_or_else(|| create_consumer_not_found_error(stream, name))
}
