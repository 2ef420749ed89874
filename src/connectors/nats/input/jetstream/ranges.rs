//! A bounded set of stream sequence numbers.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};

/// About 40 KiB in memory. Beyond it the lowest range is evicted.
const MAX_RANGE_COUNT: usize = 1024;

/// Maps the first sequence number of each range to its last. Ranges never overlap or touch.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct SequenceRanges(BTreeMap<u64, u64>);

impl SequenceRanges {
    pub(super) fn insert(&mut self, range: RangeInclusive<u64>) {
        if range.is_empty() {
            return;
        }
        let (mut first, mut last) = range.into_inner();
        while let Some((&start, &end)) = self.0.range(..=last.saturating_add(1)).next_back()
            && end.saturating_add(1) >= first
        {
            self.0.remove(&start);
            (first, last) = (first.min(start), last.max(end));
        }
        self.0.insert(first, last);
        if self.0.len() > MAX_RANGE_COUNT {
            self.0.pop_first();
        }
    }

    pub(super) fn contains(&self, seq: u64) -> bool {
        self.find_missing(seq) != seq
    }

    /// Returns the lowest sequence number from `seq` on that is not in the set.
    pub(crate) fn find_missing(&self, seq: u64) -> u64 {
        let preceding = self.0.range(..=seq).next_back();
        preceding.map_or(seq, |(_, end)| seq.max(end.saturating_add(1)))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn the_ranges_match_a_btree_set() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut ranges, mut expected) = (SequenceRanges::default(), BTreeSet::new());
        for _ in 0..100 {
            let first = random.u64(1..300);
            let range = first..=first + random.u64(..6) - 1;
            ranges.insert(range.clone());
            expected.extend(range);
            for seq in 0..310 {
                let missing = (seq..).find(|seq| !expected.contains(seq));
                assert_eq!(Some(ranges.find_missing(seq)), missing);
            }
        }
    }

    #[test]
    fn the_lowest_range_is_evicted_at_the_limit() {
        let mut ranges = SequenceRanges::default();
        for index in 0..=MAX_RANGE_COUNT as u64 {
            ranges.insert(2 * index..=2 * index);
        }
        assert!(!ranges.contains(0) && ranges.contains(2));
        assert_eq!(ranges.0.len(), MAX_RANGE_COUNT);
    }
}
