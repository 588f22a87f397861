//! Weight repacking: the layout of a weight row on the device, and the conversion from GGUF blocks to that layout.
//! The dequantization code in `parts/dequantize.wgsl` reads the layout, and describes it.

use half::{bf16, f16};
use weftline_gguf::{Block, Coding, Format};
use weftline_kernels::MatrixRows;
use weftline_shaders::parts::{
    ActivationEncoding, CodeField, LinearLevels, Quantization, ScaleLayout, WeightFormat,
};

use super::codebook;
use super::row_factor::{self, Float};

/// The weights in a chunk, which is the part of a row that one thread dequantizes at a time.
pub const CHUNK: u32 = 32;

/// The layout of weight rows of one format and length. A row is a run of planes, each with an entry for every chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RowLayout {
    pub format: Format,
    pub chunks: u32,
}

impl RowLayout {
    pub fn new(format: Format, columns: u32) -> Self {
        Self { format, chunks: columns.div_ceil(CHUNK) }
    }

    /// The bits of a weight's code, and so about the words that a thread loads for a chunk.
    pub fn bits(self) -> u32 {
        self.format.coding().map_or(8 * self.format.block_bytes() as u32, |coding| coding.bits)
    }

    /// Whether eight chunks share the scale of a super-block, beside their own scales.
    fn has_super_blocks(self) -> bool {
        self.format.block_weights() == 256
    }

    /// The bytes of a chunk's own scale and minimum.
    fn scale_bytes(self) -> u32 {
        match self.format.coding() {
            None => 0,
            Some(coding) if coding.has_min && !self.has_super_blocks() => 4,
            Some(_) => 2,
        }
    }

    /// The chunks that share one entry of the plane of scales.
    fn chunks_per_scale(self) -> u32 {
        if self.has_group_scales() { 1 } else { (self.format.block_weights() as u32).div_ceil(CHUNK) }
    }

    /// Whether the plane of scales holds group scales, and not the scales of blocks.
    fn has_group_scales(self) -> bool {
        self.has_super_blocks() || self.format.coding().is_some_and(|coding| coding.float_group_scales)
    }

    /// The length of a repacked row in bytes, which is a multiple of 16.
    pub fn row_bytes(self) -> u32 {
        let (_, floats_at) = self.floats();
        let float_bytes = match self.format.coding() {
            None => 4 * self.bits() * self.chunks,
            Some(coding) if coding.float_group_scales => 0,
            Some(coding) if coding.codebook.is_some() => self.chunks / 8 * 2,
            _ if self.has_super_blocks() => self.chunks / 8 * 4,
            _ => self.chunks / self.chunks_per_scale() * self.scale_bytes(),
        };
        (floats_at + float_bytes).next_multiple_of(16)
    }

    /// The length of a repacked row in quads of words, the unit in which kernels load weights.
    pub fn row_quads(self) -> u32 {
        self.row_bytes() / 16
    }

    /// A power of two that bounds a weight, in units of the largest block scale or minimum of its row. Scales are
    /// stored at the top of the range of f16, so a weight is divided by this before it goes into an f16 tile.
    fn headroom(self) -> u32 {
        // Group scales that are floats are not scaled up, and their weights already fit.
        let Some(coding) = self.format.coding().filter(|coding| !coding.float_group_scales) else { return 1 };
        let levels = if coding.table.is_some() { 128 } else { 1 << coding.bits };
        let group_scales = if self.has_super_blocks() { 128 } else { 1 };
        levels * group_scales
    }

    /// Describes the format to a kernel that multiplies in `encoding`.
    pub fn describe(self, encoding: ActivationEncoding) -> WeightFormat {
        WeightFormat {
            name: self.format.to_string(),
            quads: self.bits() / 4,
            headroom: if encoding == ActivationEncoding::F16 { self.headroom() } else { 1 },
            quantization: self.format.coding().map(|coding| self.describe_quantization(coding)),
        }
    }

