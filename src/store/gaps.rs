//! Losses that are not yet reported to the destination.

use serde::{Deserialize, Serialize};

use super::generate_random_id;
use crate::model::{DropReason, Gap, Priority, RecordId, Timestamp};

#[derive(Debug, Clone, Serialize, Deserialize)]
struct PendingGap {
    /// Regenerated at every change, so that one id never has two contents, even after a crash.
    id: u64,
    reason: DropReason,
    count: Option<u64>,
    from: Timestamp,
    to: Timestamp,
    /// The gap may have been sent, so it must not change.
    is_frozen: bool,
}

/// At most two per reason: one that is frozen for sending, and one that accumulates later losses.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct PendingGaps(Vec<PendingGap>);

impl PendingGaps {
    /// A loss of unknown size gets its own gap, so that a known count is preserved.
    pub(super) fn add(
        &mut self,
        reason: DropReason,
        count: Option<u64>,
        (from, to): (Timestamp, Timestamp),
    ) {
        let unfrozen_gap = self.0.iter_mut().find(|gap| {
            !gap.is_frozen && gap.reason == reason && gap.count.is_some() == count.is_some()
        });
        let Some(gap) = unfrozen_gap else {
            return self.0.push(PendingGap {
                id: generate_random_id(),
                reason,
                count,
                from,
                to,
                is_frozen: false,
            });
        };
        gap.id = generate_random_id();
        gap.count = gap.count.zip(count).map(|(old, new)| old + new);
        gap.from = std::cmp::min_by_key(gap.from, from, |timestamp| timestamp.wall_ms);
        gap.to = std::cmp::max_by_key(gap.to, to, |timestamp| timestamp.wall_ms);
    }

    pub(super) fn merge(&mut self, newer: Self) {
        for gap in newer.0 {
            self.add(gap.reason, gap.count, (gap.from, gap.to));
        }
    }

    /// Freezes all gaps for sending, unless some are frozen already. Returns whether it froze any.
    pub(crate) fn freeze(&mut self) -> bool {
        let should_freeze = !self.0.is_empty() && !self.0.iter().any(|gap| gap.is_frozen);
        self.0
            .iter_mut()
            .for_each(|gap| gap.is_frozen |= should_freeze);
        should_freeze
    }

    pub(crate) fn list_frozen(&self) -> Vec<Gap> {
        let frozen_gaps = self.0.iter().filter(|gap| gap.is_frozen).map(|gap| Gap {
            id: RecordId {
                epoch: gap.id,
                priority: Priority::Normal,
                seq: 0,
                count: 1,
            },
            count: gap.count,
            from: gap.from,
            to: gap.to,
            reason: gap.reason,
        });
        frozen_gaps.collect()
    }

    /// Returns whether the gap `id` was pending.
    pub(crate) fn acknowledge(&mut self, id: RecordId) -> bool {
        self.0.extract_if(.., |gap| gap.id == id.epoch).count() > 0
    }
}
