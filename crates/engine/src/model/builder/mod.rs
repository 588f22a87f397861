//! What an architecture sees: metadata keys, named tensors and ops. It sees no device and no weight format.
//!
//! Keys are given without the architecture's prefix. Inside [`Builder::layers`], tensors are named
//! without `blk.N.`, and a key that holds an array gives that layer's entry.

mod keys;
mod weights;

use weftline_kernels::{Activation, CacheId, GroupId, MAX_SIZE, Op, PlanId, Program, StateId, Value};

pub use weights::Part;

use super::recipe::Recipe;
use super::{BuildOptions, Checkpoint, ModelError, Result};

pub struct Builder<'a> {
    checkpoint: &'a Checkpoint,
    architecture: &'a str,
    options: BuildOptions,
    program: Program,
    plan: PlanId,
    recipes: Vec<Recipe>,
    /// For each tensor of the checkpoint, whether the model has accounted for it.
    used: Vec<bool>,
    /// The layer that is being described.
    layer: Option<u32>,
    /// The number of layers that plain decoding runs.
    pub layer_count: u32,
    /// The width of the residual stream.
    pub hidden: u32,
    pub vocabulary: u32,
    pub context_length: u32,
    /// The epsilon of every norm.
    pub eps: f32,
}

impl<'a> Builder<'a> {
    pub fn new(checkpoint: &'a Checkpoint, architecture: &'a str, options: BuildOptions) -> Result<Self> {
        let mut program = Program::new();
        let mut net = Self {
            checkpoint,
            architecture,
            options,
            plan: program.add_plan(),
            program,
            recipes: Vec::new(),
            used: vec![false; checkpoint.tensors().len()],
            layer: None,
            layer_count: 0,
            hidden: 0,
            vocabulary: 0,
            context_length: 0,
            eps: 0.0,
        };
        net.refuse_unsupported_keys()?;
        net.hidden = net.length("embedding_length")?;
        net.context_length = net.within("context_length", None, 1..=u32::MAX)?.min(MAX_SIZE);
        net.eps = net.positive("attention.layer_norm_rms_epsilon", None)?;
        net.vocabulary = net.shape("token_embd.weight")?.1;

        // Trailing blocks predict further tokens, which plain decoding has no use for.
        let blocks = net.count("block_count")?;
        net.layer_count = blocks - net.within("nextn_predict_layers", Some(0), 0..=blocks - 1)?;
        (net.layer_count..blocks).for_each(|block| net.skip(&format!("blk.{block}.")));
        Ok(net)
    }

    /// Refuses a model with tensors left over: running it without them would give wrong answers.
    pub fn finish(self) -> Result<(Program, PlanId, Vec<Recipe>)> {
        match self.used.iter().position(|used| !used) {
            None => Ok((self.program, self.plan, self.recipes)),
            Some(index) => Err(ModelError::UnusedTensor {
                tensor: self.checkpoint.tensors()[index].name.clone(),
                architecture: self.architecture.into(),
            }),
        }
    }

    /// The longest sequence that will be run.
    pub fn context(&self) -> u32 {
        self.options.context.unwrap_or(self.context_length)
    }

    /// Passes the residual stream through every layer, which `layer` describes given its index.
    pub fn layers(
        &mut self,
        mut x: Value,
        mut layer: impl FnMut(&mut Self, u32, Value) -> Result<Value>,
    ) -> Result<Value> {
        for index in 0..self.layer_count {
            self.layer = Some(index);
            x = layer(self, index, x)?;
        }
        self.layer = None;
        Ok(x)
    }

    pub fn push(&mut self, op: Op) -> Result<Value> {
        Ok(self.program.push(self.plan, op)?)
    }

    pub fn width(&self, x: Value) -> u32 {
        self.program[self.plan].width(x)
    }

    /// Names the plan's results, and draws from the logits.
    pub fn output(&mut self, hidden: Value, logits: Value) -> Result<()> {
        self.program.set_hidden(self.plan, hidden)?;
        self.program.set_logits(self.plan, logits)?;
        self.push(Op::Sample { logits }).map(drop)
    }

    /// A key/value cache. Those with the same window share a group.
    pub fn cache(&mut self, heads: u32, head_size: u32, window: Option<u32>) -> Result<CacheId> {
        let existing = self.program.groups().find(|(_, group)| group.window == window).map(|(id, _)| id);
        let group: GroupId = existing.map_or_else(|| self.program.add_group(window), Ok)?;
        Ok(self.program.add_cache(group, heads, head_size, self.options.cache)?)
    }

    /// A recurrent state of this shape.
    pub fn state(&mut self, shape: &[u32]) -> Result<StateId> {
        Ok(self.program.add_state(shape.iter().fold(1, |size, &dim| dim.saturating_mul(size)))?)
    }

    /// The RMS norm of whole rows.
    pub fn norm(&mut self, x: Value, name: &str) -> Result<Value> {
        self.head_norm(x, name, self.width(x))
    }

    /// The RMS norm of each head of `size` values.
    pub fn head_norm(&mut self, x: Value, name: &str, size: u32) -> Result<Value> {
        let weight = Some(self.vector(&format!("{name}.weight"), size)?);
        self.push(Op::Norm { x, weight, size, eps: self.eps })
    }

    pub fn add(&mut self, a: Value, b: Value) -> Result<Value> {
        self.push(Op::Add { a, b })
    }

    /// `x * factor`, at no cost if the factor is 1.
    pub fn scale(&mut self, x: Value, factor: f32) -> Result<Value> {
        if factor == 1.0 { Ok(x) } else { self.push(Op::Scale { x, factor, weight: None }) }
    }

    /// `activation(gate) * x`.
    pub fn gate(&mut self, activation: Activation, gate: Value, x: Value) -> Result<Value> {
        self.push(Op::Gate { gate, x, activation })
    }

    /// `x + branch(norm(x))`.
    pub fn residual(
        &mut self,
        x: Value,
        norm: &str,
        branch: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let normed = self.norm(x, norm)?;
        let update = branch(self, normed)?;
        self.add(x, update)
    }
}
