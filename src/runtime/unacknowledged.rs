//! Counts the records that are lost if a commit fails and their source cannot resend them.

use std::sync::Arc;

use super::slots::OutputSlot;
use crate::model::DropReason;
use crate::store::{Queue, Trial, TrialOutcome};

/// The record counts of a chunk whose source is not notified if its commit fails.
#[derive(Default)]
pub(super) struct UnacknowledgedCounts {
    pub by_output: Vec<(Arc<OutputSlot>, u64)>,
    pub on_rollback: Option<(Trial, Vec<(Queue, u64)>)>,
}

impl UnacknowledgedCounts {
    pub(crate) fn record_drops(&self, drop_reason: DropReason, detail: impl std::fmt::Display) {
        for (slot, count) in &self.by_output {
            slot.record_dropped_events(drop_reason, *count, &detail);
        }
        if let Some((trial, counts)) = &self.on_rollback {
            for (queue, count) in counts {
                trial.record_loss_on(TrialOutcome::RolledBack, queue, drop_reason, *count);
            }
        }
    }
}
