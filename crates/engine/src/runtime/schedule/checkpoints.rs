//! Chooses where prefill stops to save a checkpoint for the prefix cache.
//!
//! A sliding window or a recurrent state cannot be rewound, so a model with either can reuse a prefix only
//! where its state was saved. Each checkpoint costs a state slot or a window's pages, and ends a chunk early.

/// Distances from the end of a prompt at which a question about the preceding text is likely to begin.
const TAILS: [u32; 2] = [64, 512];
/// How many of the last message boundaries get a checkpoint, beside the first.
const RECENT_BOUNDARIES: usize = 3;
/// The fewest tokens that a checkpoint must save where a prompt diverges from an earlier one.
const MIN_SAVING: u32 = 16;

/// The lengths at which to save a checkpoint, for a prompt of `length` tokens that resumes at `start` and
/// shares its first `shared` tokens with an earlier prompt.
pub(super) fn positions(start: u32, shared: u32, length: u32, boundaries: &[u32]) -> Vec<u32> {
    let mut positions = boundaries.to_vec();
    positions.retain(|&boundary| boundary > start && boundary <= length);
    positions.sort_unstable();
    positions.dedup();
    if positions.len() > RECENT_BOUNDARIES + 1 {
        positions.drain(1..positions.len() - RECENT_BOUNDARIES);
    }
    if shared >= start + MIN_SAVING {
        positions.push(shared);
    }
    for tail in TAILS {
        if length - start >= 2 * tail {
            positions.push(length - tail);
        }
    }
    positions
}

#[cfg(test)]
mod tests {
    use super::positions;

    #[test]
    fn a_long_history_keeps_its_first_and_latest_boundaries() {
        assert_eq!(positions(5, 5, 100, &[90, 5, 10, 20, 30, 40, 80, 80]), [10, 40, 80, 90]);
    }

    #[test]
    fn a_divergence_or_tail_gets_a_checkpoint_only_if_it_saves_enough() {
        assert_eq!(positions(0, 15, 127, &[]), [0_u32; 0]);
        assert_eq!(positions(0, 16, 128, &[]), [16, 64]);
        assert_eq!(positions(100, 100, 2000, &[]), [1936, 1488]);
    }
}
