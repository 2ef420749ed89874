//! The store's state for a config trial: which records depend on its outcome, and that outcome.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::queue::Queue;
use crate::model::DropReason;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TrialOutcome {
    Confirmed,
    RolledBack,
}

/// Which of the two configs of a trial produce a record.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TrialScope {
    /// Queued now, and removed by a rollback if it is still undelivered.
    NewOnly,
    /// Queued by a rollback.
    OldOnly,
    /// Queued now. A rollback keeps it in order with the `OldOnly` records, unless it has been sent.
    Both,
}

/// The header of a rollback log entry.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct RollbackEntryHeader {
    /// Identifies the routes on trial. `None` for rows that arrived during a replay.
    pub routing_digest: Option<u64>,
    /// The records that the routes on trial appended to the queue in the same commit.
    pub replaced_seqs: Range<u64>,
    /// For each row that both configs produce, in order: its index, and its offset in
    /// `replaced_seqs`.
    pub common_rows: Vec<(u32, u32)>,
}

#[derive(Clone)]
pub struct Trial(Arc<Shared>);

struct Shared {
    routing_digest: u64,
    log: Queue,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    outcome: Option<TrialOutcome>,
    /// At most one entry per outcome, queue and reason.
    deferred_losses: Vec<(TrialOutcome, Queue, DropReason, u64)>,
}

impl Trial {
    pub(super) fn new(routing_digest: u64, log: Queue) -> Self {
        Self(Arc::new(Shared {
            routing_digest,
            log,
            state: Mutex::default(),
        }))
    }

    pub(crate) fn get_outcome(&self) -> Option<TrialOutcome> {
        self.0.state.lock().outcome
    }

    /// The queue that holds the old routes' records. Appends must respect its capacity.
    pub(crate) fn get_log(&self) -> &Queue {
        &self.0.log
    }

    /// Records a loss in `queue` once the trial has ended, and only if it ends with `outcome`.
    pub(crate) fn record_loss_on(
        &self,
        outcome: TrialOutcome,
        queue: &Queue,
        reason: DropReason,
        count: u64,
    ) {
        let mut state = self.0.state.lock();
        let existing_loss = state.deferred_losses.iter_mut().find(|drop_reason| {
            (drop_reason.0, &drop_reason.1, drop_reason.2) == (outcome, queue, reason)
        });
        match existing_loss {
            Some((.., total)) => *total += count,
            None => state
                .deferred_losses
                .push((outcome, queue.clone(), reason, count)),
        }
        state.flush_losses();
    }

    pub(super) fn get_routing_digest(&self) -> u64 {
        self.0.routing_digest
    }

    pub(super) fn set_outcome(&self, outcome: TrialOutcome) {
        let mut state = self.0.state.lock();
        state.outcome = Some(outcome);
        state.flush_losses();
    }
}

impl State {
    fn flush_losses(&mut self) {
        let Some(actual) = self.outcome else { return };
        for (outcome, queue, reason, count) in self.deferred_losses.drain(..) {
            if outcome == actual {
                queue.record_loss(reason, count);
            }
        }
    }
}
