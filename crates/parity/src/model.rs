//! Builds the small programs that cases run, with random weights.

use weftline_kernels::{Capacity, Format, Op, PlanId, Program, Result, Value, WeightId};

use crate::rng::Rng;
use crate::weights::matrix;

/// The number of ordinary rows in an input table.
pub const TOKENS: u32 = 131;
/// The tokens of the two rows after the ordinary ones: one all NaN, and one all huge. They poison memory that must
/// never be read.
pub const POISON: [u32; 2] = [TOKENS, TOKENS + 1];

/// A program under construction, with the bytes of its weights.
pub struct Model {
    pub program: Program,
    /// The plan that ops are added to.
    pub plan: PlanId,
    pub capacity: Capacity,
    pub weights: Vec<Vec<u8>>,
    pub rng: Rng,
}

impl Model {
    pub fn new(rng: Rng) -> Self {
        let mut program = Program::new();
        let capacity = Capacity { tokens: 200, selected: 200, slots: 6, decode_steps: 8 };
        Self { plan: program.add_plan(), program, capacity, weights: Vec::new(), rng }
    }

    /// Starts another plan, and returns the previous one.
    pub fn next_plan(&mut self) -> PlanId {
        std::mem::replace(&mut self.plan, self.program.add_plan())
    }

    pub fn limit_rows(&mut self, rows: u32) {
        self.capacity.tokens = rows;
        self.capacity.selected = rows;
    }

    pub fn push(&mut self, op: Op) -> Result<Value> {
        self.program.push(self.plan, op)
    }

    pub fn width(&self, value: Value) -> u32 {
        self.program[self.plan].width(value)
    }

    fn stored(&mut self, format: Format, columns: u32, rows: u32, bytes: Vec<u8>) -> Result<WeightId> {
        let name = format!("weight {}", self.weights.len());
        self.weights.push(bytes);
        self.program.add_weight(&name, format, columns, rows)
    }

    /// Adds an F32 weight with the given rows.
    pub fn floats(&mut self, columns: u32, values: &[f32]) -> Result<WeightId> {
        let bytes = values.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.stored(Format::F32, columns, values.len() as u32 / columns, bytes)
    }

    pub fn vector(&mut self, length: u32, low: f32, high: f32) -> Result<WeightId> {
        let values: Vec<_> = (0..length).map(|_| self.rng.between(low, high)).collect();
        self.floats(length, &values)
    }

    pub fn vector_if(&mut self, wanted: bool, length: u32) -> Result<Option<WeightId>> {
        wanted.then(|| self.vector(length, -1.5, 1.5)).transpose()
    }

    /// Adds a random matrix whose weights have a standard deviation of about `deviation`.
    pub fn table(&mut self, format: Format, columns: u32, rows: u32, deviation: f32) -> Result<WeightId> {
        let bytes = matrix(format, columns as usize * rows as usize, deviation, &mut self.rng);
        self.stored(format, columns, rows, bytes)
    }

    /// Adds a random matrix, scaled so that a matmul keeps the magnitude of its input.
    pub fn matrix(&mut self, format: Format, columns: u32, rows: u32) -> Result<WeightId> {
        self.table(format, columns, rows, (columns as f32).sqrt().recip())
    }

    /// Adds an embedding whose row for each token is `row(token)`.
    pub fn input_rows(
        &mut self,
        width: u32,
        mut row: impl FnMut(&mut Rng, u32) -> Vec<f32>,
    ) -> Result<Value> {
        let mut values: Vec<_> = (0..TOKENS).flat_map(|token| row(&mut self.rng, token)).collect();
        values.extend([f32::NAN, 1e30].into_iter().flat_map(|poison| vec![poison; width as usize]));
        let table = self.floats(width, &values)?;
        self.push(Op::Embed { table })
    }

    /// Adds an input of random rows, each with about the magnitude of one of `sizes`.
    pub fn input_sized(&mut self, width: u32, sizes: &[f32]) -> Result<Value> {
        self.input_rows(width, |rng, token| {
            (0..width).map(|_| sizes[token as usize % sizes.len()] * rng.normal()).collect()
        })
    }

    pub fn input(&mut self, width: u32) -> Result<Value> {
        self.input_sized(width, &[1.0])
    }

    /// Adds an input whose rows quantize to int8 in only one way.
    pub fn input_near_grid(&mut self, width: u32) -> Result<Value> {
        self.input_rows(width, |rng, _| rng.near_grid(width, 2.5))
    }

    pub fn linear(&mut self, x: Value, format: Format, outputs: u32, biased: bool) -> Result<Value> {
        let weight = self.matrix(format, self.width(x), outputs)?;
        let bias = self.vector_if(biased, outputs)?;
        self.push(Op::MatMul { x, weight, bias })
    }

    pub fn norm(&mut self, x: Value, size: u32) -> Result<Value> {
        let weight = Some(self.vector(size, 0.5, 1.5)?);
        self.push(Op::Norm { x, weight, size, eps: 1e-5 })
    }

    /// Reads `x` back as the hidden states.
    pub fn read(&mut self, x: Value) -> Result<()> {
        let selected = self.push(Op::Select { x })?;
        self.program.set_hidden(self.plan, selected)
    }

    /// Reads `x` back as the logits, so that a case can check a second value.
    pub fn read_too(&mut self, x: Value) -> Result<()> {
        let selected = self.push(Op::Select { x })?;
        self.program.set_logits(self.plan, selected)
    }

    /// Samples from `logits`, which must be selected rows.
    pub fn sample(&mut self, logits: Value) -> Result<()> {
        self.program.set_logits(self.plan, logits)?;
        self.push(Op::Sample { logits }).map(drop)
    }

    /// Describes the KV caches, ops and weights, one on each line.
    pub fn describe(&self) -> Vec<String> {
        let caches = self.program.kv_caches().map(|(_, cache)| format!("{cache:?}"));
        let ops = self.program.plans().flat_map(|(_, plan)| {
            plan.ops().map(|(value, op)| format!("{value:?}, {} wide = {op:?}", plan.width(value)))
        });
        let weights = self.program.weights().map(|(id, weight)| {
            format!("{id:?} = {}, {} rows of {}", weight.format, weight.rows, weight.columns)
        });
        caches.chain(ops).chain(weights).collect()
    }
}
