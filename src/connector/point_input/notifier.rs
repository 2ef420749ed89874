//! Turns the notifications of subscribed devices into events, and tracks their commit.

use std::time::{Duration, Instant};

use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;

use crate::connector::{Backpressure, InputContext};
use crate::model::{DropReason, Event};
use crate::points::{DeviceTable, NotificationBatch, PollActivity};
use crate::store::CommitError;

/// The source of the alarm for a clock offset. A device's name cannot have a `/`.
const CLOCK_COMPONENT: &str = "clock/offset";

/// One batch is in progress at a time. Commands and polls continue while it waits for the queue.
#[derive(Default)]
pub(super) struct Notifier {
    commit: Option<LocalBoxFuture<'static, Result<(), CommitError>>>,
    /// The offset that the alarm reports.
    clock_offset_ms: i64,
}

impl Notifier {
    pub(super) fn is_committing(&self) -> bool {
        self.commit.is_some()
    }

    /// Never completes while no batch is in progress. It is cancellation-safe.
    pub(super) async fn wait_for_commit(&mut self) -> Result<(), CommitError> {
        let Some(commit) = &mut self.commit else {
            return std::future::pending().await;
        };
        let result = commit.await;
        self.commit = None;
        result
    }

    /// An `offset_ms` of zero clears the alarm.
    pub(super) fn report_clock_offset(&mut self, offset_ms: i64, context: &InputContext) {
        if std::mem::replace(&mut self.clock_offset_ms, offset_ms) == offset_ms {
            return;
        }
        let message = (offset_ms != 0).then(|| {
            let duration = Duration::from_millis(offset_ms.unsigned_abs());
            let direction = if offset_ms > 0 { "ahead of" } else { "behind" };
            format!(
                "the source's clock is {} {direction} the gateway's, so its timestamps are \
                 corrected by that; set the clock that is wrong",
                humantime::format_duration(duration)
            )
        });
        (context.reporter).set_component_alarm(CLOCK_COMPONENT, message);
    }

    pub(super) fn submit_batch<P>(
        &mut self,
        mut batch: NotificationBatch,
        table: &DeviceTable<P>,
        context: &InputContext,
    ) {
        self.report_clock_offset(batch.source_clock.offset_ms(), context);
        batch.correct_times();
        let (devices, mut events) = (table.devices(), Vec::new());
        for (device_index, reason) in &batch.gaps {
            let device = &devices[*device_index];
            device.publish_gap(reason, &mut events);
            let detail = format_args!("device `{}` has a gap: {reason}", device.name());
            context
                .reporter
                .record_dropped_events(DropReason::SourceGap, 1, detail);
        }
        batch.drain_groups(|samples| {
            devices[samples[0].device_index].publish_samples(samples, &mut events);
        });
        if let Some(cycle_end) = &batch.cycle_end {
            for points in cycle_end.point_ranges.iter() {
                devices[points.device_index].finish_cycle(points, cycle_end, &mut events);
            }
        }
        table.record_activity(PollActivity {
            completed_at: Instant::now(),
            duration: Duration::ZERO,
        });
        self.commit = Some(commit_events(events, context));
    }
}

fn commit_events(
    events: Vec<Event>,
    context: &InputContext,
) -> LocalBoxFuture<'static, Result<(), CommitError>> {
    let sink = context.sink.clone();
    async move {
        if events.is_empty() {
            return Ok(());
        }
        let result = sink.send(events, Backpressure::WaitForCapacity).await;
        result.commit.await
    }
    .boxed_local()
}
