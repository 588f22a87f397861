//! Quantization and dequantization of one plane of a quantized KV cache.
//!
//! A plane holds its lines of codes, and then its f16 scales as `[block][token]`. An 8-bit code is a signed byte.
//! With 4-bit codes, two neighbouring lines share their bytes, and the even line is in the low half of each byte.

use weftline_kernels::{CacheEncoding, KvCache};

use super::Plane;
use crate::cpu::simd::Simd;
use crate::host::{PAGE, quantize};

/// The bytes of a plane's codes.
#[inline(always)]
pub fn code_bytes(cache: KvCache) -> usize {
    let count = PAGE * cache.head_size as usize;
    if cache.encoding == CacheEncoding::Q8_0 { count } else { count / 2 }
}

/// Quantizes `head`, which is one token's key or value, into the plane `stored`.
pub fn write<S: Simd>(s: S, cache: KvCache, plane: Plane, token: usize, head: &[f32], stored: &mut [u8]) {
    let block = cache.block() as usize;
    let (lines, scales) = stored.split_at_mut(code_bytes(cache));
    vectorized!(s, {
        for (index, values) in head.chunks_exact(block).enumerate() {
            let codes = &mut [0; 32][..block];
            let scale = quantize::block(cache.encoding, values, codes);
            scales[2 * (index * PAGE + token)..][..2].copy_from_slice(&scale.to_le_bytes());
            for (&code, dimension) in codes.iter().zip(index * block..) {
                let (line, column, width) = match plane {
                    Plane::Values => (token, dimension, head.len()),
                    Plane::Keys => (dimension, token, PAGE),
                };
                if cache.encoding == CacheEncoding::Q8_0 {
                    lines[line * width + column] = code as u8;
                } else {
                    let byte = &mut lines[line / 2 * width + column];
                    let shift = line % 2 * 4;
                    *byte = *byte & !(15 << shift) | (code as u8 & 15) << shift;
                }
            }
        }
    });
}

/// Dequantizes the plane `stored` into lines of `stride` floats, and prefetches a plane from `next` on.
pub fn dequantize<S: Simd>(
    s: S,
    cache: KvCache,
    plane: Plane,
    stored: &[u8],
    next: *const u8,
    out: &mut [f32],
    stride: usize,
) {
    let dequantize = match (plane, cache.encoding) {
        (Plane::Keys, CacheEncoding::Q8_0) => dequantize_keys::<S, 2>,
        (Plane::Keys, _) => dequantize_keys::<S, 1>,
        (Plane::Values, CacheEncoding::Q8_0) => dequantize_values::<S, 2>,
        (Plane::Values, _) => dequantize_values::<S, 1>,
    };
    dequantize(s, cache, stored, next, out, stride);
}

/// Dequantizes a plane of keys. `BYTES` is the size of two codes: 2 for 8-bit codes, and 1 for 4-bit codes.
fn dequantize_keys<S: Simd, const BYTES: usize>(
    s: S,
    cache: KvCache,
    stored: &[u8],
    next: *const u8,
    out: &mut [f32],
    _: usize,
) {
    vectorized!(s, {
        let mut pairs =
            stored[..code_bytes(cache)].chunks_exact(BYTES * PAGE).zip(out.chunks_exact_mut(2 * PAGE));
        for index in 0..cache.head_size / cache.block() {
            let scales = load_scales(s, cache, stored, next, index as usize);
            for (lines, out) in pairs.by_ref().take(cache.block() as usize / 2) {
                s.prefetch(next.wrapping_add(lines.as_ptr().addr() - stored.as_ptr().addr()));
                for token in (0..PAGE).step_by(S::LANES) {
                    let [even, odd] = load_codes::<S, BYTES>(s, &lines[token..], PAGE);
                    let scales = s.load(&scales[token..]);
                    s.store(&mut out[token..], s.mul(even, scales));
                    s.store(&mut out[PAGE + token..], s.mul(odd, scales));
                }
            }
        }
    });
}

/// Dequantizes a plane of values. `BYTES` is the size of two codes: 2 for 8-bit codes, and 1 for 4-bit codes.
fn dequantize_values<S: Simd, const BYTES: usize>(
    s: S,
    cache: KvCache,
    stored: &[u8],
    next: *const u8,
    out: &mut [f32],
    stride: usize,
) {
    let size = cache.head_size as usize;
    let block = cache.block() as usize;
    vectorized!(s, {
        for (index, first) in (0..size).step_by(block).enumerate() {
            let scales = load_scales(s, cache, stored, next, index);
            for pair in 0..PAGE / 2 {
                let lines = &stored[pair * BYTES * size + first..];
                let out = &mut out[2 * pair * stride + first..];
                s.prefetch(next.wrapping_add((index * PAGE / 2 + pair) * BYTES * block));
                let scales = [s.splat(scales[2 * pair]), s.splat(scales[2 * pair + 1])];
                // A vector that is wider than a block spills into the next one, which is overwritten later.
                for dimension in (0..32).step_by(S::LANES).take_while(|&dimension| dimension < block) {
                    let [even, odd] = load_codes::<S, BYTES>(s, &lines[dimension..], size);
                    s.store(&mut out[dimension..], s.mul(even, scales[0]));
                    s.store(&mut out[stride + dimension..], s.mul(odd, scales[1]));
                }
            }
        }
    });
}

/// Loads every token's scale for one block of the head.
#[inline(always)]
fn load_scales<S: Simd>(s: S, cache: KvCache, stored: &[u8], next: *const u8, block: usize) -> [f32; PAGE] {
    let start = code_bytes(cache) + 2 * PAGE * block;
    let mut scales = [0.0; PAGE];
    let halves = &stored[start..][..2 * PAGE];
    s.prefetch(next.wrapping_add(start));
    for token in (0..PAGE).step_by(S::LANES) {
        s.store(&mut scales[token..], s.load_f16(&halves[2 * token..]));
    }
    scales
}

/// Loads a vector of codes from each of two neighbouring lines of `width` codes, as floats.
#[inline(always)]
fn load_codes<S: Simd, const BYTES: usize>(s: S, lines: &[u8], width: usize) -> [S::F; 2] {
    let first = s.load_i8(lines);
    let (even, odd) = match BYTES {
        1 => (s.shift_right(s.shift_left(first, 28), 28), s.shift_right(first, 4)),
        _ => (first, s.load_i8(&lines[width..])),
    };
    [s.convert(even), s.convert(odd)]
}
