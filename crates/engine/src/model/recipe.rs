//! How the bytes of a weight are made from a checkpoint.

use std::borrow::Cow;
use std::ops::Range;

use weftline_gguf::Format;

use super::{Checkpoint, Result};

/// The most bytes that are read, converted or handed on at once.
const CHUNK_BYTES: u64 = 16 << 20;

/// `count` indices from `start`, in runs of `run` that begin `stride` apart.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Picks {
    pub start: u64,
    pub count: u64,
    pub run: u64,
    pub stride: u64,
}

impl Picks {
    pub fn range(start: u64, count: u64) -> Self {
        Self { start, count, run: count.max(1), stride: count.max(1) }
    }

    fn at(&self, index: u64) -> u64 {
        self.start + index / self.run * self.stride + index % self.run
    }
}

/// Tensors are named by their place in the checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub enum Recipe {
    /// Some rows of a matrix.
    Rows { tensor: usize, picks: Picks },
    /// Some values of a vector, times `factor`.
    Vector { tensor: usize, picks: Picks, factor: f32 },
    /// Computed values, each divided by its entry in the vector `divisors`.
    Computed { values: Vec<f32>, divisors: Option<usize> },
}

impl Recipe {
    /// The bytes of some of the weight's rows in `format`.
    pub async fn make<'a>(
        &self,
        from: &'a Checkpoint,
        rows: Range<u64>,
        format: Format,
    ) -> Result<Cow<'a, [u8]>> {
        let values: Vec<f32> = match *self {
            Self::Rows { tensor, picks } => {
                let stored = from.tensors()[tensor].supported_format()?;
                let span = picks.at(rows.start)..picks.at(rows.end - 1) + 1;
                let mut bytes = from.read_rows(tensor, span.clone()).await?;
                if span.end - span.start != rows.end - rows.start {
                    let row_bytes = stored.bytes_for(from.tensors()[tensor].columns()) as usize;
                    bytes = gather(&bytes, row_bytes, rows.map(|row| picks.at(row) - span.start)).into();
                }
                if stored == format {
                    return Ok(bytes);
                }
                return Ok(recode(&bytes, stored, |values| Ok(format.encode(values)?))?.into());
            }
            Self::Vector { tensor, picks, factor } => {
                let values = read_vector(from, tensor).await?;
                (0..picks.count).map(|index| values[picks.at(index) as usize] * factor).collect()
            }
            Self::Computed { ref values, divisors: None } => values.clone(),
            Self::Computed { ref values, divisors: Some(tensor) } => {
                let divisors = read_vector(from, tensor).await?;
                values.iter().zip(divisors).map(|(value, divisor)| value / divisor).collect()
            }
        };
        Ok(format.encode(&values)?.into())
    }

    /// The bytes that are read for one row of the weight.
    pub fn source_row_bytes(&self, from: &Checkpoint) -> u64 {
        let Self::Rows { tensor, picks } = *self else { return 0 };
        let tensor = &from.tensors()[tensor];
        tensor.bytes / tensor.rows() * picks.stride.div_ceil(picks.run)
    }
}

async fn read_vector(from: &Checkpoint, index: usize) -> Result<Vec<f32>> {
    let tensor = &from.tensors()[index];
    Ok(tensor.supported_format()?.decode(&from.read_rows(index, 0..tensor.rows()).await?)?)
}

/// Cuts `rows` into ranges of bounded size.
pub fn chunks(rows: u64, row_bytes: u64) -> impl Iterator<Item = Range<u64>> {
    let step = (CHUNK_BYTES / row_bytes.max(1)).max(1);
    (0..rows).step_by(step as usize).map(move |start| start..rows.min(start + step))
}

/// Joins the pieces of `size` bytes that `indices` name.
pub fn gather(bytes: &[u8], size: usize, indices: impl Iterator<Item = u64>) -> Vec<u8> {
    let mut gathered = Vec::with_capacity(indices.size_hint().0 * size);
    indices.for_each(|index| gathered.extend_from_slice(&bytes[index as usize * size..][..size]));
    gathered
}

/// Decodes `bytes` and encodes them anew, on every core where there are threads.
pub fn recode(
    bytes: &[u8],
    stored: Format,
    encode: impl Fn(&[f32]) -> Result<Vec<u8>> + Sync,
) -> Result<Vec<u8>> {
    // Whole blocks of every format, and few enough values to stay in a core's cache.
    let piece = stored.bytes_for(1 << 14) as usize;
    #[cfg(not(target_arch = "wasm32"))]
    use rayon::prelude::*;
    #[cfg(not(target_arch = "wasm32"))]
    let pieces = bytes.par_chunks(piece);
    #[cfg(target_arch = "wasm32")]
    let pieces = bytes.chunks(piece);
    Ok(pieces.map(|piece| encode(&stored.decode(piece)?)).collect::<Result<Vec<_>>>()?.concat())
}
