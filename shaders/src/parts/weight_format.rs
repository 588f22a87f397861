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
    /// A cheaper way to compute the entries of `table`, if there is one.
    pub linear_levels: Option<LinearLevels>,
    /// Whether `table` holds the levels of FP4 (E2M1), doubled, which a few instructions can compute too.
    pub is_fp4: bool,
    /// The codebook, in a format that stores indices. It takes the place of the codes, the table and the scales.
    pub codebook: Option<CodebookLookup>,
    /// The factor that undoes the shift of a signed code to the top of its byte.
    pub unit: Float,
    /// What a chunk's scale consists of.
    pub scales: ScaleLayout,
    /// The chunks whose scales share a word: 1, 2, 4 or 8.
    pub scales_per_word: u32,
    /// Whether each half of a chunk has its own scale.
    pub has_scale_per_half: bool,
    /// Whether a minimum is subtracted from each scaled code.
    pub has_min: bool,
    /// Whether eight chunks also share the scale and minimum of a super-block, as in the K-quants.
    pub has_super_blocks: bool,
}

/// Levels that are a sum with a term for each bit of their code.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct LinearLevels {
    /// The level of code 0.
    pub first: i32,
    /// What each bit of a code adds, from the lowest bit on.
    pub steps: Vec<i32>,
}

impl LinearLevels {
    /// Reads the terms from a table of `levels`, for codes of `bits` bits.
    pub fn new(levels: &[i8], bits: u32) -> Self {
        let first = i32::from(levels[0]);
        Self { first, steps: (0..bits).map(|bit| i32::from(levels[1 << bit]) - first).collect() }
    }
}

/// How the indices of a codebook format become weights. The planes are those of `weftline_gguf::CodebookPlanes`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct CodebookLookup {
    /// The quad of the buffer of weights at which the codebook begins.
    pub first_quad: u32,
    /// The indices of a chunk: 4 or 8.
    pub indices: u32,
    /// The bits of an index beyond its low byte.
    pub high_bits: u32,
    /// The levels of the eight 4-bit codes in an entry, or `None` if an entry holds four levels.
    pub levels: Option<LinearLevels>,
    /// For each run of four weights in a chunk, the bit of each byte that holds their signs, if there are signs.
    pub sign_shifts: Option<[u32; 8]>,
    /// The words that each block has before its signs.
    pub signs_at: u32,
    /// The words that each block has before the high bits of its indices.
    pub high_bits_at: u32,
    /// The words that each block has before its group scales.
    pub scales_at: u32,
    /// The words of a block, without its f16 scale.
    pub words: u32,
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
    /// An 8-bit float for each half of the chunk, as in `NVFP4`.
    FloatPerHalf,
    /// A byte, as in `IQ4_XS`.
    Byte,
    /// A byte for each half of the chunk, as in `Q6_K`.
    BytePerHalf,
    /// A byte for the scale and a byte for the minimum, as in `Q4_K`.
    ByteWithMin,
    /// Four bits for the scale and four for the minimum of each half of the chunk, as in `Q2_K`.
    NibblePerHalfWithMin,
}
