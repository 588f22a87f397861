//! Weight loading: runs each weight's loader, and uploads the result to a runner.

use std::ops::ControlFlow;

use weftline_kernels::{Program, Runner, WeightId};

use super::weight_loader::{WeightLoader, chunks};
use super::{Checkpoint, ModelError, Result, Tensor};

/// The weights of a program that come from one checkpoint.
#[derive(Clone, Debug)]
pub struct Weights {
    pub loaders: Vec<(WeightId, WeightLoader)>,
    /// The tensors of the checkpoint that the model was planned from, which the loaders refer to by index.
    pub tensors: Vec<Tensor>,
}

impl Weights {
    /// Uploads every weight, one bounded chunk at a time. `advance` gets the size of each chunk in bytes, and
    /// may cancel the upload.
    pub async fn upload(
        &self,
        checkpoint: &Checkpoint,
        program: &Program,
        runner: &mut dyn Runner,
        mut advance: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<()> {
        if checkpoint.tensors() != self.tensors {
            return Err(ModelError::OtherCheckpoint);
        }
        let mut report = |bytes| advance(bytes).continue_value().ok_or(ModelError::Cancelled);
        report(0)?;
        for (id, loader) in &self.loaders {
            let weight = &program[*id];
            let row_bytes = loader.source_row_bytes(checkpoint).max(weight.row_bytes() as u64);
            for rows in chunks(weight.rows.into(), row_bytes) {
                let bytes = loader.load(checkpoint, rows.clone(), weight.format).await?;
                runner.upload(*id, rows.start as u32, &bytes).await?;
                report(bytes.len() as u64)?;
            }
        }
        Ok(())
    }
}
