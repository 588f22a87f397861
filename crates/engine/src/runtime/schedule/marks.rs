//! Where a prompt stops for a checkpoint. Each costs a slot or a window, and ends a chunk early.

/// How far before a prompt's end a question about the text before it is likely to begin.
const TAILS: [u32; 2] = [64, 512];
/// How many of the last message boundaries are kept, beside the first.
const RECENT_BOUNDARIES: usize = 3;
/// The fewest tokens that a checkpoint must save where a prompt leaves an earlier one.
const LEAST_SAVING: u32 = 16;

/// The lengths at which to keep the state of a prompt of `length` that resumes at `start`, and shares
/// `shared` tokens with an earlier one.
pub(super) fn marks(start: u32, shared: u32, length: u32, boundaries: &[u32]) -> Vec<u32> {
    let mut marks: Vec<u32> = boundaries.iter().copied().filter(|&at| at > start && at <= length).collect();
    marks.sort_unstable();
    marks.dedup();
    if marks.len() > RECENT_BOUNDARIES + 1 {
        marks.drain(1..marks.len() - RECENT_BOUNDARIES);
    }
    marks.extend((shared >= start + LEAST_SAVING).then_some(shared));
    marks.extend(TAILS.iter().filter(|&tail| length - start >= 2 * tail).map(|tail| length - tail));
    marks
}

#[cfg(test)]
mod tests {
    use super::marks;

    #[test]
    fn a_long_history_keeps_its_first_and_latest_boundaries() {
        assert_eq!(marks(5, 5, 100, &[90, 5, 10, 20, 30, 40, 80, 80]), [10, 40, 80, 90]);
    }

    #[test]
    fn a_divergence_or_tail_is_marked_only_if_it_saves_enough() {
        assert_eq!(marks(0, 15, 127, &[]), [0_u32; 0]);
        assert_eq!(marks(0, 16, 128, &[]), [16, 64]);
        assert_eq!(marks(100, 100, 2000, &[]), [1936, 1488]);
    }
}
