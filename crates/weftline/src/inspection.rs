//! What a model's header tells.

use std::fmt;

use weftline_engine::Checkpoint;
use weftline_gguf::Metadata;
use weftline_kernels::{Draw, Input, PAGE_TOKENS, Sequence, Step};

use crate::open::Text;
use crate::source::Found;
use crate::{Builder, Device, MemoryEstimate, ModelSource, Result, Template, Tensor, Tokenizer};

/// A model of which only the header has been read, with the options that it would be opened with.
pub struct Inspection {
    checkpoint: Checkpoint,
    builder: Builder,
    download_bytes: Option<u64>,
}

/// Where and how a model would run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Placement {
    /// The device that would be chosen.
    pub device: Device,
    /// The context that it has room for.
    pub context: u32,
    /// The kernels of a step that decodes one token, a line each, if they were asked for.
    pub decode_kernels: Vec<String>,
    /// The kernels of a step that reads a chunk of a prompt, likewise.
    pub prefill_kernels: Vec<String>,
}

impl Builder {
    /// Reads a model's header. Of a remote model only the header is fetched, and nothing is stored.
    pub fn inspect(self, source: impl Into<ModelSource>) -> Result<Inspection> {
        let (checkpoint, download_bytes) = match self.finder.find(source.into())? {
            Found::Local(checkpoint) => (*checkpoint, None),
            #[cfg(feature = "hub")]
            Found::Remote(model) => (crate::open::remote::read_headers(&model)?, Some(model.size())),
        };
        Ok(Inspection { checkpoint, builder: self, download_bytes })
    }
}

impl Inspection {
    /// The keys and values of the header. A folder's are those of the GGUF that it would convert to.
    pub fn metadata(&self) -> &Metadata {
        self.checkpoint.metadata()
    }

    /// Every tensor.
    pub fn tensors(&self) -> &[Tensor] {
        self.checkpoint.tensors()
    }

    /// The size of the model's files, if they have yet to be downloaded.
    pub fn download_bytes(&self) -> Option<u64> {
        self.download_bytes
    }

    /// Builds the tokenizer, which works even if the rest of the model is not supported.
    pub fn tokenizer(&self) -> Result<Tokenizer> {
        Ok(self.checkpoint.tokenizer()?)
    }

    /// Builds the chat template, likewise.
    pub fn template(&self) -> Result<Template> {
        Text::read(&self.checkpoint, self.builder.template.as_deref())?.template().cloned()
    }

    /// The memory that the model needs, or an error that names what about it is not supported.
    pub fn check(&self) -> Result<MemoryEstimate> {
        let blueprint = self.builder.blueprint(&self.checkpoint)?;
        self.tokenizer()?;
        Ok(self.builder.options.engine(&blueprint, &weftline_kernels::Device::new("any")).estimate())
    }

    /// Opens the device that the model would run on, and checks that it fits. With `list_kernels` the
    /// program is compiled too, which may take its weights' room for a moment.
    pub async fn place(&mut self, list_kernels: bool) -> Result<Placement> {
        let (blueprint, options) = (self.builder.blueprint(&self.checkpoint)?, self.builder.options);
        let (site, context) = self.builder.device.place(&blueprint, &options).await?;
        let (mut decode_kernels, mut prefill_kernels) = (Vec::new(), Vec::new());
        if list_kernels {
            let (program, device) = (blueprint.program(), site.backend().device());
            let capacity = options.engine(&blueprint, device).capacity();
            let mut runner = site.backend().compile(program.clone(), capacity, options.precision)?;
            let step = |input: Input| {
                let pages = vec![0; input.rows().div_ceil(PAGE_TOKENS) as usize];
                let mut sequence = Sequence::new(0, input, vec![pages; program.groups().len()]);
                (sequence.select, sequence.draw) = (vec![sequence.input.rows() - 1], Some(Draw::Continue));
                Step::new(blueprint.plan(), vec![sequence])
            };
            let ids = vec![0; device.prefill_rows.clamp(1, context) as usize];
            decode_kernels = runner.explain(&step(Input::Drawn))?;
            prefill_kernels = runner.explain(&step(Input::Tokens { position: 0, ids }))?;
        }
        let device = site.device.clone();
        self.builder.device.given = Some(site);
        Ok(Placement { device, context, decode_kernels, prefill_kernels })
    }
}

impl fmt::Debug for Inspection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspection").field("checkpoint", &self.checkpoint).finish_non_exhaustive()
    }
}
