//! SentencePiece's BPE, which merges by score. A ranked list of merges cannot express its order, because
//! among pairs of equal score the leftmost pair merges first, whichever tokens it joins.

use std::cmp::Ordering;
use std::collections::{BinaryHeap, HashMap};

use crate::spec::fallback_byte;

pub(crate) struct SentencePiece {
    /// The id and the score of each token, by its text.
    pieces: HashMap<Box<str>, (u32, f32)>,
    /// Byte fallback: the token of each byte, for characters that have no token of their own.
    fallback: Vec<Option<u32>>,
}

/// A possible merge: the two neighbouring symbols in `start..end` form a token with this score.
struct Pair {
    score: f32,
    start: usize,
    end: usize,
}

impl Ord for Pair {
    fn cmp(&self, other: &Self) -> Ordering {
        self.score.total_cmp(&other.score).then(other.start.cmp(&self.start))
    }
}

impl PartialOrd for Pair {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Pair {
    fn eq(&self, other: &Self) -> bool {
        self.cmp(other).is_eq()
    }
}

impl Eq for Pair {}

impl SentencePiece {
    pub fn new<'a>(tokens: impl Iterator<Item = (u32, &'a str)>, scores: &[f32]) -> Self {
        let mut pieces = HashMap::with_capacity(scores.len());
        let mut fallback = vec![None; 256];
        for (id, token) in tokens {
            if let Some(byte) = fallback_byte(token) {
                fallback[usize::from(byte)] = Some(id);
            } else {
                // Adding zero turns -0.0 into 0.0, which `total_cmp` would tell apart.
                pieces.insert(token.into(), (id, scores[id as usize] + 0.0));
            }
        }
        Self { pieces, fallback }
    }

    /// Calls `emit` with each token's id and its start and end in `text`.
    pub fn merge(&self, text: &str, mut emit: impl FnMut(u32, usize, usize)) {
        // Symbols form a linked list indexed by byte offset; `next` is 0 where none starts.
        let mut next = vec![0; text.len() + 1];
        let mut previous = vec![0; text.len() + 1];
        for (start, character) in text.char_indices() {
            next[start] = start + character.len_utf8();
            previous[next[start]] = start;
        }
        let pair_at = |next: &[usize], start: usize| {
            let end = Some(next[next[start]]).filter(|&end| end != 0)?;
            let &(_, score) = self.pieces.get(&text[start..end])?;
            Some(Pair { score, start, end })
        };

        let mut queue: BinaryHeap<_> =
            text.char_indices().filter_map(|(start, _)| pair_at(&next, start)).collect();
        while let Some(Pair { start, end, .. }) = queue.pop() {
            let middle = next[start];
            if middle == 0 || next[middle] != end {
                continue; // One of the two symbols has been merged since the pair was queued.
            }
            next[start] = end;
            next[middle] = 0;
            previous[end] = start;
            if start > 0 {
                queue.extend(pair_at(&next, previous[start]));
            }
            queue.extend(pair_at(&next, start));
        }

        let mut start = 0;
        while start < text.len() {
            let end = next[start];
            if let Some(&(id, _)) = self.pieces.get(&text[start..end]) {
                emit(id, start, end);
            } else {
                for byte in text[start..end].bytes() {
                    if let Some(id) = self.fallback[usize::from(byte)] {
                        emit(id, start, end);
                    }
                }
            }
            start = end;
        }
    }
}
