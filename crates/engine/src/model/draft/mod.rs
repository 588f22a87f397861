//! What a model's program needs in order to verify drafts, and to make them.

mod dspark;
mod rollback;

use weftline_kernels::Program;

pub use dspark::{ARCHITECTURE, DSpark};
pub use rollback::Rollback;

use super::builder::Ends;
use super::weights::Weights;
use super::{Blueprint, BuildOptions, Checkpoint, ModelError, Result};

/// Models of one family pad the same vocabulary to different widths, by up to this many tokens.
const PADDING: u32 = 1024;

/// Where drafts of the next tokens come from. A draft never changes a reply, only how soon it comes.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Draft<'a> {
    /// What followed the latest tokens when they last occurred in the prompt or the reply.
    Lookup,
    /// A DSpark draft that was made for the model, or a smaller model with the same vocabulary.
    Model(&'a Checkpoint),
}

impl Draft<'_> {
    /// Whether it is a DSpark draft, which needs no tokenizer of its own.
    pub fn is_dspark(&self) -> bool {
        let Self::Model(checkpoint) = self else { return false };
        matches!(checkpoint.metadata().get("general.architecture"), Ok(Some(ARCHITECTURE)))
    }
}

#[derive(Debug)]
pub struct Drafting {
    pub drafter: Drafter,
    /// `None` if the model has no recurrent state.
    pub rollback: Option<Rollback>,
}

#[derive(Debug)]
pub enum Drafter {
    Lookup,
    Model(Box<Blueprint>),
    DSpark(DSpark, Weights),
}

/// Plans `draft` for the model that `program` holds.
pub(super) fn plan(
    draft: Draft,
    target: &Ends,
    options: BuildOptions,
    program: &mut Program,
) -> Result<Drafter> {
    let Draft::Model(checkpoint) = draft else { return Ok(Drafter::Lookup) };
    let planned = if draft.is_dspark() {
        dspark::plan(checkpoint, target, options, program)
            .map(|(plans, weights)| Drafter::DSpark(plans, weights))
    } else {
        small_model(checkpoint, program[target.head].rows, options)
    };
    planned.map_err(|error| match error {
        ModelError::Draft(_) => error,
        other => ModelError::InDraft(Box::new(other)),
    })
}

fn small_model(checkpoint: &Checkpoint, vocabulary: u32, options: BuildOptions) -> Result<Drafter> {
    let model = Blueprint::new(checkpoint, &options)?;
    match model.vocabulary() {
        own if own.abs_diff(vocabulary) <= PADDING => Ok(Drafter::Model(Box::new(model))),
        own => {
            Err(ModelError::Draft(format!("its vocabulary has {own} tokens, and the model's {vocabulary}")))
        }
    }
}
