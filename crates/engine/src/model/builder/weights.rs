//! Declares a program's weights from the checkpoint's named tensors, and gives each weight its weight loader.

use weftline_kernels::{Format, MAX_SIZE, Op, Value, WeightId};

use super::Builder;
use crate::model::weight_loader::{RowSlice, WeightLoader};
use crate::model::{ModelError, Result, Tensor};

/// The matrices that are never quantized while loading. They are small, and their errors affect everything
/// after them.
const NEVER_QUANTIZED: &[&str] = &[
    "ffn_gate_inp",
    "ssm_alpha",
    "ssm_beta",
    "ssm_ba",
    "per_layer_model_proj",
    "conf_proj",
    "loop_",
    "position_embd",
    "token_types",
    "cls",
    "dense_",
];

/// A linear layer whose weights are a slice of the rows of `NAME.weight`, and of `NAME.bias` if that exists.
/// A fused tensor holds several projections.
#[derive(Clone, Debug)]
pub struct Projection {
    pub(super) name: String,
    /// The rows that the whole tensor should have.
    pub(super) total_rows: u64,
    /// The slices that the projection consists of, one after another.
    pub(super) slices: Vec<RowSlice>,
    /// The same projection in a file that fuses it with others if this one does not, or the reverse. A LoRA adapter
    /// may use either form.
    pub(super) other_form: Option<Box<Self>>,
}

impl Projection {
    /// A projection that is the whole tensor `name`.
    pub fn whole(name: &str, rows: u64) -> Self {
        Self { name: name.into(), total_rows: rows, slices: vec![RowSlice::range(0, rows)], other_form: None }
    }

    /// The projections that the fused tensor `name` holds one after another, given the rows of each.
    pub fn fused<const N: usize>(name: &str, rows: [u32; N]) -> [Self; N] {
        Self::interleaved(name, 1, rows)
    }

    /// The projections whose rows take turns in the tensor `name`. Each has `runs` runs of its number of `rows`.
    pub fn interleaved<const N: usize>(name: &str, runs: u32, rows: [u32; N]) -> [Self; N] {
        let runs = u64::from(runs);
        let stride: u64 = rows.into_iter().map(u64::from).sum();
        let mut start = 0;
        rows.map(|run| {
            let run = u64::from(run);
            let slice = if runs == 1 {
                RowSlice::range(start, run)
            } else {
                RowSlice { start, count: runs * run, run, stride }
            };
            start += run;
            Self { name: name.into(), total_rows: runs * stride, slices: vec![slice], other_form: None }
        })
    }

    /// Separates two projections whose rows are interleaved in this projection, `run` rows at a time. This
    /// projection's own rows must be consecutive.
    pub fn deinterleave(&self, run: u32) -> [Self; 2] {
        [0, run].map(|offset| self.alternate_runs(offset.into(), run.into()))
    }

    /// Every other run of `run` rows, from this projection's row `offset` on.
    fn alternate_runs(&self, offset: u64, run: u64) -> Self {
        let slice = RowSlice { start: self.start() + offset, count: self.rows() / 2, run, stride: 2 * run };
        let other_form = self.other_form.as_ref().map(|other| Box::new(other.alternate_runs(offset, run)));
        Self { slices: vec![slice], other_form, ..self.clone() }
    }

    /// One projection with these outputs, and then those of `next`, which is a part of the same tensor.
    pub fn followed_by(mut self, next: Self) -> Self {
        self.slices.extend(next.slices);
        self.other_form = None;
        self
    }

    fn add_form(&mut self, form: Self) {
        match &mut self.other_form {
            Some(other) => other.add_form(form),
            None => self.other_form = Some(Box::new(form)),
        }
    }

    fn start(&self) -> u64 {
        self.slices[0].start
    }

    fn rows(&self) -> u64 {
        self.slices.iter().map(|slice| slice.count).sum()
    }
}

/// The shape of a tensor, seen as a matrix. For a linear layer, the columns are inputs and the rows are outputs.
#[derive(Clone, Copy)]
pub struct Shape {
    pub columns: u32,
    pub rows: u32,
}

impl<'a> Builder<'a> {
    /// The name in the checkpoint, which inside a layer begins with `blk.N.`.
    pub(super) fn full_name(&self, name: &str) -> String {
        match self.layer {
            Some(layer) => format!("blk.{layer}.{name}"),
            None => name.into(),
        }
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.checkpoint.find(&self.full_name(name)).is_some()
    }

