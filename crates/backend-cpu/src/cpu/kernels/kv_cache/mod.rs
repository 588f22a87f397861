//! The layout of a page of the paged KV cache, and the kernel that writes keys and values to it.
//!
//! A page is a list of heads. A head has two *planes*: its values as `[token][dimension]`, and then its keys as
//! `[dimension][token]`. With this layout, both matmuls of attention multiply whole vectors by one broadcast number.
//! The values come first because a load of a panel's width may reach past the last value.

mod quantized;
mod reader;

pub use reader::CacheReader;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use weftline_kernels::{CacheEncoding, KvCache, MAX_HEAD_SIZE};

use crate::cpu::pool::ThreadPool;
use crate::cpu::simd::Simd;
use crate::host::{PAGE, Pass, PoolBlocks};

/// Which half of a head within a page.
#[derive(Clone, Copy, PartialEq)]
pub enum Plane {
    Values,
    Keys,
}

/// Identifies one plane of one page of a sequence.
#[derive(Clone, Copy)]
pub struct PlaneIndex {
    pub head: usize,
    pub plane: Plane,
    /// Any position of the page.
    pub position: usize,
}

/// The bytes of one plane of one head.
#[inline(always)]
fn plane_bytes(cache: KvCache) -> usize {
    let count = PAGE * cache.head_size as usize;
    match cache.encoding {
        CacheEncoding::F32 => 4 * count,
        CacheEncoding::F16 => 2 * count,
        _ => quantized::code_bytes(cache) + 2 * (count >> cache.block().ilog2()),
    }
}

/// The bytes of all heads of a page.
pub fn heads_bytes(cache: KvCache) -> usize {
    2 * cache.heads as usize * plane_bytes(cache)
}

/// Stores the keys and the values that `entry` returns for each row of the pass. Tokens before `first_position` are
/// skipped.
pub fn write<'a, S: Simd>(
    s: S,
    pool: &mut ThreadPool,
    pass: &Pass,
    cache: KvCache,
    pages: &mut PoolBlocks,
    first_position: usize,
    entry: &(dyn Fn(usize) -> (&'a [f32], &'a [f32]) + Sync),
) {
    let size = cache.head_size as usize;
    let plane = plane_bytes(cache);
    for span in pass.spans {
        let start = span.position.max(first_position);
        let end = span.end();
        for page_start in (start / PAGE * PAGE..end).step_by(PAGE) {
            let positions = page_start.max(start)..end.min(page_start + PAGE);
            let page =
                &mut pages.get_mut::<u8>(pass.page(span, cache.group, page_start))[..heads_bytes(cache)];
            // A few positions, as in decoding, are too little work to share among threads.
            let heads_per_task = if positions.len() < PAGE / 2 { cache.heads as usize } else { 1 };
            pool.chunks(page, heads_per_task * 2 * plane, |task, heads, scratch| {
                for (planes, head) in heads.chunks_mut(2 * plane).zip(task * heads_per_task..) {
                    for position in positions.clone() {
                        let (keys, values) = entry(span.rows.start + position - span.position);
                        let [key, value] = [keys, values].map(|row| &row[head * size..][..size]);
                        write_head(s, cache, planes, position % PAGE, key, value, scratch);
                    }
                }
            });
        }
    }
}

/// Stores one token's `key` and `value` in the two `planes` of a head.
fn write_head<S: Simd>(
    s: S,
    cache: KvCache,
    planes: &mut [u8],
    token: usize,
    key: &[f32],
    value: &[f32],
    scratch: &mut [f32],
) {
    fn scatter<E: Copy>(key: &[E], token: usize, keys: &mut [E]) {
        keys.chunks_exact_mut(PAGE).zip(key).for_each(|(line, &key)| line[token] = key);
    }
    let (values, keys) = planes.split_at_mut(planes.len() / 2);
    let size = key.len();
    match cache.encoding {
        CacheEncoding::F32 => {
            cast_slice_mut(values)[token * size..][..size].copy_from_slice(value);
            scatter(key, token, cast_slice_mut(keys));
        }
        CacheEncoding::F16 => {
            cast_slice_mut::<_, f16>(values)[token * size..][..size].convert_from_f32_slice(value);
            let halves = &mut cast_slice_mut::<_, f16>(scratch)[..size];
            halves.convert_from_f32_slice(key);
            scatter(halves, token, cast_slice_mut(keys));
        }
        _ => {
            quantized::write(s, cache, Plane::Values, token, value, values);
            quantized::write(s, cache, Plane::Keys, token, key, keys);
        }
    }
}

/// Reads the keys and then the values of one token of an F16 page into `entry`.
pub fn read(cache: KvCache, page: &[u8], token: usize, entry: &mut [f32]) {
    let size = cache.head_size as usize;
    let (keys, values) = entry.split_at_mut(entry.len() / 2);
    let halves = &mut [f16::ZERO; MAX_HEAD_SIZE as usize][..size];
    let heads = cast_slice::<_, f16>(page).chunks(2 * PAGE * size);
    for ((planes, key), value) in heads.zip(keys.chunks_mut(size)).zip(values.chunks_mut(size)) {
        planes[token * size..][..size].convert_to_f32_slice(value);
        halves
            .iter_mut()
            .zip(planes[PAGE * size..].chunks_exact(PAGE))
            .for_each(|(half, line)| *half = line[token]);
        halves.convert_to_f32_slice(key);
    }
}
