//! Describes a repacked weight format to the dequantization code in `wgsl/parts/dequantize.wgsl`.

use serde::Serialize;

use crate::Float;

/// How the weights of one format are stored on the device, in chunks of 32.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct WeightFormat {
    /// The GGUF name, such as `Q4_K`. The names of the format's WGSL struct and functions end with it.
    pub name: String,
    /// The planes of four words in a row. Such a plane holds four bits of each weight.
    pub quads: u32,
    /// Dequantized weights are divided by this power of two, so that they fit in an f16 tile.
    pub headroom: u32,
    /// How codes become weights. It is `None` for `F32`, `F16` and `BF16`.
    pub quantization: Option<Quantization>,
}

/// How the codes and scales of a quantized format become weights.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct Quantization {
    /// The bits of a code, which is also the number of words that a chunk's codes fill.
    pub bits: u32,
    /// For each run of four weights in a chunk, the fields that make up its codes.
    pub codes: [Vec<CodeField>; 8],
    /// The lookup table from 4-bit codes to 16 signed bytes, in a format whose levels are not evenly spaced.
    pub table: Option<[u32; 4]>,
    /// The factor that undoes the shift of a signed code to the top of its byte.
    pub unit: Float,
    /// What a chunk's scale consists of.
    pub scales: ScaleLayout,
    /// The chunks whose scales share a word: 1 or 2.
    pub scales_per_word: u32,
    /// Whether each half of a chunk has its own scale.
    pub has_scale_per_half: bool,
    /// Whether a minimum is subtracted from each scaled code.
    pub has_min: bool,
    /// Whether eight chunks also share the scale and minimum of a super-block, as in the K-quants.
    pub has_super_blocks: bool,
}

/// Some bits of four codes, which `(word >> shift) & mask` moves to their place in four bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct CodeField {
    /// The index of the word among the chunk's codes.
    pub word: u32,
    /// The shift to the right. A negative one is a shift to the left.
    pub shift: i32,
    /// The field's bits in each of the four bytes.
    pub mask: u32,
}

/// What the scale of a chunk consists of. Bytes and nibbles multiply the f16 scale and minimum of a super-block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum ScaleLayout {
    /// An f16 scale, as in `Q8_0`.
    F16,
    /// An f16 scale and an f16 minimum, as in `Q4_1`.
    F16WithMin,
    /// A power of two, stored as a bf16, as in `MXFP4`.
    PowerOfTwo,
    /// A byte, as in `IQ4_XS`.
    Byte,
    /// A byte for each half of the chunk, as in `Q6_K`.
    BytePerHalf,
    /// A byte for the scale and a byte for the minimum, as in `Q4_K`.
    ByteWithMin,
    /// Four bits for the scale and four for the minimum of each half of the chunk, as in `Q2_K`.
    NibblePerHalfWithMin,
}
