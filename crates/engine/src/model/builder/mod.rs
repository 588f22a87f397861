//! The builder, to which an architecture describes its network with metadata keys, named tensors and ops. An
//! architecture never sees a device or a weight format.
//!
//! Metadata keys are given without the architecture's prefix. Inside [`Builder::layers`], tensors are named
//! without `blk.N.`, and a key that holds an array gives the current layer's entry.

mod keys;
#[cfg(not(target_arch = "wasm32"))]
mod lora;
mod rotation;
mod transforms;
mod unsupported;
mod weights;

use std::collections::{HashMap, VecDeque};
use std::rc::Rc;
use std::sync::Arc;

use weftline_kernels::{Activation, KvCacheId, MAX_SIZE, Op, PlanId, Program, StateId, Value, WeightId};

pub use weights::{Projection, Shape};

use self::rotation::RotatedWeights;
use self::transforms::{MatrixTransforms, Rotation, is_rounding_scale};
use super::blocks::embedding::CLASSIFIER;
use super::blocks::kv_cache::LayerKvCache;
use super::draft::ASSISTANT_ARCHITECTURE;
use super::long_rope::LongRopeFactors;
#[cfg(not(target_arch = "wasm32"))]
use super::lora::LoraStack;
use super::weight_loader::WeightLoader;
use super::weights::Weights;
use super::{BuildOptions, Checkpoint, ImageInput, ModelError, Result};

/// Gemma 4's last KV cache of full attention, and its last with a sliding window.
type LastKvCaches = [Option<Rc<dyn LayerKvCache>>; 2];

/// The parts of a target model's plan that a draft can attach to.
pub struct DraftTarget {
    pub architecture: String,
    pub plan: PlanId,
    pub embedding: WeightId,
    pub lm_head: WeightId,
    /// The residual stream before each layer, and after the last.
    pub residuals: Vec<Value>,
    pub logits: Value,
    /// The transforms of the target's matrices, which include the embedding and the LM head.
    pub transforms: MatrixTransforms,
    pub last_kv_caches: LastKvCaches,
}

