//! The echoes that one input expects, bounded in number and in age.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::mem;
use std::time::Duration;

use tokio::time::Instant;

/// Fills half of a table of 16,384 slots, so insertions and removals never make the table grow.
pub(crate) const CAPACITY: usize = 7000;
/// An expected echo expires after one to two of these intervals, as when the input was down.
const GENERATION_DURATION: Duration = Duration::from_secs(30);
/// An output stops waiting for an input that has made no progress for this long.
const PROGRESS_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) fn compute_fingerprint(subject: &str, payload: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    (subject, payload).hash(&mut hasher);
    hasher.finish()
}

pub(super) struct ExpectedEchoes {
    /// How often each fingerprint is expected, the older generation first.
    generations: [HashMap<u64, u32>; 2],
    rotated_at: Instant,
    last_progress: Instant,
}

impl ExpectedEchoes {
    pub(crate) const MEMORY_BYTES: usize = 2 * 16_384 * (size_of::<(u64, u32)>() + 1);

    pub(super) fn new() -> Self {
        Self {
            generations: Default::default(),
            rotated_at: Instant::now(),
            last_progress: Instant::now(),
        }
    }

    /// Returns `false` when full. Evicting the oldest entry would miss every echo of a loop that
    /// carries more messages than the capacity.
    pub(super) fn add(&mut self, echo: u64) -> bool {
        self.rotate_generations();
        let has_capacity = !self.is_full();
        if has_capacity {
            let count = self.generations[1].entry(echo).or_default();
            *count = count.saturating_add(1);
            self.last_progress = Instant::now();
        }
        has_capacity
    }

    pub(crate) fn match_echo(&mut self, echo: u64) -> bool {
        self.rotate_generations();
        self.remove(echo)
    }

    pub(super) fn remove(&mut self, echo: u64) -> bool {
        self.generations.iter_mut().any(|generation| {
            match generation.entry(echo) {
                Entry::Vacant(_) => return false,
                Entry::Occupied(entry) if *entry.get() == 1 => _ = entry.remove(),
                Entry::Occupied(mut entry) => *entry.get_mut() -= 1,
            }
            true
        })
    }

    /// Whether it is full, and has made progress recently.
    pub(crate) fn is_catching_up(&self) -> bool {
        self.is_full() && self.last_progress.elapsed() < PROGRESS_TIMEOUT
    }

    fn is_full(&self) -> bool {
        self.generations.iter().map(HashMap::len).sum::<usize>() >= CAPACITY
    }

    fn rotate_generations(&mut self) {
        let elapsed = self.rotated_at.elapsed();
        if elapsed >= GENERATION_DURATION {
            self.generations[0] = mem::take(&mut self.generations[1]);
            self.rotated_at += GENERATION_DURATION;
        }
        if elapsed >= 2 * GENERATION_DURATION {
            self.generations[0].clear();
            self.rotated_at = Instant::now();
        }
    }
}
