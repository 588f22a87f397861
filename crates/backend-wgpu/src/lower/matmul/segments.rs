//! Divides the matrices of a fusion into dispatches, one for each buffer of weights, and each dispatch's weight rows
//! into segments of one format.

use weftline_kernels::fusion::Matmul;

use super::MatmulFusion;
use crate::weights::{Placement, RowLayout, Shard};

/// The weight rows that one dispatch reads.
pub struct DispatchWeights {
    /// The index of the buffer that holds the rows.
    pub buffer: usize,
    pub segments: Vec<WeightSegment>,
}

/// Weight rows of one format that follow each other in a buffer.
pub struct WeightSegment {
    /// The shards that the segment consists of, in order. There is at least one.
    pub parts: Vec<SegmentPart>,
    /// With a fused gate, `parts` holds the gate matrix, and this is the up matrix.
    pub up: Option<Shard>,
    /// The outputs for one token, which is the sum over `parts`.
    pub outputs: u32,
}

/// One shard of one matmul's matrix.
pub struct SegmentPart {
    pub matmul: Matmul,
    pub shard: Shard,
    /// The outputs for one token: the shard's rows, or in an MoE matmul the rows of one expert.
    pub outputs: u32,
}

impl WeightSegment {
    fn new(part: SegmentPart) -> Self {
        Self { outputs: part.outputs, parts: vec![part], up: None }
    }

    pub fn layout(&self) -> RowLayout {
        self.parts[0].shard.layout
    }

    /// The first shard of each matrix that an output reads a row of.
    pub fn first_shards(&self) -> impl Iterator<Item = Shard> {
        [self.parts[0].shard].into_iter().chain(self.up)
    }

    fn is_followed_by(&self, next: Shard) -> bool {
        let last = self.parts[self.parts.len() - 1].shard;
        last.layout == next.layout && last.offset + last.bytes() == next.offset
    }
}

/// The weights of each dispatch of `fusion`. `expert_rows` gives the rows of one expert of an MoE matmul.
pub fn divide(
    fusion: &MatmulFusion,
    placement: &Placement,
    expert_rows: impl Fn(Matmul) -> Option<u32>,
) -> Vec<DispatchWeights> {
    let is_gated = fusion.gate().is_some();
    // The workgroups of an MoE matmul look their expert up, so its dispatch has only one segment.
    let can_share_dispatch = is_gated || fusion.routing.is_none();
    let mut dispatches: Vec<DispatchWeights> = Vec::new();
    for &matmul in &fusion.matmuls {
        for &shard in placement.shards(matmul.weight) {
            let part = SegmentPart { matmul, shard, outputs: expert_rows(matmul).unwrap_or(shard.rows) };
            match dispatches.last_mut() {
                Some(dispatch) if can_share_dispatch && dispatch.buffer == shard.buffer => {
                    match dispatch.segments.last_mut() {
                        Some(segment) if is_gated => segment.up = Some(shard),
                        Some(segment) if segment.is_followed_by(shard) => {
                            segment.outputs += part.outputs;
                            segment.parts.push(part);
                        }
                        _ => dispatch.segments.push(WeightSegment::new(part)),
                    }
                }
                _ => {
                    let segments = vec![WeightSegment::new(part)];
                    dispatches.push(DispatchWeights { buffer: shard.buffer, segments });
                }
            }
        }
    }
    dispatches
}
