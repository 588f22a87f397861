//! The layout of a cache page, and writing to it.
//!
//! A page is a list of heads. A head is its values as `[token][dimension]`, then its keys as
//! `[dimension][token]`, so that both halves of attention multiply whole vectors by one broadcast number.
//! The values come first because a panel's width may reach past the last of them.

use half::f16;
use half::slice::HalfFloatSliceExt;
use weftline_kernels::{Cache, MAX_HEAD_SIZE};

use super::Table;
use crate::cpu::pool::Pool;
use crate::cpu::simd::Element;
use crate::host::{PAGE, Pass, Units};

/// What a cache can hold.
pub trait Cached: Element {
    fn encode(from: &[f32], to: &mut [Self]);
}

impl Cached for f32 {
    fn encode(from: &[f32], to: &mut [Self]) {
        to.copy_from_slice(from);
    }
}

impl Cached for f16 {
    fn encode(from: &[f32], to: &mut [Self]) {
        to.convert_from_f32_slice(from);
    }
}

/// The values and the keys of one head of a page. The keys follow the values in their slice.
#[inline(always)]
pub fn head<E>(page: &[E], head: usize, size: usize) -> (&[E], &[E]) {
    let both = &page[head * 2 * PAGE * size..][..2 * PAGE * size];
    (both, &both[PAGE * size..])
}

pub fn write<E: Cached>(
    pool: &mut Pool,
    pass: &Pass,
    cache: Cache,
    pages: &mut Units,
    keys: Table,
    values: Table,
) {
    let size = cache.head_size as usize;
    for span in pass.spans {
        let end = span.position + span.rows.len();
        for top in (span.position / PAGE * PAGE..end).step_by(PAGE) {
            let positions = top.max(span.position)..end.min(top + PAGE);
            let page = pages.get_mut::<E>(pass.page(span, cache.group, top));
            let heads_per_task = if positions.len() < PAGE / 2 { cache.heads as usize } else { 1 };
            pool.chunks(page, heads_per_task * 2 * PAGE * size, |task, heads, _| {
                let key = &mut [E::zeroed(); MAX_HEAD_SIZE as usize][..size];
                for (both, head) in heads.chunks_mut(2 * PAGE * size).zip(task * heads_per_task..) {
                    let (stored_values, stored_keys) = both.split_at_mut(PAGE * size);
                    for position in positions.clone() {
                        let (row, token) = (span.rows.start + position - span.position, position % PAGE);
                        E::encode(
                            &values.row(row)[head * size..][..size],
                            &mut stored_values[token * size..][..size],
                        );
                        E::encode(&keys.row(row)[head * size..][..size], key);
                        stored_keys
                            .chunks_exact_mut(PAGE)
                            .zip(&*key)
                            .for_each(|(line, &key)| line[token] = key);
                    }
                }
            });
        }
    }
}
