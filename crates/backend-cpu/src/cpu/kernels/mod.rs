//! The arithmetic. Each kernel is written once, over [`Simd`](super::simd::Simd).
#![allow(clippy::needless_range_loop, reason = "kernels index several arrays of registers alike")]

/// Runs statements compiled for the instruction set of `$s`.
macro_rules! vectorized {
    ($s:expr, $body:expr) => {
        $s.run(
            #[inline(always)]
            || $body,
        )
    };
}

/// Repeats `$body` for each quad of a run, so that every shift and offset is a constant.
macro_rules! for_each_quad {
    ($quad:ident => $body:block) => {
        for_each_quad!($quad => $body; 0 1 2 3 4 5 6 7)
    };
    ($quad:ident => $body:block; $($each:literal)*) => {$({
        const $quad: usize = $each;
        $body
    })*};
}

pub mod attention;
pub mod bandwidth;
pub mod cache;
mod float;
mod int8;
pub mod panel;
pub mod products;
pub mod recurrent;
pub mod rowwise;

use bytemuck::Zeroable;
use weftline_kernels::{Error, Result};

/// How far ahead of its reading a kernel asks for weights, in bytes.
const AHEAD: usize = 4096;

/// Rows of floats, one after another.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub values: &'a [f32],
    pub width: usize,
}

impl<'a> Table<'a> {
    #[inline(always)]
    pub fn row(&self, index: usize) -> &'a [f32] {
        &self.values[index * self.width..][..self.width]
    }
}

/// The first `length` of `workspace`, which grows if it must.
pub fn at_least<T: Zeroable + Clone>(workspace: &mut Vec<T>, length: usize) -> Result<&mut [T]> {
    let missing = length.saturating_sub(workspace.len());
    workspace.try_reserve(missing).map_err(|_| Error::OutOfMemory("activations".into()))?;
    workspace.resize(workspace.len() + missing, T::zeroed());
    Ok(&mut workspace[..length])
}
