//! Undoes rejected draft tokens in a model with recurrent state.
//!
//! A rejected token leaves no trace in a KV cache, because its position is simply written again. Recurrent
//! state cannot be wound back. So drafts are verified on a copy of the state, and the accepted tokens are
//! then replayed on the original. The replay runs only the recurrent ops, from the inputs that verification
//! stored.

use std::collections::{HashMap, HashSet};

use weftline_kernels::{DeltaNet, Mamba2, Op, PlanId, Program, Result, Value};

use super::MAX_ROUND_TOKENS;

#[derive(Clone, Copy, Debug)]
pub struct Rollback {
    /// The model's forward pass, extended to store the inputs of its recurrent ops.
    pub verify: PlanId,
    /// The recurrent ops alone, applied to the stored inputs.
    pub commit: PlanId,
}

impl Rollback {
    /// Adds both plans to `program`, or returns `None` if the program has no recurrent state. The `model`
    /// plan must not sample from its `logits` yet.
    pub fn plan(program: &mut Program, model: PlanId, logits: Value) -> Result<Option<Self>> {
        if program.states().len() == 0 {
            return Ok(None);
        }
        let source = program[model].clone();
        let verify = program.add_plan();
        let commit = program.add_plan();
        // The same ops in the same order make the same values, so the ops' inputs stay valid.
        for (_, op) in source.ops() {
            program.push(verify, op.clone())?;
        }
        // For each value of the model's plan that the commit plan has too, the commit plan's value.
        let mut replayed = HashMap::new();
        let mut recurrent_ops: Vec<_> = source.ops().map(|(value, op)| (value, op.clone())).collect();
        recurrent_ops.retain_mut(|(_, op)| !recurrent_inputs(op).is_empty());
        let is_recurrent: HashSet<_> = recurrent_ops.iter().map(|&(value, _)| value).collect();
        // All loads come first, so that a GPU can run them side by side.
        for (_, op) in &mut recurrent_ops {
            for &mut input in recurrent_inputs(op) {
                if !is_recurrent.contains(&input) && !replayed.contains_key(&input) {
                    let buffer = program.add_buffer(source.width(input), MAX_ROUND_TOKENS)?;
                    program.push(verify, Op::Store { x: input, buffer, column: 0 })?;
                    replayed.insert(input, program.push(commit, Op::Load { buffer })?);
                }
            }
        }
        for (value, mut op) in recurrent_ops {
            for input in recurrent_inputs(&mut op) {
                *input = replayed[input];
            }
            replayed.insert(value, program.push(commit, op)?);
        }
        // Other sequences of the step may read hidden states.
        if let Some(hidden) = source.hidden() {
            program.set_hidden(verify, hidden)?;
        }
        program.set_logits(verify, logits)?;
        program.push(verify, Op::Sample { logits })?;
        Ok(Some(Self { verify, commit }))
    }
}

/// The values that `op` reads, if it has a recurrent state, and otherwise none.
fn recurrent_inputs(op: &mut Op) -> Vec<&mut Value> {
    match op {
        Op::Conv { x, .. } => vec![x],
        Op::DynamicConv { x, taps, .. } => vec![x, taps],
        Op::DeltaNet(DeltaNet { qkv, alpha, beta, .. }) => vec![qkv, alpha, beta],
        Op::Mamba2(Mamba2 { xbc, time_step, gate, .. }) => vec![xbc, time_step, gate],
        _ => Vec::new(),
    }
}
