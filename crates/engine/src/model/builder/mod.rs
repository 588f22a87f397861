//! What an architecture sees: metadata keys, named tensors and ops. It sees no device and no weight format.
//!
//! Keys are given without the architecture's prefix. Inside [`Builder::layers`], tensors are named
//! without `blk.N.`, and a key that holds an array gives that layer's entry.

mod keys;
mod unsupported;
mod weights;

use std::collections::HashMap;

use weftline_kernels::{Activation, MAX_SIZE, Op, PlanId, Program, StateId, Value, WeightId};

pub use weights::Part;

use super::long_rope::LongRopeFactors;
use super::recipe::Recipe;
use super::weights::Weights;
use super::{BuildOptions, Checkpoint, ModelError, Result};

/// Where a draft can attach to a model.
pub struct Ends {
    pub plan: PlanId,
    pub embedding: WeightId,
    pub head: WeightId,
    /// The residual stream before each layer, and after the last.
    pub residuals: Vec<Value>,
    pub logits: Value,
}

pub struct Builder<'a> {
    checkpoint: &'a Checkpoint,
    pub architecture: &'a str,
    pub options: BuildOptions,
    pub program: &'a mut Program,
    /// The plan that ops are added to.
    pub plan: PlanId,
    recipes: Vec<(WeightId, Recipe)>,
    /// The place of each recipe by its weight's name, so that two plans share a weight.
    declared: HashMap<String, usize>,
    /// For each tensor of the checkpoint, whether the model has accounted for it.
    used: Vec<bool>,
    residuals: Vec<Value>,
    ends: Option<Ends>,
    /// Each token's row in the tables of basis caches, which all layers share.
    pub basis_index: Option<Value>,
    /// Both sets of RoPE frequencies, if long sequences have their own.
    pub long_rope: Option<LongRopeFactors>,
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
    pub fn new(
        checkpoint: &'a Checkpoint,
        architecture: &'a str,
        options: BuildOptions,
        program: &'a mut Program,
        plan: PlanId,
    ) -> Result<Self> {
        let mut net = Self {
            checkpoint,
            architecture,
            options,
            program,
            plan,
            recipes: Vec::new(),
            declared: HashMap::new(),
            used: vec![false; checkpoint.tensors().len()],
            residuals: Vec::new(),
            ends: None,
            basis_index: None,
            long_rope: None,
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
        // Some of Ollama's Gemma 3 files leave out the epsilon, which is the same in the whole family.
        let usual_eps = (architecture == "gemma3").then_some(1e-6);
        net.eps = net.positive("attention.layer_norm_rms_epsilon", usual_eps)?;

        // Trailing blocks predict further tokens, which plain decoding has no use for.
        let blocks = net.count("block_count")?;
        net.layer_count = blocks - net.within("nextn_predict_layers", Some(0), 0..=blocks - 1)?;
        (net.layer_count..blocks).for_each(|block| net.skip(&format!("blk.{block}.")));
        Ok(net)
    }

    /// What a whole model has and a draft may lack: causal attention, and a vocabulary of its own.
    pub fn begin_decoder(&mut self) -> Result<()> {
        self.refuse_if_false("attention.causal")?;
        self.refuse_unsupported_window()?;
        self.vocabulary = self.shape("token_embd.weight")?.1;
        Ok(())
    }

    /// Refuses a model with tensors left over: running it without them would give wrong answers.
    pub fn finish(self) -> Result<Weights> {
        match self.used.iter().position(|used| !used) {
            None => Ok(Weights { recipes: self.recipes, tensors: self.checkpoint.tensors().into() }),
            Some(index) => Err(ModelError::UnusedTensor {
                tensor: self.checkpoint.tensors()[index].name.clone(),
                architecture: self.architecture.into(),
            }),
        }
    }

    /// The most tokens that attention sees.
    pub fn context(&self) -> u32 {
        self.options.context_for(self.context_length)
    }

    /// Passes the residual stream through every layer, which `layer` describes given its index.
    pub fn layers(
        &mut self,
        mut x: Value,
        mut layer: impl FnMut(&mut Self, u32, Value) -> Result<Value>,
    ) -> Result<Value> {
        self.residuals = vec![x];
        for index in 0..self.layer_count {
            self.layer = Some(index);
            x = layer(self, index, x)?;
            self.residuals.push(x);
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

    /// Names the plan's results, and the matrices at its two ends.
    pub fn output(
        &mut self,
        hidden: Value,
        logits: Value,
        embedding: WeightId,
        head: WeightId,
    ) -> Result<()> {
        let plan = self.plan;
        let residuals = std::mem::take(&mut self.residuals);
        self.ends = Some(Ends { plan, embedding, head, residuals, logits });
        self.program.set_hidden(plan, hidden)?;
        Ok(self.program.set_logits(plan, logits)?)
    }

    pub fn ends(&mut self) -> Ends {
        self.ends.take().expect("every architecture ends with its head")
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
