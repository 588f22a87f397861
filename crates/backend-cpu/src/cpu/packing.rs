//! Weight packing: the layout of weights in memory, which the GEMM and GEMV microkernels read.
//!
//! A matrix is divided into *panels*. A panel has as many rows as two SIMD vectors have lanes, and row `i` of a panel
//! is lane `i`. A microkernel therefore multiplies whole vectors of weights by one broadcast input, and never sums
//! across lanes.
//!
//! A *run* is 32 consecutive weights of a row. A *group* is the 16 or 32 weights that share a scale. A *block* is the
//! unit of a GGUF format, and has up to eight runs.
//!
//! A panel of floats is laid out as `[column][row]`. A quantized panel is a list of blocks. Each block has these
//! fields, with `[row]` as the innermost index of each:
//!
//! | Field | For each row | Present |
//! |---|---|---|
//! | scale | f16; bf16 for a power of two | always |
//! | minimum | f16 | with a minimum |
//! | group scales | a byte a group | in blocks of 256, and if they are floats |
//! | group minimums | a byte a group | in blocks of 256 with a minimum, unless both share a byte |
//! | codes | `bits` words of four bytes for each run of 32 | always |
//!
//! A run is eight *quads*. A quad is four consecutive codes, which unpack to one byte each. The bits of a code are
//! split into a low and a high *bit plane* of 8, 4, 2 or 1 bits. A word of a bit plane holds as many quads as fit,
//! with the first quad in the lowest bits of each byte.
//!
//! Codes of 6 bits unpack in fewer instructions without bit planes. Three words hold four quads: each word has one quad
//! in the low 6 bits of its bytes, and two bits of the fourth quad above those.
//!
//! A block of a codebook format is an f16 scale and then the words of its [`CodebookPlanes`], again with `[row]` as
//! the innermost index of each.

use half::{bf16, f16};
use weftline_gguf::{Block, CodebookPlanes, Coding, Format};

use super::simd::{Simd, WeightBytes};

/// The number of weights in a run, which is also the number of int8 activations that share a scale.
pub const RUN: usize = 32;

/// The zero point of a [centred](BlockLayout::is_centred) format.
pub const CENTRED_ZERO: u8 = 32;

/// The quantized formats. A kernel takes a format as a const generic index into this list.
pub const QUANTIZED: &[Format] = Format::ALL.split_at(3).1;

/// The number of formats that have kernels of their own. They come first in [`QUANTIZED`]. The rest have codebooks,
/// and share their kernels.
pub const SPECIALIZED: usize = {
    let mut count = 0;
    while QUANTIZED[count].codebook_planes().is_none() {
        count += 1;
    }
    count
};

