//! Creates subscriptions and their items, or takes over those of an earlier connection.

use std::time::Duration;

use opcua::types::{
    CreateMonitoredItemsRequest, CreateSubscriptionRequest, DeleteSubscriptionsRequest,
    MonitoredItemCreateRequest, MonitoringMode, MonitoringParameters, RepublishRequest, StatusCode,
    TimestampsToReturn, TransferSubscriptionsRequest,
};

use super::message::MAX_BATCH_SAMPLE_COUNT;
use super::plan::{PointCatalog, PointId, SubscriptionPlan};
use super::state::{ResumeState, SubscriptionState};
use crate::connectors::opcua::client::Client;
use crate::connectors::opcua::error::{ClientError, to_quality};
use crate::connectors::opcua::settings::ConnectionSettings;
use crate::connectors::opcua::wire::Response;
use crate::points::SourceSample;

/// The protocol requires a lifetime of at least three keep-alive periods.
const MIN_LIFETIME_COUNT: u32 = 3;
/// Some servers limit a message only by its number of changes. A number takes about 25 bytes.
const ASSUMED_CHANGE_BYTES: usize = 200;
const LOST_CAUSE: &str =
    "the server no longer has the subscription, as after its restart or after `session_timeout`";
const CLOSED_CAUSE: &str = "the input was stopped, as for a restart or a config change";
const UNQUEUED_CAUSE: &str = "the connection was interrupted, and the server queues no changes";

/// The requests that set up the subscriptions of one connection.
pub(super) struct Setup<'a> {
    pub client: &'a mut Client,
    pub settings: &'a ConnectionSettings,
    pub catalog: &'a PointCatalog,
}

