use std::ops::ControlFlow;
use std::sync::Arc;

use weftline_kernels::{CacheEncoding, Format, PlanId, Program, Runner};

use super::builder::Builder;
use super::recipe::{Recipe, chunks};
use super::{Checkpoint, ModelError, Result, Tensor, architectures};

/// The choices that change a model's program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BuildOptions {
    /// How keys and values are cached. F16 by default.
    pub cache: CacheEncoding,
    /// Q8_0 or Q4_0, to encode float matrices while loading. The head gets Q8_0 either way. Routers and
    /// other small, sensitive matrices stay as stored, and so do rows that are not whole blocks.
    pub quantize: Option<Format>,
    /// The longest sequence that will be run; by default the model's own limit. It chooses between the
    /// long and the short RoPE factors of models that have both.
    pub context: Option<u32>,
}

impl Default for BuildOptions {
    fn default() -> Self {
        Self { cache: CacheEncoding::F16, quantize: None, context: None }
    }
}

impl BuildOptions {
    /// Sets [`cache`](Self#structfield.cache).
    #[must_use]
    pub fn cache(self, cache: CacheEncoding) -> Self {
        Self { cache, ..self }
    }

    /// Sets [`quantize`](Self#structfield.quantize).
    #[must_use]
    pub fn quantize(self, format: impl Into<Option<Format>>) -> Self {
        Self { quantize: format.into(), ..self }
    }

    /// Sets [`context`](Self#structfield.context).
    #[must_use]
    pub fn context(self, tokens: impl Into<Option<u32>>) -> Self {
        Self { context: tokens.into(), ..self }
    }
}

/// A model's program, and where each of its weights comes from. Making one reads no weight, so it also
/// tells whether a model is supported and how much memory it needs.
#[derive(Clone, Debug)]
pub struct Blueprint {
    program: Arc<Program>,
    plan: PlanId,
    /// One for each weight of the program.
    recipes: Vec<Recipe>,
    /// What the recipes refer to.
    tensors: Vec<Tensor>,
    vocabulary: u32,
    hidden_size: u32,
    context_length: u32,
}

impl Blueprint {
    /// Plans the model, or says by name what about it is not supported.
    pub fn new(checkpoint: &Checkpoint, options: &BuildOptions) -> Result<Self> {
        if let Some(format) = options.quantize.filter(|f| !matches!(f, Format::Q8_0 | Format::Q4_0)) {
            return Err(ModelError::Quantize(format));
        }
        let architecture = checkpoint.metadata().require("general.architecture")?;
        let describe = architectures::find(architecture)?;
        let mut net = Builder::new(checkpoint, architecture, *options)?;
        describe(&mut net)?;
        let (vocabulary, hidden_size, context_length) = (net.vocabulary, net.hidden, net.context_length);
        let (program, plan, recipes) = net.finish()?;
        let (program, tensors) = (Arc::new(program), checkpoint.tensors().into());
        Ok(Self { program, plan, recipes, tensors, vocabulary, hidden_size, context_length })
    }

    /// What a backend compiles.
    pub fn program(&self) -> &Arc<Program> {
        &self.program
    }

    /// The forward pass, from tokens to the hidden states, the logits and a draw.
    pub fn plan(&self) -> PlanId {
        self.plan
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

    /// The size of all weights as they are uploaded.
    pub fn weight_bytes(&self) -> u64 {
        self.program.weights().map(|(_, weight)| weight.bytes()).sum()
    }

    /// Hands every weight to `runner`, a bounded chunk at a time. `progress` gets the bytes done and
    /// their total, at the start and after each chunk, and may cancel.
    pub async fn upload(
        &self,
        checkpoint: &Checkpoint,
        runner: &mut dyn Runner,
        mut progress: impl FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<()> {
        if checkpoint.tensors() != self.tensors {
            return Err(ModelError::OtherCheckpoint);
        }
        let (mut done, total) = (0, self.weight_bytes());
        let mut report = |done| progress(done, total).continue_value().ok_or(ModelError::Cancelled);
        report(done)?;
        let weights: Vec<_> = self.program.weights().collect();
        for ((id, weight), recipe) in weights.into_iter().zip(&self.recipes) {
            let row_bytes = recipe.source_row_bytes(checkpoint).max(weight.row_bytes() as u64);
            for rows in chunks(weight.rows.into(), row_bytes) {
                let bytes = recipe.make(checkpoint, rows.clone(), weight.format).await?;
                runner.upload(id, rows.start as u32, &bytes).await?;
                done += bytes.len() as u64;
                recipe.release(checkpoint, rows);
                report(done)?;
            }
        }
        Ok(())
    }
}
