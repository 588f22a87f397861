//! Cuts the matrices of a fusion into dispatches, one for each buffer, and those into runs of one format.

use super::{Ending, Fusion, Member};
use crate::weights::{Layout, Placement, Shard};

/// Rows of one format that follow each other in a buffer.
pub struct Segment {
    pub layout: Layout,
    /// Where the rows begin, in bytes. A gated segment has a second matrix.
    pub offsets: Vec<u64>,
    /// Where the row factors of each of those matrices begin, in words.
    pub factor_words: Vec<u32>,
    /// The shards that it consists of.
    pub(super) parts: Vec<(Member, Shard)>,
    /// Whether the rows are those of several experts.
    pub experts: bool,
}

impl Segment {
    pub fn rows(&self) -> u32 {
        self.parts.iter().map(|(_, shard)| shard.rows).sum()
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|(_, shard)| shard.bytes()).sum()
    }
}

/// The segments of each dispatch, with the index of their buffer.
pub fn of(fusion: &Fusion, placement: &Placement) -> Vec<(usize, Vec<Segment>)> {
    let mut dispatches: Vec<(usize, Vec<Segment>)> = Vec::new();
    for &member in &fusion.members {
        for &shard in placement.shards(member.weight) {
            let alone = Segment {
                layout: shard.layout,
                offsets: vec![shard.offset],
                factor_words: vec![shard.factor_word()],
                parts: vec![(member, shard)],
                experts: fusion.routing.is_some(),
            };
            let gated = matches!(fusion.ending, Ending::Gate(_));
            // A dispatch over experts has one segment, since its workgroups look their matrix up.
            let shared = dispatches
                .last_mut()
                .filter(|(buffer, _)| *buffer == shard.buffer && (gated || !alone.experts));
            let Some((_, segments)) = shared else {
                dispatches.push((shard.buffer, vec![alone]));
                continue;
            };
            match segments.last_mut() {
                Some(last) if gated => {
                    last.offsets.push(shard.offset);
                    last.factor_words.push(shard.factor_word());
                }
                Some(last)
                    if last.layout == shard.layout && last.offsets[0] + last.bytes() == shard.offset =>
                {
                    last.parts.push((member, shard))
                }
                _ => segments.push(alone),
            }
        }
    }
    dispatches
}
