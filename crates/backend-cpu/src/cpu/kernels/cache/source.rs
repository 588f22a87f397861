//! How attention reads a cache, a plane of a page at a time. Floats are multiplied where they lie. Codes are
//! decoded first, into a tile that stays in the first-level cache and serves all of a task's queries.

use bytemuck::cast_slice;
use half::f16;
use weftline_kernels::{CacheEncoding, KvCache, KvCacheId};

use super::basis::Rebuild;
use super::{Plane, codes, plane_bytes};
use crate::cpu::kernels::float::{Lines, accumulate};
use crate::cpu::simd::Simd;
use crate::host::{Memory, PAGE, Pass, Span};

/// One cache in one pass.
#[derive(Clone, Copy)]
pub struct Source<'a> {
    pub pass: &'a Pass<'a>,
    pub memory: &'a Memory,
    pub id: KvCacheId,
    pub cache: KvCache,
    pub basis: Option<Rebuild<'a>>,
}

/// The lines of a plane.
pub enum Tile<'a> {
    F32(Lines<'a, f32>),
    F16(Lines<'a, f16>),
}

impl<'a> Source<'a> {
    #[inline(always)]
    pub fn page(&self, span: &Span, position: usize) -> &'a [u8] {
        self.memory.page(self.id, self.pass.page(span, self.cache.group, position))
    }

    /// One plane of the page that holds `position`, and the rest of that page.
    #[inline(always)]
    pub fn plane(&self, span: &Span, head: usize, plane: Plane, position: usize) -> &'a [u8] {
        &self.page(span, position)[(2 * head + plane as usize) * plane_bytes(self.cache)..]
    }

    /// The lines of a plane of the page from position `top`. Reading them fetches a plane from `next` on.
    #[inline(always)]
    pub fn tile<S: Simd>(
        &self,
        s: S,
        span: &Span,
        (head, plane, top): (usize, Plane, usize),
        next: &[u8],
        decoded: &'a mut [f32],
    ) -> Tile<'a> {
        let stored = self.plane(span, head, plane, top);
        let next = next.as_ptr();
        let size = self.cache.head_size as usize;
        let (depth, stride) = if plane == Plane::Keys { (size, PAGE) } else { (PAGE, size) };
        match self.cache.encoding {
            CacheEncoding::F32 => Tile::F32(Lines { elements: cast_slice(stored), stride, depth, next }),
            CacheEncoding::F16 => Tile::F16(Lines { elements: cast_slice(stored), stride, depth, next }),
            _ => {
                let stride = stride.next_multiple_of(S::PANEL);
                codes::unpack(s, self.cache, plane, stored, next, decoded, stride);
                if let Some(basis) = &self.basis {
                    basis.apply(s, self, span, (head, plane, top), decoded, stride);
                }
                Tile::F32(Lines { elements: decoded, stride, depth, next: decoded.as_ptr().cast() })
            }
        }
    }
}

impl Tile<'_> {
    /// [`accumulate`] over some of its lines, a panel's width from `column`.
    #[inline(always)]
    pub fn accumulate<'r, S: Simd>(
        &self,
        s: S,
        (lines, column): (std::ops::Range<usize>, usize),
        count: usize,
        row: impl Fn(usize) -> &'r [f32],
        sums: &mut [f32],
        stride: usize,
    ) {
        match self {
            Self::F32(all) => accumulate(s, all.part(lines, column), count, row, sums, stride),
            Self::F16(all) => accumulate(s, all.part(lines, column), count, row, sums, stride),
        }
    }
}