/// Evaluates `$body` with the constant `$index` set to the index in [`QUANTIZED`] of `$format`, which must have no
/// codebook. The second form takes other formats, as the range of their indices and a list of the same.
macro_rules! specialize {
    ($format:expr, $index:ident => $body:expr) => {
        specialize!($format, $index => $body; 0..$crate::cpu::packing::SPECIALIZED; 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($format:expr, $index:ident => $body:expr; $range:expr; $($each:literal)*) => {{
        use $crate::cpu::packing::QUANTIZED;
        const { assert!(($range).end - ($range).start == [$($each),*].len(), "list an index for every format") };
        match $format {
            $(format if format == QUANTIZED[$each] => {
                const $index: usize = $each;
                $body
            })*
            format => unreachable!("{format} is not among these formats"),
        }
    }};
}
pub(super) use specialize;

/// The layout of one block of a quantized panel. Offsets and sizes are in bytes for each row of the panel.
#[derive(Clone, Copy, Debug)]
pub struct BlockLayout {
    pub coding: Coding,
    /// The runs in a block: 1, 2, 4 or 8.
    pub runs: usize,
    /// The bits of a code that are in the low bit plane.
    pub low: usize,
    /// The bits of a code that are in the high bit plane.
    pub high: usize,
    /// Whether a group's scale and minimum share a byte, with the minimum in the high nibble.
    pub shared_byte: bool,
    /// The offset of the group scales.
    pub group_scales: usize,
    /// The offset of the group minimums.
    pub group_mins: usize,
    /// The offset of the codes.
    pub codes: usize,
    /// The size of the whole block.
    pub size: usize,
    /// The range of the bytes that the codes unpack to.
    pub bytes: WeightBytes,
    /// The bits that an unpacked byte can fill.
    pub byte_bits: u32,
    /// The zero point: the unpacked byte that stands for a weight of zero.
    pub zero: u8,
    /// The byte that each code unpacks to, in a format with a lookup table.
    pub table: [u8; 16],
}

impl BlockLayout {
    /// The layout of `format`, which must be quantized.
    pub const fn of<S: Simd>(format: Format) -> Self {
        let coding = format.coding().expect("a quantized format");
        let runs = format.block_weights() / RUN;
        let bits = coding.bits as usize;
        let groups = if runs == 8 || coding.float_group_scales { runs * RUN / coding.group } else { 0 };
        let shared_byte = coding.has_min && coding.group == 16;
        let group_scales = if coding.has_min { 4 } else { 2 };
        let group_mins = group_scales + groups;
        let codes = group_mins + if coding.has_min && !shared_byte { groups } else { 0 };
        let (narrow_zero, byte_bits) = unsigned_bytes(coding);
        let (bytes, zero) = if byte_bits < 8 {
            (WeightBytes::Narrow, narrow_zero)
        } else {
            (WeightBytes::Full, S::FULL_ZERO)
        };
        let mut table = [0; 16];
        let mut code = 0;
        while code < 16 {
            table[code] = (coding.level(code as u8) as u8).wrapping_add(zero);
            code += 1;
        }
        let low = 1 << bits.ilog2();
        let size = match format.codebook_planes() {
            Some(planes) => 2 + 4 * planes.words,
            None => codes + runs * 4 * bits,
        };
        let high = bits - low;
        Self {
            coding,
            runs,
            low,
            high,
            shared_byte,
            group_scales,
            group_mins,
            codes,
            size,
            bytes,
            byte_bits,
            zero,
            table,
        }
    }

    /// Whether `quad` is the last quad of its group.
    pub const fn ends_group(&self, quad: usize) -> bool {
        (4 * quad + 4).is_multiple_of(self.coding.group)
    }

    /// Whether the sums of [`Simd::dot`] must be finished after `quad`, because the group ends or 16-bit sums could
    /// overflow.
    pub const fn ends_dots<S: Simd>(&self, quad: usize) -> bool {
        let are_short = S::SHORT_SUMS && matches!(self.bytes, WeightBytes::Narrow);
        self.ends_group(quad) || are_short && (quad + 1).is_multiple_of(128 >> self.byte_bits)
    }

    /// Whether the format takes the int8 microkernel that centres its 16-bit sums on the zero point. That needs 6-bit
    /// codes, and an integer scale for each 16 of them.
    pub const fn is_centred<S: Simd>(&self) -> bool {
        let Coding { group, has_min, float_group_scales, .. } = self.coding;
        S::SHORT_SUMS && self.zero == CENTRED_ZERO && group == 16 && !has_min && !float_group_scales
    }

    /// Writes `block` as row `row` of a panel's block.
    #[inline(always)]
    fn pack<S: Simd>(&self, block: &Block, row: usize, out: &mut [u8]) {
        let mut put = |offset: usize, bytes: &[u8]| {
            out[offset * S::PANEL + row * bytes.len()..][..bytes.len()].copy_from_slice(bytes);
        };
        match self.coding.power_of_two {
            true => put(0, &bf16::from_f32(block.scale).to_le_bytes()),
            false => put(0, &f16::from_f32(block.scale).to_le_bytes()),
        }
        if self.coding.has_min {
            put(2, &f16::from_f32(block.min).to_le_bytes());
        }
        for group in 0..self.group_mins - self.group_scales {
            let at = group * self.coding.group / 16;
            let scale = block.group_scales[at] as u8;
            let min = block.group_mins[at];
            put(self.group_scales + group, &[if self.shared_byte { scale | min << 4 } else { scale }]);
            if self.codes > self.group_mins {
                put(self.group_mins + group, &[min]);
            }
        }
        // Flipping the top bit moves 8-bit codes to the zero point that the instruction set needs.
        let flip = if self.low == 8 { u32::from_le_bytes([self.coding.zero ^ self.zero; 4]) } else { 0 };
        for (run, codes) in block.codes.as_chunks::<RUN>().0[..self.runs].iter().enumerate() {
            let mut words = [0; 8];
            for (quad, &codes) in codes.as_chunks().0.iter().enumerate() {
                let codes = u32::from_le_bytes(codes) ^ flip;
                if self.coding.bits == 6 {
                    pack_six_bits(codes, quad, &mut words);
                    continue;
                }
                words[quad * self.low / 8] |= (codes & mask(self.low)) << (quad * self.low % 8);
                if self.high > 0 {
                    let high = codes >> self.low & mask(self.high);
                    words[self.low + quad * self.high / 8] |= high << (quad * self.high % 8);
                }
            }
            for (index, word) in words[..self.low + self.high].iter().enumerate() {
                put(self.codes + 4 * (run * (self.low + self.high) + index), &word.to_le_bytes());
            }
        }
    }

    /// The codes of one run of a panel's block.
    #[inline(always)]
    pub fn run<'a, S: Simd>(&self, block: &'a [u8], run: usize) -> &'a [u8] {
        let size = 4 * (self.low + self.high);
        &block[(self.codes + run * size) * S::PANEL..][..size * S::PANEL]
    }

    /// One quad of a run, unpacked to [`BlockLayout::bytes`], for the rows in one `half` of the panel.
    #[inline(always)]
    pub fn quad<S: Simd>(&self, s: S, run: &[u8], quad: usize, half: usize) -> S::I {
        if self.coding.bits == 6 {
            return load_six_bits(s, run, quad, half);
        }
        let mut codes = load_bit_plane(s, run, self.low, quad, half);
        if self.high > 0 {
            let high = load_bit_plane(s, &run[4 * self.low * S::PANEL..], self.high, quad, half);
            codes = s.or(codes, s.shift_left(high, self.low));
        }
        if self.coding.table.is_some() { s.lookup(&self.table, codes) } else { codes }
    }

    /// The scale and the minimum of one group of a block, for the rows in one `half` of the panel.
    #[inline(always)]
    pub fn factors<S: Simd>(&self, s: S, block: &[u8], group: usize, half: usize) -> (S::F, S::F) {
        let field = |offset: usize, size: usize| &block[offset * S::PANEL + half * size * S::LANES..];
        let scale = if self.coding.power_of_two { s.load_bf16(field(0, 2)) } else { s.load_f16(field(0, 2)) };
        let min = if self.coding.has_min { s.load_f16(field(2, 2)) } else { s.splat(0.0) };
        if self.group_mins == self.group_scales {
            return (scale, min);
        }
        let byte = s.load_i8(field(self.group_scales + group, 1));
        if self.coding.float_group_scales {
            let float = s.as_float(s.and(s.shift_left(byte, 20), s.splat_int(0xff << 20)));
            return (s.mul(float, s.splat(Coding::FLOAT_SCALE_UNIT)), min);
        }
        let nibble = s.splat_int(15);
        let (group_scale, group_min) = match (self.shared_byte, self.coding.has_min) {
            (true, _) => (s.and(byte, nibble), s.and(s.shift_right(byte, 4), nibble)),
            (_, true) => (byte, s.load_i8(field(self.group_mins + group, 1))),
            _ => (byte, s.splat_int(0)),
        };
        (s.mul(scale, s.convert(group_scale)), s.mul(min, s.convert(group_min)))
    }

    /// The block's scale and the integer scale of one group, in a [centred](Self::is_centred) format.
    #[inline(always)]
    pub fn separate_scales<S: Simd>(&self, s: S, block: &[u8], group: usize, half: usize) -> (S::F, S::I) {
        let group_scales = &block[(self.group_scales + group) * S::PANEL..];
        (s.load_f16(&block[2 * half * S::LANES..]), s.load_i8(&group_scales[half * S::LANES..]))
    }
}

