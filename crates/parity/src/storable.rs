//! Keys and values that a cache can round in only one way, so that a lossy cache is held as tightly as an exact one.

use half::f16;
use weftline_kernels::{CacheEncoding, KvCache};

use crate::noise::Noise;

fn half(x: f32) -> f32 {
    f16::from_f32(x).to_f32()
}

/// One position's keys or values, of about unit size. Each is an f16. If `cache` is quantized, each is also far
/// from the midpoints of its block's grid, and the block's scale is far from those of f16.
pub fn row(noise: &mut Noise, cache: &KvCache) -> Vec<f32> {
    let mut row = vec![0.0; cache.width() as usize];
    for block in row.chunks_mut(cache.block() as usize) {
        match cache.encoding {
            CacheEncoding::F32 | CacheEncoding::F16 => block.fill_with(|| half(noise.normal())),
            // A block of zeros has no scale to divide by.
            _ if noise.below(16) == 0 => {}
            CacheEncoding::Q8_0 => eight_bits(noise, block),
            CacheEncoding::Q4_0 | CacheEncoding::Basis => four_bits(noise, block),
        }
    }
    row
}

/// Moves a [`row`] a fifth of a step of f16 away from zero, for a backend that computes it with some error.
/// It then rounds back whether conversions go to the nearest or towards zero, as WGSL allows.
pub fn nudged(row: Vec<f32>) -> Vec<f32> {
    row.into_iter().map(|x| x * (1.0 + 1.0 / 8192.0)).collect()
}

/// One position's values, so small that each block's scale in the quantized `cache` is an f16 subnormal.
pub fn row_with_subnormal_scales(noise: &mut Noise, cache: &KvCache) -> Vec<f32> {
    let (extreme_code, top) = if cache.encoding == CacheEncoding::Q8_0 { (127.0, 126) } else { (-8.0, 7) };
    let mut row = vec![0.0; cache.width() as usize];
    for block in row.chunks_mut(cache.block() as usize) {
        let scale = f16::from_bits(1 + noise.below(1023) as u16).to_f32() * noise.sign();
        block.fill_with(|| scale * (noise.below(2 * top + 1) as f32 - top as f32 + noise.between(-0.3, 0.3)));
        block[noise.below(block.len() as u32) as usize] = scale * extreme_code;
    }
    row
}

fn on_grid(noise: &mut Noise, block: &mut [f32], scale: f32, top: u32) {
    block.fill_with(|| {
        half(scale * (noise.below(2 * top + 1) as f32 - top as f32 + noise.between(-0.3, 0.3)))
    });
}

fn eight_bits(noise: &mut Noise, block: &mut [f32]) {
    let (peak, scale) = loop {
        let peak = half(noise.between(0.75, 2.0));
        let scale = f16::from_f32(peak / 127.0);
        let step = f16::from_bits(scale.to_bits() + 1).to_f32() - scale.to_f32();
        if (0.08..0.15).contains(&((peak / 127.0 - scale.to_f32()) / step)) {
            break (peak, scale.to_f32());
        }
    };
    on_grid(noise, block, scale, 126);
    block[noise.below(block.len() as u32) as usize] = peak * noise.sign();
}

fn four_bits(noise: &mut Noise, block: &mut [f32]) {
    let extreme = half(noise.between(0.75, 2.0)) * noise.sign();
    on_grid(noise, block, extreme / 8.0, 7);
    // This one would round to 8, which is no code.
    block[noise.below(block.len() as u32) as usize] = half(-extreme * 7.75 / 8.0);
    block[noise.below(block.len() as u32) as usize] = extreme;
}
