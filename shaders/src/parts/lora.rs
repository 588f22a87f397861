//! The LoRA adapters of a linear layer, as kernels read them.

use serde::Serialize;

/// Where the matrices that every adapter has for one layer lie in the buffer `lora_weights`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct LoraMatrices {
    /// The number of adapters.
    pub adapters: u32,
    /// The rank of every adapter, a multiple of 4.
    pub rank: u32,
    /// The word at which the adapters' A begin, one below the other. Each row is padded to whole chunks,
    /// and holds the first quad of every chunk, then the second, and so on.
    pub a: u32,
    /// The word at which the adapters' B begin, side by side.
    pub b: u32,
}

/// The LoRA ops that a GEMV fuses.
///
/// Buffers: reads `lora_weights` and `lora_adapters`, and writes `lora_mailboxes`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct FusedLora {
    /// The adapted layers. There is at least one.
    pub layers: Vec<FusedLoraLayer>,
    /// The sum of the layers' ranks.
    pub ranks: u32,
    /// The words in each half of `lora_mailboxes`.
    pub mailboxes: u32,
    /// The half that this dispatch uses, which must be clear. The dispatch clears the other half.
    pub half: u32,
}

/// The adapters of the outputs that one destination of a segment takes from one matrix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct FusedLoraLayer {
    /// The adapters' matrices.
    pub matrices: LoraMatrices,
    /// The sum of the ranks of the layers before this one.
    pub first_rank: u32,
    /// The index of the segment.
    pub segment: u32,
    /// 1 for the up matrix of a fused gate, and otherwise 0.
    pub matrix: u32,
    /// The first of the segment's outputs that belongs to the layer.
    pub first_output: u32,
    /// The number of those outputs.
    pub outputs: u32,
}
