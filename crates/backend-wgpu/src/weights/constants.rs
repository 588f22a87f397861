//! Small weights, such as norm weights, biases and RoPE frequencies. Each dispatch gets the vectors that it needs in
//! one buffer, so that they cost one binding. Their offsets are the same in every layer, so all layers share a shader.

use std::collections::HashMap;
use std::f64::consts::TAU;

use weftline_kernels::{BasisOp, Op, Program, SinkLogits, WeightId};

use super::CHUNK;

/// A weight, in the form that a kernel reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Constant {
    /// The f32 values as they are.
    Floats(WeightId),
    /// The f32 values, with each row padded with zeros to whole chunks. A row holds the first quad of every chunk, then
    /// the second quad, and so on, so that threads with a chunk each read neighbouring words.
    RowsInPlanes(WeightId),
    /// RoPE frequencies, converted from radians per position to 64-bit fractions of a full circle, high word first.
    RopeFrequencies(WeightId),
}

impl Constant {
    /// The constant's length in words, padded to whole chunks.
    fn words(self, program: &Program) -> u32 {
        let length = |id: WeightId| program[id].columns * program[id].rows;
        let words = match self {
            Self::Floats(id) => length(id),
            Self::RowsInPlanes(id) => program[id].columns.next_multiple_of(CHUNK) * program[id].rows,
            Self::RopeFrequencies(id) => 2 * length(id),
        };
        words.next_multiple_of(CHUNK)
    }
}

/// The constants in one dispatch's buffer, in order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Constants(Vec<Constant>);

impl Constants {
    /// Appends `constant`, and returns its offset in words.
    pub fn add(&mut self, program: &Program, constant: Constant) -> u32 {
        let offset = self.0.iter().map(|earlier| earlier.words(program)).sum();
        self.0.push(constant);
        offset
    }

    /// The size of the buffer.
    pub fn bytes(&self, program: &Program) -> u64 {
        self.0.iter().map(|constant| 4 * u64::from(constant.words(program))).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

/// The weights that `op` uses as vectors.
fn vectors_of(op: &Op) -> Vec<WeightId> {
    match *op {
        Op::Norm { weight: Some(weight), .. }
        | Op::Scale { weight: Some(weight), .. }
        | Op::MatMul { bias: Some(weight), .. }
        | Op::ExpertSum { scales: Some(weight), .. }
        | Op::ExpertScale { scales: weight, .. }
        | Op::ExpertBias { bias: weight, .. }
        | Op::SigmoidRoute { bias: Some(weight), .. }
        | Op::DepthAttention { query: weight, .. }
        | Op::DynamicConv { weight, .. } => vec![weight],
        Op::Conv { weight, bias, .. } => [weight].into_iter().chain(bias).collect(),
        Op::LayerNorm { weight, bias, .. } => weight.into_iter().chain(bias).collect(),
        Op::ClipNorm(clip) => clip.weight.into_iter().collect(),
        Op::Attention(ref attention) => {
            let mut vectors = Vec::from_iter(attention.relative_bias.map(|bias| bias.table));
            if let Some(SinkLogits::Shared(logits)) = attention.sink_logits {
                vectors.push(logits);
            }
            vectors
        }
        Op::Lora { lora, .. } => vec![lora.a, lora.b],
        Op::Clamp { min, max, .. } => vec![min, max],
        Op::Rope(ref rope) => vec![rope.frequencies],
        Op::Basis(BasisOp::Attention(ref op)) => op.rotation.iter().map(|rope| rope.frequencies).collect(),
        Op::DeltaNet(ref net) => vec![net.decay, net.alpha_bias],
        Op::Mamba2(ref op) => vec![op.decay, op.time_step_bias, op.skip],
        _ => Vec::new(),
    }
}

/// The host's copy of every weight that some op uses as a vector.
pub struct Vectors(HashMap<WeightId, Vec<f32>>);

impl Vectors {
    pub fn new(program: &Program) -> Self {
        let mut vectors = HashMap::new();
        for (_, op) in program.plans().flat_map(|(_, plan)| plan.ops()) {
            for weight in vectors_of(op) {
                vectors.insert(weight, Vec::new());
            }
        }
        Self(vectors)
    }

    /// Appends `bytes` to the copy of `weight`, if that weight is used as a vector.
    pub fn upload(&mut self, weight: WeightId, bytes: &[u8]) {
        if let Some(values) = self.0.get_mut(&weight) {
            values.extend(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes));
        }
    }

    /// The contents of the buffer that holds `constants`.
    pub fn words(&self, program: &Program, constants: &Constants) -> Vec<u32> {
        let mut words = Vec::new();
        for constant in &constants.0 {
            match constant {
                Constant::Floats(id) => words.extend(self.0[id].iter().map(|value| value.to_bits())),
                Constant::RowsInPlanes(id) => {
                    for row in self.0[id].chunks(program[*id].columns as usize) {
                        let bits = |column: usize| row.get(column).map_or(0, |value| value.to_bits());
                        for quad in (0..CHUNK as usize).step_by(4) {
                            for chunk in (0..row.len()).step_by(CHUNK as usize) {
                                words.extend((chunk + quad..chunk + quad + 4).map(bits));
                            }
                        }
                    }
                }
                Constant::RopeFrequencies(id) => {
                    for &radians in &self.0[id] {
                        let fraction = ((f64::from(radians) / TAU).rem_euclid(1.0) * 2_f64.powi(64)) as u64;
                        words.extend([(fraction >> 32) as u32, fraction as u32]);
                    }
                }
            }
            words.resize(words.len().next_multiple_of(CHUNK as usize), 0);
        }
        words
    }
}