/// The zero point that makes every level of `coding` an unsigned byte, and the bits that such a byte can fill.
const fn unsigned_bytes(coding: Coding) -> (u8, u32) {
    let Some(levels) = coding.table else { return (coding.zero, coding.bits) };
    // All codebooks take the same bytes, so that they can share a microkernel.
    let mut zero = if coding.codebook.is_some() { 63 } else { 0 };
    let mut code = 0;
    while code < levels.len() {
        if levels[code].unsigned_abs() > zero {
            zero = levels[code].unsigned_abs();
        }
        code += 1;
    }
    (zero, zero.ilog2() + 2)
}

/// The lowest `bits` of each of four bytes.
#[inline(always)]
pub fn mask(bits: usize) -> u32 {
    0x0101_0101 * ((1 << bits) - 1)
}

/// One quad's bits from a bit plane of `bits` bits, for the rows in one `half` of the panel.
#[inline(always)]
fn load_bit_plane<S: Simd>(s: S, words: &[u8], bits: usize, quad: usize, half: usize) -> S::I {
    let word = s.load_quads(&words[4 * (quad * bits / 8 * S::PANEL + half * S::LANES)..]);
    s.and(s.shift_right(word, quad * bits % 8), s.splat_int(mask(bits) as i32))
}

/// Adds one quad of 6-bit `codes` to the `words` of its run.
#[inline(always)]
fn pack_six_bits(codes: u32, quad: usize, words: &mut [u32; 8]) {
    let words = &mut words[quad / 4 * 3..][..3];
    if quad % 4 < 3 {
        words[quad % 4] |= codes;
        return;
    }
    for (index, word) in words.iter_mut().enumerate() {
        *word |= (codes >> (2 * index) & mask(2)) << 6;
    }
}

