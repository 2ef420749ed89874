//! The memtable, and its merge with runs into one sorted sequence.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::{io, iter};

use super::change::Change;
use super::run::Run;

/// What the map and the allocator add to the size of a change.
const MEMORY_OVERHEAD_BYTES: usize = 176;

/// The latest change to each key since the last flush.
#[derive(Default)]
pub(super) struct Memtable {
    changes: BTreeMap<String, Change>,
    memory_bytes: usize,
}

impl Memtable {
    pub(super) fn get(&self, key: &str) -> Option<&Change> {
        self.changes.get(key)
    }

    pub(super) fn insert(&mut self, change: Change) {
        let estimate_memory_bytes = |change: &Change| {
            change.key.len() + change.estimate_encoded_bytes() + MEMORY_OVERHEAD_BYTES
        };
        self.memory_bytes += estimate_memory_bytes(&change);
        let replaced = self.changes.insert(change.key.clone(), change);
        self.memory_bytes -= replaced.as_ref().map_or(0, estimate_memory_bytes);
    }

    pub(super) fn is_empty(&self) -> bool {
        self.changes.is_empty()
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub(crate) fn estimate_encoded_bytes(&self) -> usize {
        let sizes = self.changes.values().map(Change::estimate_encoded_bytes);
        sizes.sum()
    }
}

/// The latest change to each key from `start_key` on, in key order. `runs` are oldest first.
pub(crate) fn merge_changes<'a>(
    memtable: &'a Memtable,
    runs: &'a [Run],
    start_key: &'a str,
) -> impl Iterator<Item = io::Result<Change>> {
    let range = (Bound::Included(start_key), Bound::Unbounded);
    let recent_changes = memtable.changes.range::<str, _>(range);
    let mut merged: Box<dyn Iterator<Item = _>> =
        Box::new(recent_changes.map(|(_, change)| Ok(change.clone())));
    // The oldest run is the largest, and its changes pass through only the outermost merge.
    for run in runs.iter().rev() {
        merged = Box::new(merge_pair(merged, run.iter_from(start_key)));
    }
    merged
}

/// Merges two sorted sequences. For a key that is in both, `newer` takes precedence.
fn merge_pair(
    newer: impl Iterator<Item = io::Result<Change>>,
    older: impl Iterator<Item = io::Result<Change>>,
) -> impl Iterator<Item = io::Result<Change>> {
    let (mut newer, mut older) = (newer.peekable(), older.peekable());
    iter::from_fn(move || match (newer.peek(), older.peek()) {
        (None, _) | (_, Some(Err(_))) => older.next(),
        (Some(Ok(new)), Some(Ok(old))) if old.key < new.key => older.next(),
        (Some(Ok(new)), Some(Ok(old))) if old.key == new.key => older.next().and(newer.next()),
        _ => newer.next(),
    })
}
