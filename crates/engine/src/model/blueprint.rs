use std::ops::ControlFlow;
use std::sync::Arc;

use weftline_kernels::{Backend, Capacity, Device, Op, PlanId, Precision, Program, Runner};

use super::builder::Builder;
use super::draft::{self, Draft, Drafter, Drafting, Rollback};
use super::weights::Weights;
use super::{BuildOptions, Checkpoint, LongRope, ModelError, Result, architectures};
use crate::{EngineBuilder, Runners};

/// A model's program, and where each of its weights comes from. Making one reads no weight, so it also
/// tells whether a model is supported and how much memory it needs.
#[derive(Clone, Debug)]
pub struct Blueprint {
    program: Arc<Program>,
    plan: PlanId,
    pub(crate) long_rope: Option<LongRope>,
    weights: Weights,
    vocabulary: u32,
    hidden_size: u32,
    context_length: u32,
    /// The tokens that attention sees, in endless mode.
    pub(crate) kept: Option<u32>,
    pub(crate) drafting: Option<Arc<Drafting>>,
}

impl Blueprint {
    /// Plans the model, or says by name what about it is not supported.
    pub fn new(checkpoint: &Checkpoint, options: &BuildOptions) -> Result<Self> {
        Self::plan_with(checkpoint, None, options)
    }

    /// Plans the model with a source of drafts, or says why the two do not fit.
    pub fn with_draft(checkpoint: &Checkpoint, draft: Draft, options: &BuildOptions) -> Result<Self> {
        Self::plan_with(checkpoint, Some(draft), options)
    }

    fn plan_with(checkpoint: &Checkpoint, draft: Option<Draft>, options: &BuildOptions) -> Result<Self> {
        options.check(draft.is_some())?;
        let architecture = checkpoint.metadata().require("general.architecture")?;
        let describe = architectures::find(architecture)?;
        let mut program = Program::new();
        let plan = program.add_plan();

        let mut net = Builder::new(checkpoint, architecture, *options, &mut program, plan)?;
        net.begin_decoder()?;
        describe(&mut net)?;
        let Builder { vocabulary, hidden: hidden_size, context_length, long_rope: rope_factors, .. } = net;
        let context = net.context();
        let ends = net.ends();
        let weights = net.finish()?;

        let options = options.context(options.context.or(options.endless.then_some(context)));
        let drafter = draft.map(|draft| draft::plan(draft, &ends, options, &mut program)).transpose()?;
        let rollback =
            if drafter.is_some() { Rollback::plan(&mut program, plan, ends.logits)? } else { None };
        program.push(plan, Op::Sample { logits: ends.logits })?;
        if rollback.is_some() && rope_factors.is_some() {
            return Err(ModelError::Unsupported("a draft for a recurrent model with LongRoPE".into()));
        }
        let long_rope =
            rope_factors.map(|factors| LongRope::plan(&mut program, plan, factors)).transpose()?;
        Ok(Self {
            program: Arc::new(program),
            plan,
            long_rope,
            weights,
            vocabulary,
            hidden_size,
            context_length,
            kept: options.endless.then_some(context),
            drafting: drafter.map(|drafter| Arc::new(Drafting { drafter, rollback })),
        })
    }

    /// What a backend compiles. A small draft model is a program of its own.
    pub fn program(&self) -> &Arc<Program> {
        &self.program
    }

    /// The forward pass, from tokens to the hidden states, the logits and a sampled token.
    pub fn plan(&self) -> PlanId {
        self.plan
    }

    /// The forward pass for a sequence of `length` tokens. It is [`plan`](Self::plan), unless the model has
    /// other RoPE factors for sequences that are longer than its original context, as Phi-3 does.
    pub fn plan_for(&self, length: u32) -> PlanId {
        match self.long_rope {
            Some(long_rope) if length > long_rope.short_limit => long_rope.plan,
            _ => self.plan,
        }
    }

    /// The width of the logits.
    pub fn vocabulary(&self) -> u32 {
        self.vocabulary
    }

    /// The width of the hidden states.
    pub fn hidden_size(&self) -> u32 {
        self.hidden_size
    }

    /// The longest sequence that the model was made for.
    pub fn context_length(&self) -> u32 {
        self.context_length
    }

    /// The size of all weights as they are uploaded, a draft's too.
    pub fn weight_bytes(&self) -> u64 {
        let own: u64 = self.program.weights().map(|(_, weight)| weight.bytes()).sum();
        own + self.small_model().map_or(0, Self::weight_bytes)
    }

    /// Prepares an engine for the model on `device`.
    pub fn engine(&self, device: &Device) -> EngineBuilder {
        EngineBuilder::from_blueprint(self, device)
    }

    /// Compiles the model for an engine's [`capacity`](EngineBuilder::capacity), and uploads its weights and
    /// those of the `draft` that it was planned with. `progress` gets the bytes done and their total, at the
    /// start and after each chunk, and may cancel.
    pub async fn load(
        &self,
        checkpoint: &Checkpoint,
        draft: Option<&Checkpoint>,
        backend: &dyn Backend,
        capacity: Capacity,
        precision: Precision,
        mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<Runners> {
        let compile = |model: &Self| backend.compile(model.program.clone(), capacity, precision);
        let mut runners =
            Runners { target: compile(self)?, draft: self.small_model().map(compile).transpose()? };
        let mut done = 0;
        let total = self.weight_bytes();
        let mut advance = |bytes| {
            done += bytes;
            progress(done, total)
        };
        self.weights.upload(checkpoint, &self.program, &mut *runners.target, &mut advance).await?;
        let drafter = self.drafting.as_ref().map(|drafting| &drafting.drafter);
        let (weights, program, runner): (_, _, &mut Box<dyn Runner>) = match (drafter, &mut runners.draft) {
            (Some(Drafter::DSpark(_, weights)), _) => (weights, &self.program, &mut runners.target),
            (Some(Drafter::Model(model)), Some(runner)) => (&model.weights, &model.program, runner),
            _ => return Ok(runners),
        };
        weights.upload(draft.ok_or(ModelError::OtherCheckpoint)?, program, &mut **runner, advance).await?;
        Ok(runners)
    }

    pub(crate) fn small_model(&self) -> Option<&Self> {
        match &self.drafting.as_ref()?.drafter {
            Drafter::Model(model) => Some(model),
            _ => None,
        }
    }
}
