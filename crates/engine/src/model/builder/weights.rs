//! Turns named tensors into weights, each with its recipe.

use weftline_kernels::{Format, MAX_SIZE, Op, Value, WeightId};

use super::Builder;
use crate::model::recipe::{Picks, Recipe};
use crate::model::{ModelError, Result, Tensor};

/// Matrices that are never quantized here: they are small, and their errors steer everything after them.
const SENSITIVE: &[&str] = &["ffn_gate_inp", "ssm_alpha", "ssm_beta", "per_layer_model_proj", "conf_proj"];

/// Some of the outputs of a linear layer: rows of `NAME.weight`, and of `NAME.bias` if there is one.
#[derive(Clone, Debug)]
pub struct Part {
    name: String,
    /// The rows that the whole tensor should have.
    total: u64,
    picks: Picks,
}

impl Part {
    pub fn whole(name: &str, rows: u64) -> Self {
        Self { name: name.into(), total: rows, picks: Picks::range(0, rows) }
    }

    /// Layers with these numbers of rows, one after another in one tensor.
    pub fn fused<const N: usize>(name: &str, rows: [u32; N]) -> [Self; N] {
        let total = rows.into_iter().map(u64::from).sum();
        let mut start = 0;
        rows.map(|rows| {
            let picks = Picks::range(start, rows.into());
            start += picks.count;
            Self { name: name.into(), total, picks }
        })
    }

    /// Takes apart a range of rows in which two layers alternate, `run` rows at a time.
    pub fn alternating(&self, run: u32) -> [Self; 2] {
        let run = u64::from(run);
        let count = self.picks.count / 2;
        let picks = |skip| Picks { start: self.picks.start + skip, count, run, stride: 2 * run };
        [0, run].map(|skip| Self { picks: picks(skip), ..self.clone() })
    }
}

impl<'a> Builder<'a> {
    fn full_name(&self, name: &str) -> String {
        self.layer.map_or_else(|| name.into(), |layer| format!("blk.{layer}.{name}"))
    }

    pub fn has(&self, name: &str) -> bool {
        self.checkpoint.find(&self.full_name(name)).is_some()
    }

    /// Marks the tensors whose names begin with `prefix` as known to be of no use.
    pub fn skip(&mut self, prefix: &str) {
        let prefix = self.full_name(prefix);
        for (used, tensor) in self.used.iter_mut().zip(self.checkpoint.tensors()) {
            *used |= tensor.name.starts_with(&prefix);
        }
    }

    fn tensor(&self, name: &str) -> Result<(usize, &'a Tensor)> {
        let name = self.full_name(name);
        let index = self.checkpoint.find(&name).ok_or(ModelError::MissingTensor(name))?;
        Ok((index, &self.checkpoint.tensors()[index]))
    }

    /// The length of a tensor's rows, and their number.
    pub fn shape(&self, name: &str) -> Result<(u32, u32)> {
        let (_, tensor) = self.tensor(name)?;
        let size = |size: u64| u32::try_from(size).ok().filter(|size| (1..=MAX_SIZE).contains(size));
        let expected = || tensor.wrong_shape(format!("from 1 to {MAX_SIZE} rows and columns"));
        size(tensor.columns()).zip(size(tensor.rows())).ok_or_else(expected)
    }

    /// Accounts for a tensor that must have this shape and a supported type.
    fn claim(&mut self, name: &str, columns: u64, rows: u64) -> Result<(usize, Format)> {
        let (index, tensor) = self.tensor(name)?;
        if (tensor.columns(), tensor.rows()) != (columns, rows) {
            let count = if rows == 1 { "one row".into() } else { format!("{rows} rows") };
            return Err(tensor.wrong_shape(format!("{count} of {columns}")));
        }
        self.shape(name)?;
        self.used[index] = true;
        Ok((index, tensor.supported_format()?))
    }

