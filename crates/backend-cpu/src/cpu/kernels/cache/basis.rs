//! What a basis cache adds to a quantized one: table rows, and keys that are turned as they are read.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::HalfFloatSliceExt;
use weftline_kernels::{Error, KvCache, MAX_HEAD_SIZE, Pairing, Result, RopeParams, StateId};

use super::{Plane, Source, heads_bytes};
use crate::cpu::kernels::Table;
use crate::cpu::simd::Simd;
use crate::host::{PAGE, Pass, Span, Units};

/// Stores each row's table row at its position.
pub fn write_rows(pass: &Pass, cache: KvCache, pages: &mut Units, index: Table) {
    for (span, row, position) in pass.live_rows() {
        let rows = &mut pages.get_mut::<u8>(pass.page(span, cache.group, position))[heads_bytes(cache)..];
        cast_slice_mut(rows)[position % PAGE] = index.row(row)[0] as u32;
    }
}

/// For each page of positions that has been read, `[pair][cosine, sine][token]`.
#[derive(Default)]
pub struct Turns(Vec<Vec<[[f32; PAGE]; 2]>>);

impl Turns {
    /// Works out the pages of `positions` that it lacks.
    pub fn cover(&mut self, frequencies: &[f32], positions: std::ops::Range<usize>) -> Result<()> {
        let pages = positions.start / PAGE..positions.end.div_ceil(PAGE);
        self.0.resize_with(pages.end.max(self.0.len()), Vec::new);
        for (turns, page) in self.0[pages.clone()].iter_mut().zip(pages).filter(|(turns, _)| turns.is_empty())
        {
            turns
                .try_reserve_exact(frequencies.len())
                .map_err(|_| Error::OutOfMemory("activations".into()))?;
            turns.extend(frequencies.iter().map(|frequency| {
                let angles: [f32; PAGE] =
                    std::array::from_fn(|token| (page * PAGE + token) as f32 * frequency);
                [angles.map(f32::cos), angles.map(f32::sin)]
            }));
        }
        Ok(())
    }
}

/// What makes keys and values of their differences.
#[derive(Clone, Copy)]
pub struct Rebuild<'a> {
    pub table: StateId,
    pub rotation: Option<(RopeParams, &'a Turns)>,
}

impl Rebuild<'_> {
    /// `tile` is the decoded plane, in lines of `stride`.
    pub fn apply<S: Simd>(
        &self,
        s: S,
        source: &Source,
        span: &Span,
        (head, plane, top): (usize, Plane, usize),
        tile: &mut [f32],
        stride: usize,
    ) {
        let size = source.cache.head_size as usize;
        let width = source.cache.width() as usize;
        let rows: &[u32] = cast_slice(&source.page(span, top)[heads_bytes(source.cache)..]);
        let table = source.memory.state_slot::<f16>(self.table, source.pass.state_slot(span));
        let basis = &mut [0.0; MAX_HEAD_SIZE as usize][..size];
        vectorized!(s, {
            for (token, &row) in rows.iter().enumerate() {
                let Some(entry) = table.chunks_exact(2 * width).nth(row as usize) else { continue };
                if plane == Plane::Keys {
                    entry[head * size..][..size].convert_to_f32_slice(basis);
                    tile.chunks_exact_mut(PAGE).zip(&*basis).for_each(|(line, basis)| line[token] += basis);
                } else {
                    entry[width + head * size..][..size].convert_to_f32_slice(basis);
                    tile[token * stride..].iter_mut().zip(&*basis).for_each(|(value, basis)| *value += basis);
                }
            }
            if let (Plane::Keys, Some((rotation, turns))) = (plane, self.rotation) {
                turn(rotation, &turns.0[top / PAGE], tile.as_chunks_mut().0);
            }
        });
    }
}

#[inline(always)]
fn turn(rotation: RopeParams, turns: &[[[f32; PAGE]; 2]], lines: &mut [[f32; PAGE]]) {
    for (pair, [cos, sin]) in turns.iter().enumerate() {
        let (first, second) = match rotation.pairing {
            Pairing::Adjacent => (2 * pair, 2 * pair + 1),
            Pairing::Halves => (pair, pair + turns.len()),
        };
        let a = lines[first];
        let b = lines[second];
        (0..PAGE).for_each(|t| lines[first][t] = (a[t] * cos[t] - b[t] * sin[t]) * rotation.magnitude);
        (0..PAGE).for_each(|t| lines[second][t] = (a[t] * sin[t] + b[t] * cos[t]) * rotation.magnitude);
    }
}
