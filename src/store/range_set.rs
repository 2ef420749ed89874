//! A set of sequence numbers that is nearly always one range.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Sorted ranges that are neither overlapping nor adjacent.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct RangeSet(Vec<Range<u64>>);

impl RangeSet {
    pub(super) fn insert(&mut self, new: Range<u64>) {
        if new.is_empty() {
            return;
        }
        let first = self.0.partition_point(|range| range.end < new.start);
        let end = self.0.partition_point(|range| range.start <= new.end);
        if first == end {
            return self.0.insert(first, new);
        }
        self.0[first] = new.start.min(self.0[first].start)..new.end.max(self.0[end - 1].end);
        if end > first + 1 {
            self.0.drain(first + 1..end);
        }
    }

    pub(super) fn insert_all(&mut self, other: &Self) {
        other.iter().for_each(|range| self.insert(range));
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().cloned()
    }

    pub(crate) fn difference(&self, other: &Self) -> Self {
        let remaining = self
            .0
            .iter()
            .flat_map(|range| other.iter_missing(range.clone()));
        Self(remaining.collect())
    }

    /// The first number from `seq` on that is not in the set.
    pub(crate) fn find_first_missing(&self, seq: u64) -> u64 {
        match self.0.get(self.0.partition_point(|range| range.end <= seq)) {
            Some(range) if range.start <= seq => range.end,
            _ => seq,
        }
    }

    pub(super) fn contains(&self, seq: u64) -> bool {
        self.find_first_missing(seq) != seq
    }

    pub(crate) fn covers(&self, range: &Range<u64>) -> bool {
        self.find_first_missing(range.start) >= range.end
    }

    /// The parts of `within` that are not in the set.
    pub(crate) fn iter_missing(&self, within: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let mut from = within.start;
        std::iter::from_fn(move || {
            let start = self.find_first_missing(from);
            let following = self
                .0
                .get(self.0.partition_point(|range| range.end <= start));
            from = following.map_or(within.end, |range| range.start.min(within.end));
            (start < within.end).then_some(start..from)
        })
    }

    pub(crate) fn count_missing(&self, within: Range<u64>) -> u64 {
        self.iter_missing(within)
            .map(|range| range.end - range.start)
            .sum()
    }

    pub(crate) fn range_count(&self) -> usize {
        self.0.len()
    }

    pub(super) fn end(&self) -> u64 {
        self.0.last().map_or(0, |range| range.end)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn range_set_matches_btree_set() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let (mut ranges, mut expected) = (RangeSet::default(), BTreeSet::new());
            for _ in 0..20 {
                let start = random.u64(..60);
                let new = start..start + random.u64(..5);
                ranges.insert(new.clone());
                expected.extend(new);
                let within = random.u64(..30)..random.u64(30..70);
                let missing = within.clone().filter(|seq| !expected.contains(seq));
                assert!(ranges.iter_missing(within).flatten().eq(missing));
                assert!(ranges.0.windows(2).all(|pair| pair[0].end < pair[1].start));
            }
        }
    }
}
