//! The inverse of [weight packing](super::packing). It lets a split model stream the CPU's weights to a GPU without
//! keeping a second copy of them.

use std::borrow::Cow;

use half::{bf16, f16};
use weftline_gguf::CodebookPlanes;
use weftline_kernels::{Block, MatrixRows};

use super::packing::{BlockLayout, RUN, mask, specialize};
use super::simd::Simd;
use super::weights::PackedMatrix;

const CACHE_LINE: usize = 64;

/// The rows of a matrix that is packed for the instruction set `S`.
pub struct PackedRows<'a, S> {
    pub s: S,
    pub matrix: PackedMatrix<'a>,
}

impl<S: Simd> MatrixRows for PackedRows<'_, S> {
    fn for_each_block(&self, row: u32, visit: &mut dyn FnMut(usize, &Block)) {
        let panel = self.matrix.panel(row as usize / S::PANEL);
        let row = row as usize % S::PANEL;
        // A row touches every cache line of its panel, so each row prefetches its share of the next panel.
        let ahead = panel.as_ptr_range().end.wrapping_add(row * panel.len() / S::PANEL);
        let mut block = Block::default();
        if let Some(planes) = self.matrix.format.codebook_planes() {
            for (index, packed) in panel.chunks_exact((2 + 4 * planes.words) * S::PANEL).enumerate() {
                unpack_codebook(planes, packed, S::PANEL, row, &mut block);
                visit(index, &block);
            }
            return;
        }
        let s = self.s;
        specialize!(self.matrix.format, F => vectorized!(s, {
            let layout = const { &BlockLayout::of::<S>(QUANTIZED[F]) };
            for (index, packed) in panel.chunks_exact(layout.size * S::PANEL).enumerate() {
                for offset in (0..layout.size).step_by(CACHE_LINE) {
                    s.prefetch(ahead.wrapping_add(index * layout.size + offset));
                }
                unpack::<S>(layout, packed, row, &mut block);
                visit(index, &block);
            }
        }));
    }

    fn float_row(&self, row: u32) -> Cow<'_, [u8]> {
        fn gather<const N: usize>(panel: &[u8], rows: usize, row: usize) -> Vec<u8> {
            let columns = panel.as_chunks::<N>().0.chunks_exact(rows);
            columns.map(|column| column[row]).collect::<Vec<_>>().into_flattened()
        }
        let panel = self.matrix.panel(row as usize / S::PANEL);
        let row = row as usize % S::PANEL;
        match self.matrix.format.block_bytes() {
            4 => gather::<4>(panel, S::PANEL, row).into(),
            _ => gather::<2>(panel, S::PANEL, row).into(),
        }
    }
}

/// [`unpack`] for a codebook format, in a panel of `rows` rows.
fn unpack_codebook(planes: CodebookPlanes, packed: &[u8], rows: usize, row: usize, block: &mut Block) {
    let (scales, lines) = packed.split_at(2 * rows);
    let mut words = [0; CodebookPlanes::MAX_WORDS];
    for (word, line) in words.iter_mut().zip(lines.as_chunks().0.chunks_exact(rows)) {
        *word = u32::from_le_bytes(line[row]);
    }
    planes.unpack(u16::from_le_bytes(scales.as_chunks().0[row]), &words, block);
}

/// Reads row `row` of a panel's block `packed` into `block`.
#[inline(always)]
fn unpack<S: Simd>(layout: &BlockLayout, packed: &[u8], row: usize, block: &mut Block) {
    let coding = layout.coding;
    let byte = |offset: usize| packed[offset * S::PANEL + row];
    let float = |offset: usize| u16::from_le_bytes(packed[offset * S::PANEL..].as_chunks().0[row]);
    let word = |offset: usize| u32::from_le_bytes(packed[offset * S::PANEL..].as_chunks().0[row]);

    block.scale = match coding.power_of_two {
        true => bf16::from_bits(float(0)).to_f32(),
        false => f16::from_bits(float(0)).to_f32(),
    };
    if coding.has_min {
        block.min = f16::from_bits(float(2)).to_f32();
    }
    let repeats = coding.group / 16;
    for group in 0..layout.group_mins - layout.group_scales {
        let stored = byte(layout.group_scales + group);
        let entries = group * repeats..(group + 1) * repeats;
        if layout.shared_byte {
            block.group_scales[entries.clone()].fill((stored & 15) as i8);
            block.group_mins[entries].fill(stored >> 4);
        } else {
            block.group_scales[entries.clone()].fill(stored as i8);
            if coding.has_min {
                block.group_mins[entries].fill(byte(layout.group_mins + group));
            }
        }
    }

    let BlockLayout { low, high, .. } = *layout;
    let flip = if low == 8 { u32::from_le_bytes([coding.zero ^ layout.zero; 4]) } else { 0 };
    for (run, codes) in block.codes.as_chunks_mut::<RUN>().0[..layout.runs].iter_mut().enumerate() {
        let run_word = |index: usize| word(layout.codes + 4 * (run * (low + high) + index));
        let mut quads = [0_u32; 8];
        for (quad, bits) in quads.iter_mut().enumerate() {
            if coding.bits == 6 {
                *bits = unpack_six_bits(run_word, quad);
                continue;
            }
            *bits = (run_word(quad * low / 8) >> (quad * low % 8) & mask(low)) ^ flip;
            if high > 0 {
                *bits |= (run_word(low + quad * high / 8) >> (quad * high % 8) & mask(high)) << low;
            }
        }
        *codes = bytemuck::cast(quads.map(u32::to_le));
    }
}

/// One quad of a run of 6-bit codes, where `word` gives each word of the run by its index.
#[inline(always)]
fn unpack_six_bits(word: impl Fn(usize) -> u32, quad: usize) -> u32 {
    let first = quad / 4 * 3;
    if quad % 4 < 3 {
        return word(first + quad % 4) & mask(6);
    }
    let two_bits = |index: usize| (word(first + index) >> 6 & mask(2)) << (2 * index);
    two_bits(0) | two_bits(1) | two_bits(2)
}
