//! The size-tiered policy that decides which runs a flush rewrites. It does no I/O.

/// Each run stays more than this many times as large as all newer runs together. That keeps the
/// number of runs, and the number of times that a change is rewritten, logarithmic in the size of
/// the namespace.
const SIZE_RATIO: usize = 2;
/// A run up to this size is always merged, since it takes about one filesystem block compressed.
const MIN_RUN_BYTES: usize = 16 << 10;
/// Everything is merged when overwritten and deleted values bring the total size to more than
/// this multiple of the live size.
const MAX_SPACE_AMPLIFICATION: usize = 2;

/// Returns how many of the oldest runs a flush leaves in place. It merges the rest with the
/// memtable. `run_sizes` are oldest first, and all sizes are bytes before compression.
pub(crate) fn count_retained_runs(
    run_sizes: &[usize],
    memtable_bytes: usize,
    live_bytes: usize,
) -> usize {
    let mut remaining_bytes = run_sizes.iter().sum::<usize>() + memtable_bytes;
    if remaining_bytes > live_bytes * MAX_SPACE_AMPLIFICATION {
        return 0;
    }
    let is_retained = |run_bytes: &&usize| {
        remaining_bytes -= **run_bytes;
        **run_bytes > MIN_RUN_BYTES.max(remaining_bytes * SIZE_RATIO)
    };
    run_sizes.iter().take_while(is_retained).count()
}

/// As [`count_retained_runs`], when the disk has no space to merge the oldest `excluded_count`
/// runs.
pub(super) fn count_retained_runs_excluding(
    run_sizes: &[usize],
    memtable_bytes: usize,
    excluded_count: usize,
) -> usize {
    let newer_sizes = &run_sizes[excluded_count..];
    let total_bytes = newer_sizes.iter().sum::<usize>() + memtable_bytes;
    excluded_count + count_retained_runs(newer_sizes, memtable_bytes, total_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn run_count_and_write_amplification_stay_logarithmic_up_to_64_mib() {
        for (flush_bytes, max_run_count, max_amplification) in [(256 << 10, 6, 8), (4 << 10, 9, 13)]
        {
            let (mut run_sizes, mut live_bytes, mut written_bytes) = (Vec::new(), 0, 0);
            while live_bytes < 64 << 20 {
                live_bytes += flush_bytes;
                let retained_count = count_retained_runs(&run_sizes, flush_bytes, live_bytes);
                let run_bytes = run_sizes.drain(retained_count..).sum::<usize>() + flush_bytes;
                run_sizes.push(run_bytes);
                written_bytes += run_bytes;
                assert!(run_sizes.len() <= max_run_count, "{run_sizes:?}");
            }
            let amplification = written_bytes.div_ceil(live_bytes);
            assert!(amplification <= max_amplification, "{amplification}");
        }
    }

    #[test]
    fn deleting_most_of_the_data_causes_a_full_merge() {
        assert_eq!(count_retained_runs(&[1 << 20], 100, 900 << 10), 1);
        assert_eq!(count_retained_runs(&[1 << 20], 100, 400 << 10), 0);
    }
}
