//! Keys and values that a KV cache can quantize in only one way, so that a lossy cache is tested as tightly as an
//! exact one.

use half::f16;
use weftline_kernels::{CacheEncoding, KvCache};

use crate::rng::Rng;

fn half(x: f32) -> f32 {
    f16::from_f32(x).to_f32()
}

/// One position's keys or values, of about unit magnitude. Each number is exactly an f16. If `cache` is quantized,
/// each number is also far from the midpoints of its block's grid, and the block's scale is far from the midpoints
/// of f16.
pub fn row(rng: &mut Rng, cache: &KvCache) -> Vec<f32> {
    let mut row = vec![0.0; cache.width() as usize];
    for block in row.chunks_mut(cache.block() as usize) {
        match cache.encoding {
            CacheEncoding::F32 | CacheEncoding::F16 => block.fill_with(|| half(rng.normal())),
            // A block of zeros has no scale to divide by.
            _ if rng.below(16) == 0 => {}
            CacheEncoding::Q8_0 => eight_bits(rng, block),
            CacheEncoding::Q4_0 | CacheEncoding::Basis => four_bits(rng, block),
        }
    }
    row
}

/// Moves a [`row`] a fifth of an f16 step away from zero, for a backend that computes the row with some error. The
/// row then rounds back whether conversions round to nearest or towards zero, both of which WGSL allows.
pub fn nudged(row: Vec<f32>) -> Vec<f32> {
    row.into_iter().map(|x| x * (1.0 + 1.0 / 8192.0)).collect()
}

/// One position's values, so small that each block's scale in the quantized `cache` is an f16 subnormal.
pub fn row_with_subnormal_scales(rng: &mut Rng, cache: &KvCache) -> Vec<f32> {
    let (extreme_code, top) = if cache.encoding == CacheEncoding::Q8_0 { (127.0, 126) } else { (-8.0, 7) };
    let mut row = vec![0.0; cache.width() as usize];
    for block in row.chunks_mut(cache.block() as usize) {
        let scale = f16::from_bits(1 + rng.below(1023) as u16).to_f32() * rng.sign();
        block.fill_with(|| scale * (rng.below(2 * top + 1) as f32 - top as f32 + rng.between(-0.3, 0.3)));
        block[rng.below(block.len() as u32) as usize] = scale * extreme_code;
    }
    row
}

fn on_grid(rng: &mut Rng, block: &mut [f32], scale: f32, top: u32) {
    block.fill_with(|| half(scale * (rng.below(2 * top + 1) as f32 - top as f32 + rng.between(-0.3, 0.3))));
}

fn eight_bits(rng: &mut Rng, block: &mut [f32]) {
    let (peak, scale) = loop {
        let peak = half(rng.between(0.75, 2.0));
        let scale = f16::from_f32(peak / 127.0);
        let step = f16::from_bits(scale.to_bits() + 1).to_f32() - scale.to_f32();
        if (0.08..0.15).contains(&((peak / 127.0 - scale.to_f32()) / step)) {
            break (peak, scale.to_f32());
        }
    };
    on_grid(rng, block, scale, 126);
    block[rng.below(block.len() as u32) as usize] = peak * rng.sign();
}

fn four_bits(rng: &mut Rng, block: &mut [f32]) {
    let extreme = half(rng.between(0.75, 2.0)) * rng.sign();
    on_grid(rng, block, extreme / 8.0, 7);
    // This value would round to 8, which is not a valid code, so the quantizer must clamp it.
    block[rng.below(block.len() as u32) as usize] = half(-extreme * 7.75 / 8.0);
    block[rng.below(block.len() as u32) as usize] = extreme;
}
