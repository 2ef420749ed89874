//! The limit on the total size of the results for one event.

use std::cell::Cell;

use crate::model::Event;
use crate::route::split::SplitError;

/// The bytes by which one template's result may exceed the incoming payload.
const MAX_GROWTH_BYTES: usize = 1 << 20;
/// All results for an event are in memory at once. Their total is limited to this multiple of one
/// template's limit.
const MAX_FULL_SIZE_RESULTS_PER_EVENT: usize = 4;

/// The bytes that templates may still produce for one event.
pub(in crate::route) struct RenderBudget {
    pub(super) max_result_bytes: usize,
    pub(super) remaining_bytes: Cell<usize>,
}

impl RenderBudget {
    pub(in crate::route) fn new(event: &Event) -> Self {
        let max_result_bytes = event.payload.len() + MAX_GROWTH_BYTES;
        Self {
            max_result_bytes,
            remaining_bytes: Cell::new(
                max_result_bytes.saturating_mul(MAX_FULL_SIZE_RESULTS_PER_EVENT),
            ),
        }
    }

    /// Counts `bytes` that a split has allocated outside a template.
    pub(in crate::route) fn consume(&self, bytes: usize) -> Result<(), SplitError> {
        let remaining_bytes = self.remaining_bytes.get().checked_sub(bytes);
        self.remaining_bytes
            .set(remaining_bytes.ok_or(SplitError::OverBudget)?);
        Ok(())
    }
}