    /// Allows the tensors whose names begin with `prefix` to go unused.
    pub fn ignore_tensors(&mut self, prefix: &str) {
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

    /// The shape of the tensor `name`, which must exist and be within the size limit.
    pub fn shape(&self, name: &str) -> Result<Shape> {
        let (_, tensor) = self.tensor(name)?;
        let valid = 1..=u64::from(MAX_SIZE);
        if !valid.contains(&tensor.columns()) || !valid.contains(&tensor.rows()) {
            return Err(tensor.wrong_shape(format!("from 1 to {MAX_SIZE} rows and columns")));
        }
        Ok(Shape { columns: tensor.columns() as u32, rows: tensor.rows() as u32 })
    }

    /// Checks the shape and the format of a tensor, and marks the tensor as used. Returns its index and its
    /// format.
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

    /// Adds a weight to the program, unless a weight with the same name and the same loader is already there.
    pub(super) fn declare(
        &mut self,
        name: &str,
        format: Format,
        shape: Shape,
        loader: WeightLoader,
    ) -> Result<WeightId> {
        let name = self.full_name(name);
        for &index in self.declared.get(&name).into_iter().flatten() {
            let (weight, earlier_loader) = &self.loaders[index];
            if *earlier_loader == loader {
                return Ok(*weight);
            }
        }
        let weight = self.program.add_weight(&name, format, shape.columns, shape.rows)?;
        self.declared.entry(name).or_default().push(self.loaders.len());
        self.loaders.push((weight, loader));
        Ok(weight)
    }

    /// Declares the tensor `name` as a vector of f32.
    pub fn vector(&mut self, name: &str, length: u32) -> Result<WeightId> {
        self.scaled_vector(name, length, 1.0)
    }

    /// Declares a vector that is multiplied by `factor` while loading, which saves an op.
    pub fn scaled_vector(&mut self, name: &str, length: u32, factor: f32) -> Result<WeightId> {
        let (tensor, _) = self.claim(name, length.into(), 1)?;
        self.declare_vector(name, tensor, vec![RowSlice::range(0, length.into())], factor)
    }

    /// Declares the matrix `name` as one vector of f32, row after row.
    pub fn flattened(&mut self, name: &str, columns: u32, rows: u32) -> Result<WeightId> {
        let (tensor, _) = self.claim(name, columns.into(), rows.into())?;
        self.declare_vector(name, tensor, vec![RowSlice::range(0, u64::from(columns) * u64::from(rows))], 1.0)
    }

    /// Declares row `index` of the matrix `name` as a vector of f32.
    pub fn row_vector(&mut self, name: &str, shape: Shape, index: u32) -> Result<WeightId> {
        let columns = u64::from(shape.columns);
        let (tensor, _) = self.claim(name, columns, shape.rows.into())?;
        let row = RowSlice::range(u64::from(index) * columns, columns);
        self.declare_vector(&format!("{name}[{index}]"), tensor, vec![row], 1.0)
    }

    fn declare_vector(
        &mut self,
        name: &str,
        tensor: usize,
        slices: Vec<RowSlice>,
        factor: f32,
    ) -> Result<WeightId> {
        let length: u64 = slices.iter().map(|slice| slice.count).sum();
        let shape = Shape { columns: length.try_into().unwrap_or(u32::MAX), rows: 1 };
        self.declare(name, Format::F32, shape, WeightLoader::Vector { tensor, slices, factor })
    }

    /// Declares a vector of computed `values`. If `divisors` names a tensor, each value is divided by its
    /// entry in that tensor.
    pub fn computed(&mut self, name: &str, values: Vec<f32>, divisors: Option<&str>) -> Result<WeightId> {
        let length = values.len() as u32;
        let divisors = match divisors {
            Some(name) => Some(self.claim(name, length.into(), 1)?.0),
            None => None,
        };
        let shape = Shape { columns: length, rows: 1 };
        self.declare(name, Format::F32, shape, WeightLoader::Computed { values, divisors })
    }

    /// The values of the [`computed`](Self::computed) vector `name`, or none if there is no such vector.
    pub fn computed_values(&self, name: &str) -> &[f32] {
        match self.declared.get(name).map(|indices| &self.loaders[indices[0]].1) {
            Some(WeightLoader::Computed { values, .. }) => values,
            _ => &[],
        }
    }

    /// Declares a matrix of F32 whose `values` are in memory, in rows of `columns`.
    pub fn matrix_in_memory(&mut self, name: &str, values: Vec<f32>, columns: usize) -> Result<WeightId> {
        let shape = Shape { columns: columns as u32, rows: (values.len() / columns.max(1)) as u32 };
        self.declare(name, Format::F32, shape, WeightLoader::Floats { values: values.into(), columns })
    }

    /// Declares a small matrix that an op needs in f32, such as the kernels of a depthwise convolution.
    pub fn float_matrix(&mut self, name: &str, shape: Shape) -> Result<WeightId> {
        let (tensor, _) = self.claim(name, shape.columns.into(), shape.rows.into())?;
        let slices = vec![RowSlice::range(0, shape.rows.into())];
        self.declare(name, Format::F32, shape, WeightLoader::Rows { tensor, slices })
    }

    /// Declares the weight of a depthwise convolution that computes `(x + conv(x)) * factor`, which saves two ops.
    pub fn residual_conv_weight(&mut self, name: &str, shape: Shape, factor: f32) -> Result<WeightId> {
        let (tensor, _) = self.claim(name, shape.columns.into(), shape.rows.into())?;
        self.declare(name, Format::F32, shape, WeightLoader::ResidualKernels { tensor, factor })
    }

    /// Declares the matrix of `projection`, which has `columns` inputs.
    pub fn matrix(&mut self, projection: &Projection, columns: u32) -> Result<WeightId> {
        let name = format!("{}.weight", projection.name);
        let rows = projection.rows();
        let (tensor, stored) = self.claim(&name, columns.into(), projection.total_rows)?;
        let format = self.format_to_load(&projection.name, stored, columns);
        let label =
            if rows == projection.total_rows { name } else { format!("{name}[{}..]", projection.start()) };
        let shape = Shape { columns, rows: rows as u32 };
        let weight = self.declare(
            &label,
            format,
            shape,
            WeightLoader::Rows { tensor, slices: projection.slices.clone() },
        )?;
        self.find_transform(&projection.name, weight)?;
        Ok(weight)
    }

    /// The format in which a matrix is uploaded: its `stored` format, unless it is quantized while loading.
    fn format_to_load(&self, name: &str, stored: Format, columns: u32) -> Format {
        let Some(requested) = self.options.quantize else { return stored };
        let is_lm_head = name == "output" || (name == "token_embd" && !self.has_tensor("output.weight"));
        let format = if is_lm_head { Format::Q8_0 } else { requested };

        let is_float = stored.coding().is_none();
        let has_whole_blocks = (columns as usize).is_multiple_of(format.block_weights());
        let is_sensitive = NEVER_QUANTIZED.iter().any(|prefix| name.starts_with(prefix));
        if is_float && has_whole_blocks && !is_sensitive { format } else { stored }
    }

    /// Declares the bias of `projection`, if the checkpoint has one.
    pub fn bias(&mut self, projection: &Projection) -> Result<Option<WeightId>> {
        let name = format!("{}.bias", projection.name);
        if !self.has_tensor(&name) {
            return Ok(None);
        }
        let (tensor, _) = self.claim(&name, projection.total_rows, 1)?;
        self.declare_vector(&name, tensor, projection.slices.clone(), 1.0).map(Some)
    }

    /// The projections of one input, each given by its name and its number of outputs. A file may hold them
    /// as separate tensors, or one after another in the tensor `fused`.
    pub fn projections<const N: usize>(&self, fused: &str, layers: [(&str, u32); N]) -> [Projection; N] {
        let parts = Projection::fused(fused, layers.map(|(_, rows)| rows));
        let separate = layers.map(|(name, rows)| Projection::whole(name, rows.into()));
        self.stored_form(parts, separate)
    }

    /// Of two forms of the same projections, the `first` if the file has its tensor, and else the `second`. A LoRA
    /// adapter may use either form.
    pub fn stored_form<const N: usize>(
        &self,
        first: [Projection; N],
        second: [Projection; N],
    ) -> [Projection; N] {
        let has_first = self.has_tensor(&format!("{}.weight", first[0].name));
        let (mut stored, others) = if has_first { (first, second) } else { (second, first) };
        for (projection, other) in stored.iter_mut().zip(others) {
            projection.add_form(other);
        }
        stored
    }

    /// Applies `projection` to `x`, with its bias if it has one.
    pub fn project(&mut self, x: Value, projection: &Projection) -> Result<Value> {
        let weight = self.matrix(projection, self.width(x))?;
        self.project_with(x, projection, weight)
    }

    /// Applies `projection` to `x`, with `weight` for its matrix. Its bias and its LoRA adapters are applied too.
    pub fn project_with(&mut self, x: Value, projection: &Projection, weight: WeightId) -> Result<Value> {
        let bias = self.bias(projection)?;
        let y = self.push(Op::MatMul { x, weight, bias })?;
        #[cfg(not(target_arch = "wasm32"))]
        let y = self.adapt(x, y, projection)?;
        Ok(y)
    }

    /// Applies the linear layer `name`, which has `width` outputs.
    pub fn linear(&mut self, x: Value, name: &str, width: u32) -> Result<Value> {
        self.project(x, &Projection::whole(name, width.into()))
    }
}