/// Records a model's ops in a program, and a weight loader for each of its weights.
pub struct Builder<'a> {
    checkpoint: &'a Checkpoint,
    pub architecture: &'a str,
    pub options: BuildOptions,
    pub program: &'a mut Program,
    /// The plan that ops are added to.
    pub plan: PlanId,
    loaders: Vec<(WeightId, WeightLoader)>,
    /// The indices in `loaders` of the weights with each name, so that two plans can share a weight.
    declared: HashMap<String, Vec<usize>>,
    /// How images enter, if the image plan is being described.
    pub image_input: Option<Arc<ImageInput>>,
    /// The first plan's KV caches that the image plan has yet to take in place of new ones, in order.
    pub reusable_kv_caches: VecDeque<KvCacheId>,
    /// The same for recurrent states.
    reusable_states: VecDeque<StateId>,
    /// For each tensor of the checkpoint, whether the model has used it or chosen to ignore it.
    used: Vec<bool>,
    rotated: Option<RotatedWeights<'a>>,
    pub transforms: MatrixTransforms,
    /// The result of each rotation of a value.
    rotated_values: HashMap<(PlanId, Value, Rotation), Value>,
    #[cfg(not(target_arch = "wasm32"))]
    pub lora: LoraStack,
    residuals: Vec<Value>,
    draft_target: Option<DraftTarget>,
    /// The KV caches that an assistant may read.
    pub last_kv_caches: LastKvCaches,
    /// Both sets of RoPE frequencies, if long sequences have their own.
    pub long_rope: Option<LongRopeFactors>,
    /// The layer that is being described.
    layer: Option<u32>,
    /// The number of layers that plain decoding runs.
    pub num_layers: u32,
    /// The width of the residual stream.
    pub hidden_size: u32,
    pub vocab_size: u32,
    /// The longest sequence that the model was made for.
    pub context_length: u32,
    /// The epsilon of every norm.
    pub rms_norm_eps: f32,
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
            loaders: Vec::new(),
            declared: HashMap::new(),
            image_input: None,
            reusable_kv_caches: VecDeque::new(),
            reusable_states: VecDeque::new(),
            used: checkpoint.tensors().iter().map(|tensor| is_rounding_scale(&tensor.name)).collect(),
            rotated: RotatedWeights::read(checkpoint.metadata())?,
            transforms: HashMap::new(),
            rotated_values: HashMap::new(),
            #[cfg(not(target_arch = "wasm32"))]
            lora: LoraStack::default(),
            residuals: Vec::new(),
            draft_target: None,
            last_kv_caches: [None, None],
            long_rope: None,
            layer: None,
            num_layers: 0,
            hidden_size: 0,
            vocab_size: 0,
            context_length: 0,
            rms_norm_eps: 0.0,
        };
        net.refuse_unsupported_keys()?;
        net.hidden_size = net.length("embedding_length")?;
        net.context_length = net.integer_in("context_length", None, 1..=u32::MAX)?.min(MAX_SIZE);
        net.rms_norm_eps = net.norm_epsilon()?;

        // Trailing blocks are multi-token prediction (MTP) heads, which plain decoding does not use. An assistant
        // counts all its layers as such.
        let blocks = net.count("block_count")?;
        net.num_layers = blocks;
        if architecture != ASSISTANT_ARCHITECTURE {
            net.num_layers -= net.integer_in("nextn_predict_layers", Some(0), 0..=blocks - 1)?;
        }
        for block in net.num_layers..blocks {
            net.ignore_tensors(&format!("blk.{block}."));
        }
        Ok(net)
    }

    /// Checks that a decoder's attention is causal, and reads the vocabulary size. A whole model needs this step, while a
    /// DSpark draft has neither property.
    pub fn begin_model(&mut self) -> Result<()> {
        if !self.is_encoder() {
            self.refuse_if_false("attention.causal")?;
            self.refuse_unsupported_window()?;
        }
        let rows = self.shape("token_embd.weight")?.rows;
        self.vocab_size = self.integer_in("vocab_size_unpadded", Some(rows), 1..=rows)?;
        Ok(())
    }

    /// Starts the image plan. Describing the model again then uses the weights, KV caches and recurrent states of
    /// the first description.
    pub fn begin_image_plan(&mut self, input: Arc<ImageInput>) {
        self.plan = self.program.add_plan();
        self.image_input = Some(input);
        self.reusable_kv_caches = self.program.kv_caches().map(|(id, _)| id).collect();
        self.reusable_states = self.program.states().map(|(id, _)| id).collect();
    }

    /// Returns the weight loaders. A model with unused tensors is refused, because running it without them
    /// would give wrong answers.
    pub fn finish(self) -> Result<Weights> {
        #[cfg(not(target_arch = "wasm32"))]
        self.lora.finish()?;
        let tensors = self.checkpoint.tensors();
        if let Some(index) = self.used.iter().position(|used| !used) {
            let tensor = tensors[index].name.clone();
            return Err(ModelError::UnusedTensor { tensor, architecture: self.architecture.into() });
        }
        Ok(Weights { loaders: self.loaders, tensors: tensors.into() })
    }

    pub fn is_encoder(&self) -> bool {
        super::architectures::is_encoder(self.architecture)
    }

    /// Whether the model ends with a classifier, as a reranker does.
    pub fn has_classifier(&self) -> bool {
        self.has_tensor(&format!("{CLASSIFIER}.weight"))
    }

    /// The most tokens that attention sees.
    pub fn context(&self) -> u32 {
        self.options.context_for(self.context_length)
    }

    /// Passes the residual stream `x` through every layer. `layer` describes one layer, given its index and
    /// its input.
    pub fn layers(
        &mut self,
        mut x: Value,
        mut layer: impl FnMut(&mut Self, u32, Value) -> Result<Value>,
    ) -> Result<Value> {
        self.residuals = vec![x];
        for index in 0..self.num_layers {
            self.layer = Some(index);
            x = layer(self, index, x)?;
            self.residuals.push(x);
        }
        self.layer = None;
        Ok(x)
    }

    /// Calls `describe` with the tensors and keys of the layer `index`, for a model that runs that layer again.
    pub fn in_layer<T>(&mut self, index: u32, describe: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.layer.replace(index);
        let result = describe(self);
        self.layer = outer;
        result
    }

    /// How many numbers `x` has for each token.
    pub fn width(&self, x: Value) -> u32 {
        self.program[self.plan].width(x)
    }

    /// Sets the plan's outputs, and records the token embedding and the LM head for a draft to share.
    pub fn set_outputs(
        &mut self,
        hidden: Value,
        logits: Value,
        embedding: WeightId,
        lm_head: WeightId,
    ) -> Result<()> {
        let plan = self.plan;
        self.draft_target = Some(DraftTarget {
            architecture: self.architecture.into(),
            plan,
            embedding,
            lm_head,
            residuals: std::mem::take(&mut self.residuals),
            logits,
            transforms: self.transforms.clone(),
            last_kv_caches: std::mem::take(&mut self.last_kv_caches),
        });
        self.program.set_hidden(plan, hidden)?;
        Ok(self.program.set_logits(plan, logits)?)
    }

    pub fn take_draft_target(&mut self) -> DraftTarget {
        self.draft_target.take().expect("every architecture ends with its LM head")
    }

    /// Declares a recurrent state of this shape for each sequence.
    pub fn state(&mut self, shape: &[u32]) -> Result<StateId> {
        if let Some(state) = self.reusable_states.pop_front() {
            return Ok(state);
        }
        Ok(self.program.add_state(shape.iter().fold(1, |size, &dim| dim.saturating_mul(size)))?)
    }

    /// Applies an RMS norm to each token, with the weight `NAME.weight`.
    pub fn rms_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        self.head_rms_norm(x, name, self.width(x))
    }

    /// Applies an RMS norm to each head of `size` values, with the weight `NAME.weight`.
    pub fn head_rms_norm(&mut self, x: Value, name: &str, size: u32) -> Result<Value> {
        let weight = Some(self.vector(&format!("{name}.weight"), size)?);
        self.push(Op::Norm { x, weight, size, eps: self.rms_norm_eps })
    }

    /// Applies a LayerNorm to each token, with the weight `NAME.weight`, and with `NAME.bias` if that exists.
    pub fn layer_norm(&mut self, x: Value, name: &str) -> Result<Value> {
        let weight = Some(self.vector(&format!("{name}.weight"), self.width(x))?);
        let bias = self.bias(&Projection::whole(name, self.width(x).into()))?;
        self.push(Op::LayerNorm { x, weight, bias, eps: self.rms_norm_eps })
    }

    pub fn activate(&mut self, activation: Activation, x: Value) -> Result<Value> {
        self.push(Op::Activate { x, activation })
    }

    pub fn tanh(&mut self, x: Value) -> Result<Value> {
        self.push(Op::SoftCap { x, cap: 1.0 })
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

    /// A pre-norm residual block: `x + branch(rms_norm(x))`, where `norm` names the norm's tensor.
    pub fn residual(
        &mut self,
        x: Value,
        norm: &str,
        branch: impl FnOnce(&mut Self, Value) -> Result<Value>,
    ) -> Result<Value> {
        let normed = self.rms_norm(x, norm)?;
        let update = branch(self, normed)?;
        self.add(x, update)
    }
}
