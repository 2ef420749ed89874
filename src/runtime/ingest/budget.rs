//! The memory budget for appends that are not yet committed.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// The bytes that an append uses in addition to its records.
const APPEND_OVERHEAD_BYTES: usize = 256;

/// Reserved bytes, which return to the budget when it is dropped after the commit.
pub(crate) struct Permit {
    _bytes: OwnedSemaphorePermit,
}

#[derive(Clone)]
pub(super) struct IngestBudget {
    semaphore: Arc<Semaphore>,
    total_bytes: usize,
}

impl IngestBudget {
    pub(super) fn new(bytes: usize) -> Self {
        let bytes = bytes.clamp(1, Semaphore::MAX_PERMITS.min(u32::MAX as usize));
        Self {
            semaphore: Arc::new(Semaphore::new(bytes)),
            total_bytes: bytes,
        }
    }

    /// Waits in FIFO order. A request for more than the whole budget reserves the whole budget.
    pub(crate) async fn acquire(&self, bytes: usize) -> Permit {
        let permit = self
            .semaphore
            .clone()
            .acquire_many_owned(self.compute_permit_count(bytes));
        Permit {
            _bytes: permit.await.expect("the semaphore is never closed"),
        }
    }

    fn compute_permit_count(&self, bytes: usize) -> u32 {
        bytes
            .saturating_add(APPEND_OVERHEAD_BYTES)
            .min(self.total_bytes) as u32
    }

    /// As `acquire`, but returns `None` instead of waiting.
    pub(super) fn try_acquire(&self, bytes: usize) -> Option<Permit> {
        self.try_acquire_exactly(self.compute_permit_count(bytes))
    }

    /// Reserves from `fallback` as many bytes as this budget would have reserved.
    pub(crate) fn try_acquire_from(&self, fallback: &Self, bytes: usize) -> Option<Permit> {
        fallback.try_acquire_exactly(self.compute_permit_count(bytes))
    }

    fn try_acquire_exactly(&self, bytes: u32) -> Option<Permit> {
        let permit = self.semaphore.clone().try_acquire_many_owned(bytes).ok()?;
        Some(Permit { _bytes: permit })
    }

    pub(crate) fn is_half_used(&self) -> bool {
        self.semaphore.available_permits() < self.total_bytes / 2
    }
}