    fn describe_quantization(self, coding: Coding) -> Quantization {
        // A signed level is unpacked to the top of its byte, where it needs no sign extension.
        let raised = if coding.zero == 0 { 0 } else { 8 - coding.bits };
        let has_scale_per_half = coding.group == 16;
        let scales = if self.has_super_blocks() {
            match (has_scale_per_half, coding.has_min) {
                (false, false) => ScaleLayout::Byte,
                (false, true) => ScaleLayout::ByteWithMin,
                (true, false) => ScaleLayout::BytePerHalf,
                (true, true) => ScaleLayout::NibblePerHalfWithMin,
            }
        } else if coding.float_group_scales {
            ScaleLayout::FloatPerHalf
        } else if coding.power_of_two {
            ScaleLayout::PowerOfTwo
        } else if coding.has_min {
            ScaleLayout::F16WithMin
        } else {
            ScaleLayout::F16
        };
        Quantization {
            bits: coding.bits,
            codes: std::array::from_fn(|run| {
                let used = fields(coding.bits).into_iter().filter(|field| field.bits > 0);
                used.map(|field| field.locate(run as u32, raised)).collect()
            }),
            table: coding.table.map(|&levels| bytemuck::cast(levels)),
            linear_levels: coding
                .table
                .filter(|_| coding.bits == 1)
                .map(|levels| LinearLevels::new(levels, 1)),
            is_fp4: matches!(self.format, Format::MXFP4 | Format::NVFP4),
            codebook: self.format.codebook_planes().map(codebook::describe),
            unit: (1.0 / (1 << raised) as f32).into(),
            scales,
            scales_per_word: 4 / self.scale_bytes() * self.chunks_per_scale(),
            has_scale_per_half,
            has_min: coding.has_min,
            has_super_blocks: self.has_super_blocks(),
        }
    }

    /// Repacks row `index` of `matrix` into `row`, which is zeroed and [`row_bytes`](Self::row_bytes) long. Returns the
    /// row factor, by which the kernels multiply what they compute from `row`.
    pub fn repack(self, matrix: &dyn MatrixRows, index: u32, row: &mut [u8]) -> f32 {
        self.arrange_planes(matrix, index, row);
        let (float, start) = self.floats();
        let unit = self.format.codebook_planes().map_or(1.0, |planes| planes.codebook.scale_unit());
        float.map_or(1.0, |float| row_factor::scale_up(float, &mut row[start as usize..])) * unit
    }

    /// The type of a row's floats if it has any, and the byte at which those floats begin. They run to the end of
    /// the row.
    fn floats(self) -> (Option<Float>, u32) {
        if let Some(planes) = self.format.codebook_planes() {
            return (Some(Float::F16), self.chunks / 8 * 4 * planes.words as u32);
        }
        let codes = 4 * self.bits() * self.chunks;
        match (self.format, self.format.coding()) {
            (Format::F16, _) => (Some(Float::F16), 0),
            (Format::BF16, _) => (Some(Float::BF16), 0),
            (_, None) => (Some(Float::F32), 0),
            (_, Some(coding)) if coding.power_of_two => (Some(Float::BF16), codes),
            _ if self.has_group_scales() => {
                (self.has_super_blocks().then_some(Float::F16), codes + self.scale_bytes() * self.chunks)
            }
            _ => (Some(Float::F16), codes),
        }
    }

    /// Moves the codes and scales of one row of `matrix` into their planes.
    fn arrange_planes(self, matrix: &dyn MatrixRows, row_index: u32, row: &mut [u8]) {
        let Some(coding) = self.format.coding() else {
            let planes = self.bits() as usize / 4;
            for (index, quad) in matrix.float_row(row_index).chunks(16).enumerate() {
                row[16 * (index % planes * self.chunks as usize + index / planes)..][..quad.len()]
                    .copy_from_slice(quad);
            }
            return;
        };
        if let Some(planes) = self.format.codebook_planes() {
            return codebook::arrange_planes(planes, self.chunks as usize / 8, matrix, row_index, row);
        }
        match coding.bits {
            1 => self.repack_blocks::<1>(coding, matrix, row_index, row),
            2 => self.repack_blocks::<2>(coding, matrix, row_index, row),
            3 => self.repack_blocks::<3>(coding, matrix, row_index, row),
            4 => self.repack_blocks::<4>(coding, matrix, row_index, row),
            5 => self.repack_blocks::<5>(coding, matrix, row_index, row),
            6 => self.repack_blocks::<6>(coding, matrix, row_index, row),
            _ => self.repack_blocks::<8>(coding, matrix, row_index, row),
        }
    }

