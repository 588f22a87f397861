//! The ops that a kernel can apply to attention heads as it loads them: RMSNorm (QK-norm), RoPE and a Hadamard
//! transform.

use std::slice;

use weftline_kernels::{Op, Pairing, Rope, RopeParams, Value, WeightId};
use weftline_shaders::parts::{self, HeadNorm, HeadTransform};

use crate::lower::Lowering;
use crate::weights::{Constant, Constants};

/// Heads in the value `x` that still need a norm, RoPE and a Hadamard transform, in that order. Each is optional.
#[derive(Clone, Copy)]
pub struct PendingHeads<'a> {
    pub x: Value,
    /// The op that reads `x`.
    reader: Value,
    pub norm: Option<PendingNorm>,
    pub rope: Option<&'a Rope>,
    /// The size of the Hadamard transform.
    pub hadamard: Option<u32>,
}

/// An RMSNorm over each head.
#[derive(Clone, Copy)]
pub struct PendingNorm {
    weight: Option<WeightId>,
    eps: f32,
}

impl PendingHeads<'_> {
    pub fn new(x: Value, reader: Value) -> Self {
        Self { x, reader, norm: None, rope: None, hadamard: None }
    }

    /// Whether `x` holds the finished heads.
    pub fn is_ready(&self) -> bool {
        self.norm.is_none() && self.rope.is_none() && self.hadamard.is_none()
    }
}

impl<'a> Lowering<'a> {
    /// Fuses the ops that make each of the `inputs` of the op `reader`, as far back as no other op needs their results.
    pub(super) fn fuse_heads(
        &mut self,
        inputs: &[Value],
        reader: Value,
        head_size: u32,
    ) -> Vec<PendingHeads<'a>> {
        let mut sets = Vec::new();
        for &x in inputs {
            sets.push(self.fuse_rotations(PendingHeads::new(x, reader), head_size));
        }
        // Queries that are rotated in two ways share their norm.
        for sharers in sets.chunk_by_mut(|a, b| a.x == b.x) {
            if let Op::Norm { x, weight, size, eps } = *self.plan.op(sharers[0].x)
                && size == head_size
                && self.fuse_if_private(sharers, x)
            {
                for heads in sharers {
                    heads.norm = Some(PendingNorm { weight, eps });
                }
            }
        }
        sets
    }

    /// Fuses the Hadamard transform that makes `heads`, and then the RoPE before that transform.
    fn fuse_rotations(&mut self, mut heads: PendingHeads<'a>, head_size: u32) -> PendingHeads<'a> {
        // A transform that follows an attention is left for that attention to fuse.
        if let Op::Hadamard { x, size } = *self.plan.op(heads.x)
            && head_size.is_multiple_of(size)
            && !matches!(self.plan.op(x), Op::Attention(_))
            && self.fuse_if_private(slice::from_mut(&mut heads), x)
        {
            heads.hadamard = Some(size);
        }
        if let Op::Rope(rope) = self.plan.op(heads.x)
            && rope.head_size == head_size
            && self.fuse_if_private(slice::from_mut(&mut heads), rope.x)
        {
            heads.rope = Some(rope);
        }
        heads
    }

    /// Fuses the op that `sharers` start from, if nothing else needs its result. They then start from that op's
    /// `input`. Returns whether the op was fused.
    fn fuse_if_private(&mut self, sharers: &mut [PendingHeads<'_>], input: Value) -> bool {
        let op = sharers[0].x;
        let is_sharer = |reader: &Value| sharers.iter().any(|heads| heads.reader == *reader);
        if self.is_result(op) || !self.readers[op.index()].iter().all(is_sharer) {
            return false;
        }
        self.fused.insert(op);
        for heads in sharers {
            heads.x = input;
            heads.reader = op;
        }
        true
    }

    /// The kernel parameters for `heads`. The norm's weight and RoPE's frequencies are added to `constants`.
    pub(super) fn head_transform(
        &self,
        heads: &PendingHeads<'_>,
        constants: &mut Constants,
    ) -> HeadTransform {
        let mut transform = HeadTransform { norm: None, rope: None, hadamard: heads.hadamard };
        if let Some(PendingNorm { weight, eps }) = heads.norm {
            let weight = weight.map(|weight| constants.add(self.program, Constant::Floats(weight)));
            transform.norm = Some(HeadNorm { eps: eps.into(), weight });
        }
        if let Some(rope) = heads.rope {
            let position_scale = rope
                .position_scale
                .map(|scale| parts::PositionScale { strength: scale.strength.into(), period: scale.period });
            transform.rope = Some(parts::Rope {
                position_scale,
                last_position: rope.last_position,
                ..self.plain_rope(rope.rotation(), constants)
            });
        }
        transform
    }

    /// The kernel parameters for a RoPE that only rotates. Its frequencies are added to `constants`.
    pub(super) fn plain_rope(&self, rope: RopeParams, constants: &mut Constants) -> parts::Rope {
        parts::Rope {
            pairs: self.program[rope.frequencies].columns,
            pairing: match rope.pairing {
                Pairing::Adjacent => parts::Pairing::Adjacent,
                Pairing::Halves => parts::Pairing::Halves,
            },
            frequencies: constants.add(self.program, Constant::RopeFrequencies(rope.frequencies)),
            magnitude: rope.magnitude.into(),
            position_scale: None,
            last_position: None,
        }
    }
}
