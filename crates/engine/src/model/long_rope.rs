//! LongRoPE, as in Phi-3: RoPE has one set of factors for short sequences, and another for long ones.
//!
//! The factors apply to the whole sequence, so each set gets a forward pass of its own. The engine runs a
//! sequence on the short one until it outgrows the model's original context, and then computes all of it
//! again on the long one, as transformers does.

use weftline_kernels::{Op, PlanId, Program, Result, WeightId};

use super::blocks::kv_cache;

/// The two sets of RoPE frequencies of a model.
#[derive(Clone, Copy, Debug)]
pub struct LongRopeFactors {
    pub short: WeightId,
    pub long: WeightId,
    /// The longest sequence that uses the short factors.
    pub short_limit: u32,
}

/// The forward pass for long sequences.
#[derive(Clone, Copy, Debug)]
pub struct LongRope {
    pub plan: PlanId,
    /// The longest sequence that uses the plan with the short factors.
    pub short_limit: u32,
}

impl LongRope {
    /// Adds a copy of `short_plan` to `program` that uses the long factors.
    pub fn plan(program: &mut Program, short_plan: PlanId, factors: LongRopeFactors) -> Result<Self> {
        let source = program[short_plan].clone();
        let plan = program.add_plan();
        // The same ops in the same order make the same values, so the ops' inputs stay valid.
        for (value, op) in source.ops() {
            let mut op = op.clone();
            let frequencies = match &mut op {
                Op::Rope(rope) => Some(&mut rope.frequencies),
                other => kv_cache::rope_frequencies(other),
            };
            if let Some(frequencies) = frequencies
                && *frequencies == factors.short
            {
                *frequencies = factors.long;
            }
            program.push(plan, op)?;
            if source.hidden() == Some(value) {
                program.set_hidden(plan, value)?;
            }
            if source.logits() == Some(value) {
                program.set_logits(plan, value)?;
            }
        }
        Ok(Self { plan, short_limit: factors.short_limit })
    }
}