    /// Repacks a quantized row. With the width of a code as a constant, the packing loops become a few vector
    /// instructions.
    fn repack_blocks<const BITS: usize>(
        self,
        coding: Coding,
        matrix: &dyn MatrixRows,
        row_index: u32,
        row: &mut [u8],
    ) {
        let chunks = self.chunks as usize;
        let per_block = self.format.block_weights() / CHUNK as usize;
        let (codes, scales) = row.split_at_mut(4 * BITS * chunks);
        let scale_bytes = self.scale_bytes() as usize;
        let (scales, blocks) = scales.split_at_mut(chunks / self.chunks_per_scale() as usize * scale_bytes);
        let has_group_scales = self.has_group_scales();
        matrix.for_each_block(row_index, &mut |index, block| {
            let [scale, min] = [block.scale, block.min].map(|x| f16::from_f32(x).to_bits());
            let scale = if coding.power_of_two { bf16::from_f32(block.scale).to_bits() } else { scale };
            let pair = (u32::from(scale) | u32::from(min) << 16).to_le_bytes();
            for (within, chunk_codes) in block.codes.as_chunks().0[..per_block].iter().enumerate() {
                let chunk = index * per_block + within;
                let words = pack::<BITS>(chunk_codes, coding.zero);
                for quad in 0..BITS / 4 {
                    codes[16 * (quad * chunks + chunk)..][..16].copy_from_slice(&words[16 * quad..][..16]);
                }
                for word in BITS / 4 * 4..BITS {
                    codes[4 * (word * chunks + chunk)..][..4].copy_from_slice(&words[4 * word..][..4]);
                }
                if has_group_scales {
                    scales[2 * chunk..][..2].copy_from_slice(&group_scales(coding, block, 2 * within));
                }
            }
            match (has_group_scales, coding.has_min) {
                (false, false) => scales[2 * index..][..2].copy_from_slice(&pair[..2]),
                (false, true) => scales[4 * index..][..4].copy_from_slice(&pair),
                _ if coding.float_group_scales => {}
                _ => blocks[4 * index..][..4].copy_from_slice(&pair),
            }
        });
    }
}

/// Some bits of every code of a chunk. A field of `bits` bits fills as many words: the first four codes take the
/// lowest bits of each byte of the first word, the next four those of the second word, and so on, after which the
/// codes start again at the first word with the bits above.
struct Field {
    bits: u32,
    /// The first of the field's words among the chunk's codes.
    word: u32,
    /// The lowest bit of a code that belongs to the field.
    low: u32,
}

impl Field {
    /// How a kernel extracts this field of codes `4 * run` to `4 * run + 3`, shifted left by `raised` in their bytes.
    fn locate(self, run: u32, raised: u32) -> CodeField {
        let stored_bit = run / self.bits * self.bits;
        let unpacked_bit = self.low + raised;
        CodeField {
            word: self.word + run % self.bits,
            shift: stored_bit as i32 - unpacked_bit as i32,
            mask: (((1 << self.bits) - 1) << unpacked_bit) * 0x0101_0101,
        }
    }
}

/// Cuts a code into two fields of 8, 4, 2, 1 or 0 bits, so that no field straddles two bytes. The result is an array
/// because the compiler unrolls a loop over it, and does not unroll a filter.
#[inline(always)]
fn fields(bits: u32) -> [Field; 2] {
    let top = 1 << bits.ilog2();
    let rest = bits - top;
    [Field { bits: top, word: 0, low: rest }, Field { bits: rest, word: top, low: 0 }]
}

/// Packs the codes of one chunk. Flipping the bit of `zero` turns a code into its level, in two's complement.
#[inline(always)]
fn pack<const BITS: usize>(codes: &[u8; 32], zero: u8) -> [u8; 32] {
    const EACH_BYTE: u32 = 0x0101_0101;
    let runs: [u32; 8] = bytemuck::cast(*codes);
    let mut words = [0_u32; 8];
    for Field { bits, word, low } in fields(BITS as u32) {
        if bits == 0 {
            continue;
        }
        let mask = EACH_BYTE * ((1 << bits) - 1);
        for run in 0..8 {
            let levels = runs[run as usize] ^ (EACH_BYTE * u32::from(zero));
            words[(word + run % bits) as usize] |= (levels >> low & mask) << (run / bits * bits);
        }
    }
    bytemuck::cast(words)
}

/// The scales and minimums of groups `first` and `first + 1`, in two bytes.
fn group_scales(coding: Coding, block: &Block, first: usize) -> [u8; 2] {
    let scales = [block.group_scales[first] as u8, block.group_scales[first + 1] as u8];
    let mins = [block.group_mins[first], block.group_mins[first + 1]];
    match (coding.has_min, coding.group) {
        (false, _) => scales,
        (true, 16) => [scales, mins].map(|[low, high]| low | high << 4),
        (true, _) => [scales[0], mins[0]],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repacked_row_is_at_most_a_tenth_larger_than_in_its_file() {
        for &format in Format::ALL {
            let repacked = u64::from(RowLayout::new(format, 8192).row_bytes());
            assert!(10 * repacked <= 11 * format.bytes_for(8192), "{format} takes {repacked} bytes");
        }
    }
}
