//! A program's weights, in one allocation, each laid out for the ops that use it.

use std::ops::Range;

use weftline_kernels::{Error, Format, Op, Program, Result, Weight, WeightId};

use super::layout::{pack_row, panel_bytes};
use super::pool::Pool;
use super::simd::Simd;
use crate::host::Buffer;

pub struct Weights {
    bytes: Buffer,
    places: Vec<Place>,
}

struct Place {
    format: Format,
    columns: usize,
    panel_bytes: usize,
    /// Empty unless an op uses it as a matrix.
    panels: Range<usize>,
    /// Empty unless it is one row of F32.
    vector: Range<usize>,
}

/// A weight as [panels](super::layout). The rows that fill up the last are zeros.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub format: Format,
    pub columns: usize,
    panel_bytes: usize,
    panels: &'a [u8],
}

impl<'a> Matrix<'a> {
    #[inline(always)]
    pub fn panel(&self, index: usize) -> &'a [u8] {
        &self.panels[index * self.panel_bytes..][..self.panel_bytes]
    }
}

impl Weights {
    pub fn new<S: Simd>(program: &Program) -> Result<Self> {
        let mut is_matrix = vec![false; program.weights().len()];
        for (_, op) in program.plans().flat_map(|(_, plan)| plan.ops()) {
            if let Op::Embed { table: weight }
            | Op::MatMul { weight, .. }
            | Op::ExpertMatMul { weight, .. }
            | Op::Conv { weight, .. } = op
            {
                is_matrix[weight.index()] = true;
            }
        }
        let mut places = Vec::new();
        let mut end = 0_usize;
        for (id, weight) in program.weights() {
            let mut take = |count: usize, size: usize| {
                let start = end;
                let length = count.checked_mul(size)?;
                end = start.checked_add(length)?.checked_next_multiple_of(64)?;
                Some(start..start + length)
            };
            let format = weight.format;
            let columns = weight.columns as usize;
            let panel_bytes = panel_bytes::<S>(format, columns);
            let panels = if is_matrix[id.index()] { (weight.rows as usize).div_ceil(S::PANEL) } else { 0 };
            let vectors = usize::from(format == Format::F32 && weight.rows == 1);
            let (panels, vector) =
                (take(panels, panel_bytes).zip(take(vectors, 4 * columns))).ok_or_else(|| {
                    Error::OutOfMemory(format!("`{}`, which is beyond the address space", weight.name))
                })?;
            places.push(Place { format, columns, panel_bytes, panels, vector });
        }
        Ok(Self { bytes: Buffer::in_huge_pages(end as u64, "the weights")?, places })
    }

    pub fn upload<S: Simd>(
        &mut self,
        pool: &mut Pool,
        id: WeightId,
        weight: &Weight,
        first: usize,
        stored: &[u8],
    ) {
        let place = &self.places[id.index()];
        let bytes = self.bytes.view_mut();
        let row_bytes = weight.row_bytes();
        let end = first + stored.len() / weight.row_bytes();
        if !place.vector.is_empty() && !stored.is_empty() {
            bytes[place.vector.clone()].copy_from_slice(stored);
        }
        if !place.panels.is_empty() {
            let touched = first / S::PANEL * place.panel_bytes..end.div_ceil(S::PANEL) * place.panel_bytes;
            pool.rows(&mut bytes[place.panels.clone()][touched], place.panel_bytes, |index, panel| {
                let top = (first / S::PANEL + index) * S::PANEL;
                for row in top.max(first)..end.min(top + S::PANEL) {
                    pack_row::<S>(
                        place.format,
                        &stored[(row - first) * row_bytes..][..row_bytes],
                        row - top,
                        panel,
                    );
                }
            });
        }
    }

    pub fn matrix(&self, id: WeightId) -> Matrix<'_> {
        let Place { format, columns, panel_bytes, ref panels, .. } = self.places[id.index()];
        Matrix { format, columns, panel_bytes, panels: &self.bytes.view()[panels.clone()] }
    }

    pub fn vector(&self, id: WeightId) -> &[f32] {
        bytemuck::cast_slice(&self.bytes.view::<u8>()[self.places[id.index()].vector.clone()])
    }

    pub fn bytes(&self) -> u64 {
        self.bytes.bytes()
    }
}