/// One quad of a `run` of 6-bit codes, for the rows in one `half` of the panel.
#[inline(always)]
fn load_six_bits<S: Simd>(s: S, run: &[u8], quad: usize, half: usize) -> S::I {
    let words = &run[4 * (quad / 4 * 3 * S::PANEL + half * S::LANES)..];
    if quad % 4 < 3 {
        return s.and(s.load_quads(&words[4 * (quad % 4) * S::PANEL..]), s.splat_int(mask(6) as i32));
    }
    let mut codes = s.splat_int(0);
    for index in 0..3 {
        let shifted = s.shift_right(s.load_quads(&words[4 * index * S::PANEL..]), 6 - 2 * index);
        codes = s.or(codes, s.and(shifted, s.splat_int((mask(2) << (2 * index)) as i32)));
    }
    codes
}

/// The size of a panel whose rows have `columns` weights.
pub fn panel_bytes<S: Simd>(format: Format, columns: usize) -> usize {
    let block =
        if format.coding().is_some() { BlockLayout::of::<S>(format).size } else { format.block_bytes() };
    columns / format.block_weights() * block * S::PANEL
}

/// Packs `stored`, which is one row in the format of a GGUF file, as row `row` of `panel`.
pub fn pack_row<S: Simd>(format: Format, stored: &[u8], row: usize, panel: &mut [u8]) {
    fn floats<const N: usize>(stored: &[u8], rows: usize, row: usize, panel: &mut [u8]) {
        let columns = panel.as_chunks_mut::<N>().0.chunks_exact_mut(rows);
        columns.zip(stored.as_chunks().0).for_each(|(column, value)| column[row] = *value);
    }
    if let Some(planes) = format.codebook_planes() {
        return pack_codebook_row(format, planes, stored, S::PANEL, row, panel);
    }
    match format {
        Format::F32 => floats::<4>(stored, S::PANEL, row, panel),
        Format::F16 | Format::BF16 => floats::<2>(stored, S::PANEL, row, panel),
        _ => specialize!(format, F => QUANTIZED[F].for_each_block(stored, |index, block| {
            let layout = const { &BlockLayout::of::<S>(QUANTIZED[F]) };
            layout.pack::<S>(block, row, &mut panel[index * layout.size * S::PANEL..][..layout.size * S::PANEL]);
        })),
    }
}

/// Packs one row of a codebook format as row `row` of a panel of `rows` rows.
fn pack_codebook_row(
    format: Format,
    planes: CodebookPlanes,
    stored: &[u8],
    rows: usize,
    row: usize,
    panel: &mut [u8],
) {
    let block_bytes = (2 + 4 * planes.words) * rows;
    format.for_each_block(stored, |index, block| {
        let (scale, words) = planes.pack(block);
        let (scales, lines) = panel[index * block_bytes..][..block_bytes].split_at_mut(2 * rows);
        scales.as_chunks_mut().0[row] = scale.to_le_bytes();
        for (line, word) in lines.as_chunks_mut().0.chunks_exact_mut(rows).zip(words) {
            line[row] = word.to_le_bytes();
        }
    });
}