    fn declare(&mut self, name: &str, format: Format, shape: (u32, u32), recipe: Recipe) -> Result<WeightId> {
        let name = self.full_name(name);
        let earlier = self.declared.get(&name).map(|&index| &self.recipes[index]);
        if let Some((weight, _)) = earlier.filter(|(_, earlier)| *earlier == recipe) {
            return Ok(*weight);
        }
        let weight = self.program.add_weight(&name, format, shape.0, shape.1)?;
        self.declared.insert(name, self.recipes.len());
        self.recipes.push((weight, recipe));
        Ok(weight)
    }

    pub fn vector(&mut self, name: &str, length: u32) -> Result<WeightId> {
        self.scaled_vector(name, length, 1.0)
    }

    /// A vector with a constant folded in, which spares an op.
    pub fn scaled_vector(&mut self, name: &str, length: u32, factor: f32) -> Result<WeightId> {
        self.vector_part(name, length.into(), Picks::range(0, length.into()), factor)
    }

    fn vector_part(&mut self, name: &str, length: u64, picks: Picks, factor: f32) -> Result<WeightId> {
        let (tensor, _) = self.claim(name, length, 1)?;
        self.declare(name, Format::F32, (picks.count as u32, 1), Recipe::Vector { tensor, picks, factor })
    }

    /// A vector of `values`, each divided by its entry in the tensor `divisors`.
    pub fn computed(&mut self, name: &str, values: Vec<f32>, divisors: Option<&str>) -> Result<WeightId> {
        let length = values.len() as u32;
        let divisors = divisors.map(|name| self.claim(name, length.into(), 1)).transpose()?;
        let divisors = divisors.map(|(tensor, _)| tensor);
        self.declare(name, Format::F32, (length, 1), Recipe::Computed { values, divisors })
    }

    /// The taps of a convolution: a row for each channel.
    pub fn taps(&mut self, name: &str, taps: u32, channels: u32) -> Result<WeightId> {
        let (tensor, _) = self.claim(name, taps.into(), channels.into())?;
        let picks = Picks::range(0, channels.into());
        self.declare(name, Format::F32, (taps, channels), Recipe::Rows { tensor, picks })
    }

    pub fn matrix(&mut self, part: &Part, columns: u32) -> Result<WeightId> {
        let name = format!("{}.weight", part.name);
        let picks = part.picks;
        let (tensor, stored) = self.claim(&name, columns.into(), part.total)?;
        let is_head = part.name == "output" || (part.name == "token_embd" && !self.has("output.weight"));
        let wanted = self.options.quantize.map(|format| if is_head { Format::Q8_0 } else { format });
        let format = wanted.filter(|format| {
            let whole_blocks = (columns as usize).is_multiple_of(format.block_weights());
            stored.coding().is_none() && whole_blocks && !SENSITIVE.iter().any(|kind| name.starts_with(kind))
        });
        let label = if picks.count == part.total { name } else { format!("{name}[{}..]", picks.start) };
        let shape = (columns, picks.count as u32);
        self.declare(&label, format.unwrap_or(stored), shape, Recipe::Rows { tensor, picks })
    }

    pub fn bias(&mut self, part: &Part) -> Result<Option<WeightId>> {
        let name = format!("{}.bias", part.name);
        self.has(&name).then(|| self.vector_part(&name, part.total, part.picks, 1.0)).transpose()
    }

    /// Linear layers of one input, by name and output width. A file may hold them apart, or one after
    /// another in the tensor `fused`.
    pub fn parts<const N: usize>(&self, fused: &str, layers: [(&str, u32); N]) -> [Part; N] {
        if self.has(&format!("{fused}.weight")) {
            Part::fused(fused, layers.map(|(_, rows)| rows))
        } else {
            layers.map(|(name, rows)| Part::whole(name, rows.into()))
        }
    }

    /// Applies part of a linear layer.
    pub fn project(&mut self, x: Value, part: &Part) -> Result<Value> {
        let weight = self.matrix(part, self.width(x))?;
        let bias = self.bias(part)?;
        self.push(Op::MatMul { x, weight, bias })
    }

    /// Applies a whole linear layer with `width` outputs.
    pub fn linear(&mut self, x: Value, name: &str, width: u32) -> Result<Value> {
        self.project(x, &Part::whole(name, width.into()))
    }
}
