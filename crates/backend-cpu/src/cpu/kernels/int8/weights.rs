//! The weights that the int8 microkernel reads: one run of a panel, either still packed or unpacked in advance.

use crate::cpu::packing::{BlockLayout, RUN};
use crate::cpu::simd::Simd;

/// One run of a panel's weights. Each method returns vectors with a lane for each row in one `half` of the panel.
pub trait WeightRun: Copy {
    /// Four codes of each row, with one code in each byte.
    fn quad<S: Simd>(self, s: S, layout: &BlockLayout, quad: usize, half: usize) -> S::I;

    /// The scale and the minimum of the run's first or second group.
    fn factors<S: Simd>(self, s: S, layout: &BlockLayout, group: usize, half: usize) -> (S::F, S::F);

    /// The block's scale, and the integer scale of the run's first or second group. A
    /// [centred](BlockLayout::is_centred) format has these in the place of [`factors`](Self::factors).
    fn separate_scales<S: Simd>(self, s: S, layout: &BlockLayout, group: usize, half: usize) -> (S::F, S::I);
}

/// A run as the packed panel stores it.
#[derive(Clone, Copy)]
pub struct PackedRun<'a> {
    block: &'a [u8],
    codes: &'a [u8],
    /// The index within the block of the run's first group.
    group: usize,
}

impl<'a> PackedRun<'a> {
    /// Run `index` of `panel`.
    #[inline(always)]
    pub fn of<S: Simd>(layout: &BlockLayout, panel: &'a [u8], index: usize) -> Self {
        let size = layout.size * S::PANEL;
        let run = index % layout.runs;
        let block = &panel[index / layout.runs * size..][..size];
        Self { block, codes: layout.run::<S>(block, run), group: run * (RUN / layout.coding.group) }
    }
}

impl WeightRun for PackedRun<'_> {
    #[inline(always)]
    fn quad<S: Simd>(self, s: S, layout: &BlockLayout, quad: usize, half: usize) -> S::I {
        layout.quad(s, self.codes, quad, half)
    }

    #[inline(always)]
    fn factors<S: Simd>(self, s: S, layout: &BlockLayout, group: usize, half: usize) -> (S::F, S::F) {
        layout.factors(s, self.block, self.group + group, half)
    }

    #[inline(always)]
    fn separate_scales<S: Simd>(self, s: S, layout: &BlockLayout, group: usize, half: usize) -> (S::F, S::I) {
        layout.separate_scales(s, self.block, self.group + group, half)
    }
}

/// An unpacked run, in lines of a panel's width: eight lines of quads, and then the scale and the minimum of each
/// group, or its [separate scales](WeightRun::separate_scales).
#[derive(Clone, Copy)]
pub struct UnpackedRun<'a>(pub &'a [f32]);

impl UnpackedRun<'_> {
    /// The line at which the scales and minimums begin.
    const FACTORS: usize = 8;

    /// The number of lines in an unpacked run.
    pub const LINES: usize = Self::FACTORS + 4;

    /// The size of an unpacked run, in floats.
    pub const fn floats<S: Simd>() -> usize {
        Self::LINES * S::PANEL
    }

    /// Unpacks `run` into `out`.
    #[inline(always)]
    pub fn write<S: Simd>(s: S, layout: &BlockLayout, run: PackedRun, out: &mut [f32]) {
        for half in 0..2 {
            for_each_quad!(QUAD => {
                Self::write_quad(s, QUAD, half, run.quad(s, layout, QUAD, half), out);
            });
            for group in 0..RUN / layout.coding.group {
                let factors = if layout.is_centred::<S>() {
                    let (block_scale, group_scale) = run.separate_scales(s, layout, group, half);
                    (block_scale, s.as_float(group_scale))
                } else {
                    run.factors(s, layout, group, half)
                };
                Self::write_factors(s, group, half, factors, out);
            }
        }
    }

    /// Writes the `bytes` of one quad into the unpacked run `out`.
    #[inline(always)]
    pub fn write_quad<S: Simd>(s: S, quad: usize, half: usize, bytes: S::I, out: &mut [f32]) {
        s.store(&mut out[offset::<S>(quad, half)..], s.as_float(bytes));
    }

    /// The words that [`write_quad`](Self::write_quad) wrote, and whatever follows them.
    #[inline(always)]
    pub fn words<S: Simd>(&self, quad: usize, half: usize) -> &[u32] {
        bytemuck::cast_slice(&self.0[offset::<S>(quad, half)..])
    }

    /// Writes the scale and the minimum of one group into the unpacked run `out`.
    #[inline(always)]
    pub fn write_factors<S: Simd>(
        s: S,
        group: usize,
        half: usize,
        (scale, min): (S::F, S::F),
        out: &mut [f32],
    ) {
        let line = Self::FACTORS + 2 * group;
        s.store(&mut out[offset::<S>(line, half)..], scale);
        s.store(&mut out[offset::<S>(line + 1, half)..], min);
    }
}

impl WeightRun for UnpackedRun<'_> {
    #[inline(always)]
    fn quad<S: Simd>(self, s: S, _: &BlockLayout, quad: usize, half: usize) -> S::I {
        s.as_bits(s.load(&self.0[offset::<S>(quad, half)..]))
    }

    #[inline(always)]
    fn factors<S: Simd>(self, s: S, _: &BlockLayout, group: usize, half: usize) -> (S::F, S::F) {
        let line = Self::FACTORS + 2 * group;
        (s.load(&self.0[offset::<S>(line, half)..]), s.load(&self.0[offset::<S>(line + 1, half)..]))
    }

    #[inline(always)]
    fn separate_scales<S: Simd>(self, s: S, layout: &BlockLayout, group: usize, half: usize) -> (S::F, S::I) {
        let (block_scale, group_scale) = self.factors(s, layout, group, half);
        (block_scale, s.as_bits(group_scale))
    }
}

#[inline(always)]
fn offset<S: Simd>(line: usize, half: usize) -> usize {
    line * S::PANEL + half * S::LANES
}
