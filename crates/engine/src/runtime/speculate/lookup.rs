//! Drafts that need no model: a text that has begun to repeat itself is likely to go on.

/// The fewest and the most of the latest tokens that are compared.
const SHORTEST: usize = 2;
const LONGEST: usize = 8;

/// What followed the latest of the longest earlier occurrences of the end of `tokens`. It is at most `most`
/// tokens, and fewer than twice those that matched.
pub fn draft(tokens: &[u32], most: u32) -> Vec<u32> {
    let (mut matched, mut next) = (SHORTEST - 1, None);
    for end in (1..tokens.len()).rev().filter(|&end| tokens.last() == Some(&tokens[end - 1])) {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev()).take(LONGEST);
        let length = pairs.take_while(|(a, b)| a == b).count();
        if length > matched {
            (matched, next) = (length, Some(end));
        }
        if matched == LONGEST {
            break;
        }
    }
    // A short period is continued by repeating it.
    let following = next.into_iter().flat_map(|next| tokens[next..].iter().cycle());
    following.take((2 * matched - 1).min(most as usize)).copied().collect()
}

#[cfg(test)]
mod tests {
    use super::draft;

    #[test]
    fn the_longest_match_wins_and_then_the_latest() {
        assert_eq!(draft(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 1, 2, 3], 2), [4, 5]);
        assert_eq!(draft(&[1, 2, 3, 4, 5, 9, 2, 3, 6, 7, 8, 2, 3], 15), [6, 7, 8]);
    }

    #[test]
    fn one_token_is_no_match_and_a_period_repeats() {
        assert!(draft(&[1, 2, 3, 1], 15).is_empty() && draft(&[1], 15).is_empty());
        assert_eq!(draft(&[7, 1, 2, 1, 2, 1], 15), [2, 1, 2, 1, 2]);
    }
}
