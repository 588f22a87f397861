//! Small weights. Each dispatch gets the vectors that it needs in one buffer, at offsets that are the same in
//! every layer, so that they cost one binding and all layers share a shader.

use std::collections::HashMap;
use std::f64::consts::TAU;

use weftline_kernels::{BasisOp, Op, Program, WeightId};

use super::CHUNK;

/// A weight, in the form that a kernel reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    Floats(WeightId),
    /// Radians per position, as 64-bit fractions of a turn with the high word first.
    Turns(WeightId),
}

impl Constant {
    /// Its length in words, padded to whole chunks.
    fn words(self, program: &Program) -> u32 {
        let length = |id: WeightId| program[id].columns * program[id].rows;
        match self {
            Self::Floats(id) => length(id),
            Self::Turns(id) => 2 * length(id),
        }
        .next_multiple_of(CHUNK)
    }
}

/// The contents of one dispatch's buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Constants(Vec<Constant>);

impl Constants {
    /// Appends `constant`, and returns its offset in words.
    pub fn add(&mut self, program: &Program, constant: Constant) -> u32 {
        let offset = self.0.iter().map(|earlier| earlier.words(program)).sum();
        self.0.push(constant);
        offset
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The host's copy of every weight that some op uses as a vector.
pub struct Vectors(HashMap<WeightId, Vec<f32>>);

impl Vectors {
    pub fn new(program: &Program) -> Self {
        let of = |op: &Op| match *op {
            Op::Norm { weight, .. } | Op::Scale { weight, .. } => [weight, None],
            Op::MatMul { bias: weight, .. } | Op::ExpertSum { scales: weight, .. } => [weight, None],
            Op::Conv { weight, .. } => [Some(weight), None],
            Op::Rope(ref rope) => [Some(rope.frequencies), None],
            Op::Basis(BasisOp::Attention(ref op)) => [op.rotation.map(|rotation| rotation.frequencies), None],
            Op::DeltaNet(ref net) => [Some(net.decay), Some(net.alpha_bias)],
            _ => [None, None],
        };
        let ops = program.plans().flat_map(|(_, plan)| plan.ops());
        Self(ops.flat_map(|(_, op)| of(op)).flatten().map(|id| (id, Vec::new())).collect())
    }

    /// Keeps the next rows of `weight`, if it is a vector.
    pub fn upload(&mut self, weight: WeightId, bytes: &[u8]) {
        if let Some(values) = self.0.get_mut(&weight) {
            values.extend(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        }
    }

    pub fn words(&self, constants: &Constants) -> Vec<u32> {
        let mut words = Vec::new();
        for constant in &constants.0 {
            match constant {
                Constant::Floats(id) => words.extend(self.0[id].iter().map(|value| value.to_bits())),
                Constant::Turns(id) => words.extend(self.0[id].iter().flat_map(|&radians| {
                    let fraction = ((f64::from(radians) / TAU).rem_euclid(1.0) * 2_f64.powi(64)) as u64;
                    [(fraction >> 32) as u32, fraction as u32]
                })),
            }
            words.resize(words.len().next_multiple_of(CHUNK as usize), 0);
        }
        words
    }
}
