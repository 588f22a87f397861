//! LoRA adapters: reads them from GGUF files and PEFT folders, and stacks their matrices for a program.

mod gguf;
mod stack;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use weftline_kernels::MAX_LORA_RANK;

pub(super) use self::stack::{LoraStack, StackedLayer};
use super::ollama::UNPERMUTED_QK;
use super::safetensors::peft;
use super::{Checkpoint, ModelError, Result};

/// A LoRA adapter in memory, or the sum of several. Clones share the matrices.
#[derive(Clone)]
pub struct LoraAdapter {
    /// Each file, with the user's scale.
    terms: Vec<(Arc<LoraFile>, f32)>,
}

struct LoraFile {
    path: PathBuf,
    layers: LoraLayers,
}

/// The adapted layers, by the GGUF name of the model's tensor, such as `blk.0.attn_q.weight`.
pub(super) type LoraLayers = BTreeMap<String, LoraLayer>;

/// The update `scale * B A` of one matrix of a model.
pub(super) struct LoraLayer {
    /// A has a row for each rank. For an embedding, it is transposed: it has a row for each token.
    pub a: FloatMatrix,
    /// B has a row for each output.
    pub b: FloatMatrix,
    pub scale: f32,
}

/// A row-major matrix, which is not empty.
pub(super) struct FloatMatrix {
    pub values: Vec<f32>,
    pub columns: usize,
}

impl FloatMatrix {
    pub fn rows(&self) -> usize {
        self.values.len() / self.columns
    }

    pub fn row(&self, index: usize) -> &[f32] {
        &self.values[index * self.columns..][..self.columns]
    }
}

impl LoraAdapter {
    /// Reads an adapter for `model` from a GGUF file or a PEFT folder. `scale` multiplies the adapter's own scale.
    pub fn open(path: impl AsRef<Path>, scale: f32, model: &Checkpoint) -> Result<Self> {
        let path = path.as_ref();
        let layers = read(path, scale, model).map_err(|cause| refusal(path, cause))?;
        Ok(Self { terms: vec![(Arc::new(LoraFile { path: path.into(), layers }), scale)] })
    }

    /// One adapter that applies all of `adapters`. Their ranks add up.
    pub fn sum<'a>(adapters: impl IntoIterator<Item = &'a Self>) -> Self {
        Self { terms: adapters.into_iter().flat_map(|adapter| adapter.terms.clone()).collect() }
    }
}

impl std::fmt::Debug for LoraAdapter {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_list().entries(self.terms.iter().map(|(file, scale)| (&file.path, scale))).finish()
    }
}

fn read(path: &Path, scale: f32, model: &Checkpoint) -> Result<LoraLayers> {
    let layers = if path.is_dir() {
        peft::read(path, model.metadata())?
    } else if path.ends_with(peft::CONFIG) || path.ends_with(peft::WEIGHTS) {
        peft::read(&path.with_file_name(""), model.metadata())?
    } else {
        gguf::read(path, model.metadata())?
    };
    if layers.is_empty() {
        return Err(problem("it adapts no layer of a text model".into()));
    }
    let has_unpermuted_qk = model.metadata().get(UNPERMUTED_QK)? == Some(true);
    for (name, layer) in &layers {
        if has_unpermuted_qk && (name.contains(".attn_q") || name.contains(".attn_k")) {
            return Err(problem(format!(
                "it adapts `{name}`, whose rows Ollama's converter orders differently; use the model's checkpoint, or \
                 a GGUF file from llama.cpp's converter"
            )));
        }
        if layer.b.columns > MAX_LORA_RANK as usize {
            return Err(problem(format!(
                "its rank of {} is over the limit of {MAX_LORA_RANK}",
                layer.b.columns
            )));
        }
        if !(scale * layer.scale).is_finite() {
            return Err(problem(format!("its scale is {}, which is not finite", scale * layer.scale)));
        }
        if !layer.a.values.iter().chain(&layer.b.values).all(|value| value.is_finite()) {
            return Err(problem(format!("its matrices for `{name}` hold a number that is not finite")));
        }
    }
    Ok(layers)
}

/// An error whose message is `text` alone, to be the cause of a [`refusal`].
pub(super) fn problem(text: String) -> ModelError {
    ModelError::Options(text)
}

fn refusal(path: &Path, cause: ModelError) -> ModelError {
    ModelError::InLora { path: path.into(), cause: Box::new(cause) }
}
