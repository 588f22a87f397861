//! A rejected draft leaves no trace in a cache, whose later positions are simply written again. Recurrent
//! state cannot be wound back, so drafts are verified on a copy of it, and the accepted rows are then
//! replayed on the original: through the recurrent ops alone, from the inputs that verification kept.

use std::collections::HashMap;

use weftline_kernels::{DeltaNet, MAX_DRAFTS, Op, PlanId, Program, Result, Value};

#[derive(Clone, Copy, Debug)]
pub struct Rollback {
    /// The model's plan, but it also stores the inputs of its recurrent ops.
    pub verify: PlanId,
    /// Those ops, on the stored inputs.
    pub commit: PlanId,
}

impl Rollback {
    /// `None` if the program has no recurrent state. The `model` plan must not yet draw from its `logits`.
    pub fn plan(program: &mut Program, model: PlanId, logits: Value) -> Result<Option<Self>> {
        if program.states().len() == 0 {
            return Ok(None);
        }
        let source = program[model].clone();
        let verify = program.add_plan();
        let commit = program.add_plan();
        // The same ops in the same order make the same values.
        source.ops().try_for_each(|(_, op)| program.push(verify, op.clone()).map(drop))?;
        let mut replayed = HashMap::new();
        for (value, op) in source.ops() {
            let mut op = op.clone();
            let inputs = match &mut op {
                Op::Conv { x, .. } => vec![x],
                Op::DeltaNet(DeltaNet { qkv, alpha, beta, .. }) => vec![qkv, alpha, beta],
                _ => continue,
            };
            for input in inputs {
                *input = match replayed.get(input) {
                    Some(&own) => own,
                    None => {
                        let buffer = program.add_buffer(source.width(*input), MAX_DRAFTS + 1)?;
                        program.push(verify, Op::Store { x: *input, buffer, column: 0 })?;
                        program.push(commit, Op::Load { buffer })?
                    }
                };
            }
            replayed.insert(value, program.push(commit, op)?);
        }
        program.set_logits(verify, logits)?;
        program.push(verify, Op::Sample { logits })?;
        Ok(Some(Self { verify, commit }))
    }
}
