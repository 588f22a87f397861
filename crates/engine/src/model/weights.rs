//! Carries a checkpoint's tensors to a runner.

use std::ops::ControlFlow;

use weftline_kernels::{Program, Runner, WeightId};

use super::recipe::{Recipe, chunks};
use super::{Checkpoint, ModelError, Result, Tensor};

/// The weights of a program that come from one checkpoint.
#[derive(Clone, Debug)]
pub struct Weights {
    pub recipes: Vec<(WeightId, Recipe)>,
    /// What the recipes refer to.
    pub tensors: Vec<Tensor>,
}

impl Weights {
    /// Hands each weight over, a bounded chunk at a time. `advance` gets the size of each, and may cancel.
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
        for (id, recipe) in &self.recipes {
            let weight = &program[*id];
            let row_bytes = recipe.source_row_bytes(checkpoint).max(weight.row_bytes() as u64);
            for rows in chunks(weight.rows.into(), row_bytes) {
                let bytes = recipe.make(checkpoint, rows.clone(), weight.format).await?;
                runner.upload(*id, rows.start as u32, &bytes).await?;
                report(bytes.len() as u64)?;
            }
        }
        Ok(())
    }
}
