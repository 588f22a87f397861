//! The ops that a kernel can apply to heads as it loads them.

use weftline_kernels::{Op, Pairing, Rope, RopeParams, Value, WeightId};
use weftline_shaders::{Params, params};

use crate::lower::Lowering;
use crate::weights::{Constant, Constants};

/// Heads that are still to be normed, turned and mixed, in that order.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    pub x: Value,
    /// The op that reads `x`.
    reader: Value,
    pub norm: Option<(Option<WeightId>, f32)>,
    pub rope: Option<&'a Rope>,
    pub hadamard: Option<u32>,
}

impl Heads<'_> {
    pub fn new(x: Value, reader: Value) -> Self {
        Self { x, reader, norm: None, rope: None, hadamard: None }
    }

    pub fn is_ready(&self) -> bool {
        self.norm.is_none() && self.rope.is_none() && self.hadamard.is_none()
    }
}

impl<'a> Lowering<'a> {
    /// Takes in the ops that make each of `reader`'s `inputs`, as far as nothing else needs them.
    pub(super) fn take_in(&mut self, inputs: &[Value], reader: Value, head_size: u32) -> Vec<Heads<'a>> {
        let mut sets: Vec<_> =
            inputs.iter().map(|&x| self.take_in_turns(Heads::new(x, reader), head_size)).collect();
        // Queries that are turned in two ways share their norm.
        for sharers in sets.chunk_by_mut(|a, b| a.x == b.x) {
            if let Op::Norm { x, weight, size, eps } = *self.plan.op(sharers[0].x)
                && size == head_size
                && self.claim(sharers, x)
            {
                sharers.iter_mut().for_each(|heads| heads.norm = Some((weight, eps)));
            }
        }
        sets
    }

    fn take_in_turns(&mut self, mut heads: Heads<'a>, head_size: u32) -> Heads<'a> {
        // A transform that follows an attention is that attention's to take in.
        if let Op::Hadamard { x, size } = *self.plan.op(heads.x)
            && head_size.is_multiple_of(size)
            && !matches!(self.plan.op(x), Op::Attention(_))
            && self.claim(std::slice::from_mut(&mut heads), x)
        {
            heads.hadamard = Some(size);
        }
        if let Op::Rope(rope) = self.plan.op(heads.x)
            && rope.head_size == head_size
            && self.claim(std::slice::from_mut(&mut heads), rope.x)
        {
            heads.rope = Some(rope);
        }
        heads
    }

    /// If only `sharers` need the op that they start from, takes it in and starts them from its `input`.
    fn claim(&mut self, sharers: &mut [Heads<'_>], input: Value) -> bool {
        let op = sharers[0].x;
        let is_sharer = |reader: &Value| sharers.iter().any(|heads| heads.reader == *reader);
        let is_private = !self.is_result(op) && self.readers[op.index()].iter().all(is_sharer);
        if is_private {
            self.fused.insert(op);
            sharers.iter_mut().for_each(|heads| (heads.x, heads.reader) = (input, op));
        }
        is_private
    }

    /// What `parts/head.wgsl` needs.
    pub(super) fn heads_params(&self, heads: Option<&Heads<'_>>, constants: &mut Constants) -> Params {
        let norm = heads.and_then(|heads| heads.norm).map(|(weight, eps)| {
            params! { eps, weight: weight.map(|weight| constants.add(self.program, Constant::Floats(weight))) }
        });
        let rope = heads
            .and_then(|heads| heads.rope)
            .map(|rope| self.rope_params(rope.rotation(), Some(rope), constants));
        params! { norm, rope, hadamard: heads.and_then(|heads| heads.hadamard) }
    }

    /// What `parts/rope.wgsl` needs. `op` is the op that `rotation` belongs to, if any.
    pub(super) fn rope_params(
        &self,
        rotation: RopeParams,
        op: Option<&Rope>,
        constants: &mut Constants,
    ) -> Params {
        let scale = op.and_then(|rope| rope.position_scale);
        params! {
            pairs: self.program[rotation.frequencies].columns,
            frequencies: constants.add(self.program, Constant::Turns(rotation.frequencies)),
            adjacent: rotation.pairing == Pairing::Adjacent,
            magnitude: rotation.magnitude,
            period: scale.map(|scale| scale.period),
            strength: scale.map(|scale| scale.strength),
            last_position: op.and_then(|rope| rope.last_position),
        }
    }
}
