//! A Bloom filter over the keys of one block. It exists only in memory.

use std::hash::{DefaultHasher, Hasher};

/// With 8 bits per key, this gives about 3% false positives.
const PROBE_COUNT: u32 = 3;

#[derive(Clone, Copy)]
pub(super) struct KeyHash(u64);

impl KeyHash {
    pub(super) fn new(key: &str) -> Self {
        let mut hasher = DefaultHasher::new();
        hasher.write(key.as_bytes());
        Self(hasher.finish())
    }

    /// The byte index and bit mask of each probe, in a filter of `byte_count` bytes.
    fn list_probes(self, byte_count: usize) -> impl Iterator<Item = (usize, u8)> {
        (0..PROBE_COUNT).map(move |probe| {
            let bit_index = self.0.rotate_right(probe * 21) as u32 as usize % (byte_count * 8);
            (bit_index / 8, 1 << (bit_index % 8))
        })
    }
}

/// The default has no bits, and may contain every key.
#[derive(Default)]
pub(super) struct BloomFilter(Box<[u8]>);

impl BloomFilter {
    pub(super) fn new(hashes: &[KeyHash]) -> Self {
        let mut bytes = vec![0; hashes.len().max(1)];
        for hash in hashes {
            for (index, mask) in hash.list_probes(bytes.len()) {
                bytes[index] |= mask;
            }
        }
        Self(bytes.into())
    }

    pub(super) fn size_bytes(&self) -> usize {
        self.0.len()
    }

    pub(crate) fn may_contain(&self, hash: KeyHash) -> bool {
        self.0.is_empty()
            || hash
                .list_probes(self.0.len())
                .all(|(index, mask)| self.0[index] & mask != 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn has_no_false_negatives_and_few_false_positives() {
        let hashes = Vec::from_iter((0..10_100).map(|n| KeyHash::new(&format!("item/{n}"))));
        let (present, absent) = hashes.split_at(100);
        let filter = BloomFilter::new(present);
        assert!(present.iter().all(|hash| filter.may_contain(*hash)));
        let false_positives = absent.iter().filter(|hash| filter.may_contain(**hash));
        assert!(false_positives.count() < 500);
    }
}
