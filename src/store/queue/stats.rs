//! The counters of a queue, over the records of both priorities.

use super::Queue;
use crate::model::Timestamp;

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct QueueStats {
    pub queued: u64,
    /// As stored, after compression.
    pub bytes: u64,
    /// The size limit, or what the disk allows if that is less.
    pub limit_bytes: u64,
    pub oldest_timestamp: Option<Timestamp>,
    /// This field and the next two count from the start of the process.
    pub appended: u64,
    /// Before compression.
    pub appended_bytes: u64,
    pub delivered: u64,
    /// The queue accepts no normal record until one is delivered or disk space is freed.
    #[cfg(test)]
    pub is_full: bool,
    /// Rejected records stay queued until the dead-letter queue has capacity.
    pub awaits_dead_letter_capacity: bool,
}

impl Queue {
    pub(crate) fn get_stats(&self) -> QueueStats {
        let mut stats = QueueStats::default();
        for queue in self.iter_by_priority() {
            queue.with_state(|state| {
                let queued = state.count_queued() + state.count_held_rejections();
                let oldest = state.oldest_record.filter(|_| queued > 0);
                stats.oldest_timestamp = (oldest.map(|(_, timestamp)| timestamp).into_iter())
                    .chain(stats.oldest_timestamp)
                    .min_by_key(|timestamp| timestamp.wall_ms);
                stats.queued += queued;
                stats.bytes += state.bytes;
                stats.appended += state.appended;
                stats.appended_bytes += state.appended_bytes;
                stats.delivered += state.delivered;
                stats.awaits_dead_letter_capacity |= state.awaits_dead_letter_capacity;
                // The last iteration, which is for `self`, sets the result.
                stats.limit_bytes = queue
                    .get_max_bytes(state)
                    .min(stats.bytes + state.growth_bytes);
            });
        }
        #[cfg(test)]
        {
            stats.is_full = self.0.free_bytes.load(super::Relaxed) == 0;
        }
        stats
    }
}