impl Setup<'_> {
    /// Leaves `state` with one subscription for each of `plans`, of which the usable ones belong to
    /// the client's session.
    pub(super) async fn resume_subscriptions(
        &mut self,
        plans: &[SubscriptionPlan],
        state: &mut ResumeState,
        is_reactivated: bool,
    ) -> Result<(), ClientError> {
        // After a restart of the server, the same id can name another client's subscription.
        let start_time = self.client.start_time.clone();
        let can_transfer = start_time.is_some() && start_time == state.server_start_time;
        let namespaces = &self.client.namespaces;
        let digests = plans
            .iter()
            .map(|it| self.catalog.compute_digest(it, namespaces));
        let digests: Vec<_> = digests.collect();
        for (index, subscription) in state.subscriptions.iter_mut().enumerate() {
            let Some(id) = subscription.id else {
                continue;
            };
            let is_owned = match is_reactivated {
                true => self.has_subscription(id).await?,
                false => false,
            } || (can_transfer && self.transfer_subscription(id).await?);
            let is_unchanged = digests.get(index) == Some(&subscription.digest);
            if is_owned && is_unchanged && subscription.is_usable {
                if subscription.has_unqueued_items() {
                    subscription.gap = Some(UNQUEUED_CAUSE.into());
                }
                subscription.refreshed_handles.clear();
                subscription.needs_refresh |= subscription.next_sequence.is_none();
                continue;
            }
            if is_owned {
                self.delete_subscription(id).await?;
            }
            *subscription = SubscriptionState {
                gap: Some(LOST_CAUSE.into()),
                ..SubscriptionState::default()
            };
        }
        state.server_start_time = start_time;
        state
            .subscriptions
            .resize_with(plans.len(), Default::default);
        let was_closed = std::mem::take(&mut state.is_closed);
        for (subscription, digest) in state.subscriptions.iter_mut().zip(digests) {
            if was_closed {
                subscription.gap = Some(CLOSED_CAUSE.into());
            }
            subscription.digest = digest;
        }
        Ok(())
    }

    /// Asks for a message that cannot exist, which fails in one of two ways.
    async fn has_subscription(&mut self, id: u32) -> Result<bool, ClientError> {
        match request_republish(self.client, id, u32::MAX).await {
            Err(error) if !error.is_request_error() => Err(error),
            Err(ClientError::Status(status)) => Ok(![
                StatusCode::BadSubscriptionIdInvalid,
                StatusCode::BadNoSubscription,
            ]
            .contains(&status)),
            _ => Ok(true),
        }
    }

    async fn transfer_subscription(&mut self, id: u32) -> Result<bool, ClientError> {
        let request = TransferSubscriptionsRequest {
            request_header: self.client.channel.create_header(),
            subscription_ids: Some(vec![id]),
            send_initial_values: false,
        };
        match self.client.channel.call(&request).await {
            Ok(response) => {
                let mut reader = response.read_body();
                reader.read_result_count(1)?;
                Ok(reader.read_status()?.is_good())
            }
            Err(error) if error.is_request_error() => Ok(false),
            Err(error) => Err(error),
        }
    }

    async fn delete_subscription(&mut self, id: u32) -> Result<(), ClientError> {
        let request = DeleteSubscriptionsRequest {
            request_header: self.client.channel.create_header(),
            subscription_ids: Some(vec![id]),
        };
        match self.client.channel.call(&request).await {
            Err(error) if !error.is_request_error() => Err(error),
            _ => Ok(()),
        }
    }

    /// Adds a bad sample to `failures` for each point that the server refuses.
    pub(super) async fn create_subscription(
        &mut self,
        plan: &SubscriptionPlan,
        state: &mut SubscriptionState,
        failures: &mut Vec<SourceSample>,
    ) -> Result<(), ClientError> {
        let lifetime_count = self
            .settings
            .session_timeout
            .0
            .div_duration_f64(plan.publishing_interval);
        let change_count = self.settings.max_response.as_usize() / ASSUMED_CHANGE_BYTES;
        let request = CreateSubscriptionRequest {
            request_header: self.client.channel.create_header(),
            requested_publishing_interval: plan.publishing_interval.as_secs_f64() * 1000.0,
            requested_lifetime_count: MIN_LIFETIME_COUNT.max(lifetime_count as u32),
            // Each keep-alive confirms the unchanged points, as a poll would.
            requested_max_keep_alive_count: 1,
            max_notifications_per_publish: change_count.min(MAX_BATCH_SAMPLE_COUNT) as u32,
            publishing_enabled: true,
            priority: 0,
        };
        let response = self.client.channel.call(&request).await?;
        let mut reader = response.read_body();
        state.id = Some(reader.read_u32()?);
        let (interval_ms, _lifetime_count) = (reader.read_f64()?, reader.read_u32()?);
        state.keep_alive_ms = (interval_ms * f64::from(reader.read_u32()?)) as u32;
        state.next_sequence = Some(1);
        let points: Vec<_> = self.catalog.list_points(plan).collect();
        self.create_items(&points, state, failures).await?;
        state.is_usable = true;
        Ok(())
    }

    /// Replaces `failed_handles` with those of `points` that the server refuses.
    pub(super) async fn create_items(
        &mut self,
        mut points: &[(PointId, Duration)],
        state: &mut SubscriptionState,
        failures: &mut Vec<SourceSample>,
    ) -> Result<(), ClientError> {
        let mut failed_handles = Vec::new();
        while !points.is_empty() {
            let (batch, rest) = points.split_at(points.len().min(self.client.items_per_call.0));
            let request = CreateMonitoredItemsRequest {
                request_header: self.client.channel.create_header(),
                subscription_id: state.id.unwrap_or_default(),
                timestamps_to_return: TimestampsToReturn::Source,
                items_to_create: Some(batch.iter().map(|it| self.describe_item(*it)).collect()),
            };
            let response = match self.client.channel.call(&request).await {
                Err(error) if self.client.items_per_call.shrink(&error, batch.len()) => continue,
                result => result?,
            };
            let mut reader = response.read_body();
            reader.read_result_count(batch.len())?;
            let time_ms = self.client.channel.estimate_server_time_ms();
            for &(point, _) in batch {
                let status = reader.read_status()?;
                // The item's id and its revised sampling interval.
                reader.read_slice(12)?;
                let queue_size = reader.read_u32()?;
                reader.read_extension_object()?;
                if status.is_bad() {
                    failed_handles.push(self.catalog.get_handle(point));
                    failures.push(SourceSample {
                        device_index: point.0,
                        point_index: point.1,
                        time_ms,
                        reading: Err(to_quality(status)),
                    });
                } else {
                    state.min_queue_size =
                        Some(state.min_queue_size.unwrap_or(u32::MAX).min(queue_size));
                }
            }
            points = rest;
        }
        failed_handles.sort_unstable();
        state.failed_handles = failed_handles;
        Ok(())
    }

    fn describe_item(&self, (point, interval): (PointId, Duration)) -> MonitoredItemCreateRequest {
        let address = self.catalog.get_address(point);
        MonitoredItemCreateRequest {
            item_to_monitor: address.resolve(&self.client.namespaces).into(),
            monitoring_mode: MonitoringMode::Reporting,
            requested_parameters: MonitoringParameters {
                client_handle: self.catalog.get_handle(point),
                sampling_interval: interval.as_secs_f64() * 1000.0,
                queue_size: self.settings.queue_size.get(),
                discard_oldest: true,
                ..MonitoringParameters::default()
            },
        }
    }
}

pub(super) async fn request_republish(
    client: &mut Client,
    subscription_id: u32,
    sequence: u32,
) -> Result<Response, ClientError> {
    let request = RepublishRequest {
        request_header: client.channel.create_header(),
        subscription_id,
        retransmit_sequence_number: sequence,
    };
    client.channel.call(&request).await
}
