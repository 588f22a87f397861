//! Typed questions, scans and embeddings.

use weftline_engine::{Blueprint, Checkpoint};

use crate::decide::{self, Decider, ModelInfo};
use crate::{Error, Format, Model};

impl Model {
    /// The async side of [`decide`], which also takes profiles and heads, batches many states and fits
    /// heads. It keeps the model open.
    ///
    /// It runs at [`Precision::Exact`](crate::Precision::Exact), unless the model was opened with another
    /// [`precision`](crate::Builder::precision).
    pub fn decider(&self) -> Decider {
        let template = self.template().cloned().map_err(|error| match error {
            Error::NoTemplate => {
                "the model has no chat template; supply one, or a profile that needs none".into()
            }
            broken => broken.to_string(),
        });
        Decider::new(self.engine().clone(), self.tokenizer().clone(), template, self.info().clone())
            .exact(self.decides_exactly())
            .owned_by(self.clone())
    }

    /// Answers typed questions about a text, which is evaluated once.
    #[cfg(not(target_family = "wasm"))]
    pub fn ask(&self, request: &decide::Request) -> crate::Result<decide::Response> {
        Ok(decide::wait(self.decider().ask(request))?)
    }

    /// Finds the windows of a long text that answer yes.
    #[cfg(not(target_family = "wasm"))]
    pub fn scan(&self, request: &decide::ScanRequest) -> crate::Result<decide::Scan> {
        Ok(decide::wait(self.decider().scan(request))?)
    }

    /// A pooled hidden state for each text.
    #[cfg(not(target_family = "wasm"))]
    pub fn embed(&self, request: &decide::EmbedRequest) -> crate::Result<decide::Embeddings> {
        Ok(decide::wait(self.decider().embed(request))?)
    }
}

/// `quantize` is the format that float weights were given while loading.
pub(crate) fn info(checkpoint: &Checkpoint, blueprint: &Blueprint, quantize: Option<Format>) -> ModelInfo {
    let mut info = ModelInfo::new(checkpoint, blueprint);
    if let Some(format) = quantize.filter(|_| info.weight_format == "float") {
        info.weight_format = format.to_string().to_lowercase();
    }
    info
}

impl From<decide::Error> for Error {
    fn from(error: decide::Error) -> Self {
        match error {
            decide::Error::Engine(error) => error.into(),
            other => Self::Decide(other),
        }
    }
}
