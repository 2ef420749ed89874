//! The size to which batches are cut after the destination failed on one.

/// After a rejection the limit grows by this fraction for each delivered batch.
const GROWTH_DIVISOR: usize = 16;
/// How many batches stay under the rejected size before it is tried again. This grows with each
/// such try that fails, up to the maximum.
const MIN_HOLD_COUNT: u32 = 8;
const MAX_HOLD_COUNT: u32 = 2048;

/// Halving isolates a record that the destination rejects, and finds a size limit that it does not
/// announce. Sizes are before compression.
#[derive(Debug, Clone)]
pub(super) struct BatchLimit {
    bytes: usize,
    search: Option<Search>,
}

/// Lasts until a single record explains the rejection, or a batch of that size is delivered.
#[derive(Debug, Clone, Copy)]
struct Search {
    rejected_bytes: usize,
    hold_count: u32,
    /// Since the last rejection.
    delivery_count: u32,
}

impl Default for BatchLimit {
    fn default() -> Self {
        Self {
            bytes: usize::MAX,
            search: None,
        }
    }
}

impl BatchLimit {
    pub(crate) fn get_bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn is_searching(&self) -> bool {
        self.search.is_some()
    }

    /// `is_rejected` says that the size or the content of the batch is a likely cause.
    pub(crate) fn halve(&mut self, failed_bytes: usize, is_rejected: bool) {
        self.bytes = self.bytes.min(failed_bytes / 2).max(1);
        if is_rejected {
            let search = self.search.get_or_insert(Search {
                rejected_bytes: failed_bytes,
                hold_count: MIN_HOLD_COUNT,
                delivery_count: 0,
            });
            if search.delivery_count >= search.hold_count {
                search.hold_count = (search.hold_count * 4).min(MAX_HOLD_COUNT);
            }
            search.rejected_bytes = search.rejected_bytes.min(failed_bytes);
            search.delivery_count = 0;
        }
    }

    pub(crate) fn end_search(&mut self) {
        self.search = None;
    }

    pub(crate) fn record_delivery(&mut self, batch_bytes: usize) {
        // The margin allows for compression, which makes equal batches differ on the wire.
        self.search
            .take_if(|it| batch_bytes > it.rejected_bytes + it.rejected_bytes / 4);
        let Some(search) = &mut self.search else {
            self.bytes = self.bytes.saturating_mul(2);
            return;
        };
        search.delivery_count = search.delivery_count.saturating_add(1);
        self.bytes = self
            .bytes
            .saturating_add(self.bytes.div_ceil(GROWTH_DIVISOR));
        if search.delivery_count < search.hold_count {
            self.bytes = self
                .bytes
                .min(search.rejected_bytes - search.rejected_bytes / 8);
        }
    }
}
