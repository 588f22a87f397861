//! One run of a panel's weights, as the panel holds it or unpacked ahead.

use crate::cpu::layout::{Layout, RUN};
use crate::cpu::simd::Simd;

/// The vectors that a tile reads, each for the rows in one `half` of the panel.
pub trait Run: Copy {
    /// Four codes of each row, a byte each.
    fn quad<S: Simd>(self, s: S, layout: &Layout, quad: usize, half: usize) -> S::I;

    /// The scale and the minimum of the run's first or second group.
    fn factors<S: Simd>(self, s: S, layout: &Layout, group: usize, half: usize) -> (S::F, S::F);
}

#[derive(Clone, Copy)]
pub struct Packed<'a> {
    block: &'a [u8],
    codes: &'a [u8],
    /// Which of the block's groups is the run's first.
    group: usize,
}

impl<'a> Packed<'a> {
    #[inline(always)]
    pub fn of<S: Simd>(layout: &Layout, panel: &'a [u8], index: usize) -> Self {
        let size = layout.size * S::PANEL;
        let run = index % layout.runs;
        let block = &panel[index / layout.runs * size..][..size];
        Self { block, codes: layout.run::<S>(block, run), group: run * (RUN / layout.coding.group) }
    }
}

impl Run for Packed<'_> {
    #[inline(always)]
    fn quad<S: Simd>(self, s: S, layout: &Layout, quad: usize, half: usize) -> S::I {
        layout.quad(s, self.codes, quad, half)
    }

    #[inline(always)]
    fn factors<S: Simd>(self, s: S, layout: &Layout, group: usize, half: usize) -> (S::F, S::F) {
        layout.factors(s, self.block, self.group + group, half)
    }
}

/// Lines of a panel's width: eight quads, then each group's scale and minimum.
#[derive(Clone, Copy)]
pub struct Unpacked<'a>(pub &'a [f32]);

impl Unpacked<'_> {
    const FACTORS: usize = 8;

    pub const fn floats<S: Simd>() -> usize {
        (Self::FACTORS + 4) * S::PANEL
    }

    #[inline(always)]
    pub fn write<S: Simd>(s: S, layout: &Layout, run: Packed, out: &mut [f32]) {
        for half in 0..2 {
            for_each_quad!(QUAD => {
                s.store(&mut out[at::<S>(QUAD, half)..], s.as_float(run.quad(s, layout, QUAD, half)));
            });
            for group in 0..RUN / layout.coding.group {
                let (scale, min) = run.factors(s, layout, group, half);
                let line = Self::FACTORS + 2 * group;
                s.store(&mut out[at::<S>(line, half)..], scale);
                s.store(&mut out[at::<S>(line + 1, half)..], min);
            }
        }
    }
}

impl Run for Unpacked<'_> {
    #[inline(always)]
    fn quad<S: Simd>(self, s: S, _: &Layout, quad: usize, half: usize) -> S::I {
        s.as_bits(s.load(&self.0[at::<S>(quad, half)..]))
    }

    #[inline(always)]
    fn factors<S: Simd>(self, s: S, _: &Layout, group: usize, half: usize) -> (S::F, S::F) {
        let line = Self::FACTORS + 2 * group;
        (s.load(&self.0[at::<S>(line, half)..]), s.load(&self.0[at::<S>(line + 1, half)..]))
    }
}

#[inline(always)]
fn at<S: Simd>(line: usize, half: usize) -> usize {
    line * S::PANEL + half * S::LANES
}
