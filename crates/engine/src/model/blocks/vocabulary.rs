//! The two ends of a model: tokens to rows, and rows to logits.

use weftline_kernels::{Op, Value, WeightId};

use crate::model::Result;
use crate::model::builder::{Builder, Part};

/// The embedding, and how the plan ends.
pub struct Head {
    embedding: WeightId,
    /// The name of the final norm.
    pub norm: &'static str,
    /// Multiplies the logits.
    pub scale: f32,
    /// Soft-caps the logits at this value.
    pub soft_cap: Option<f32>,
}

/// The start of the residual stream, and the head that will end it.
pub fn embed(net: &mut Builder) -> Result<(Value, Head)> {
    let table = net.matrix(&Part::whole("token_embd", net.vocabulary.into()), net.hidden)?;
    let soft_cap = net.setting("final_logit_softcapping")?;
    Ok((net.push(Op::Embed { table })?, Head { embedding: table, norm: "output_norm", scale: 1.0, soft_cap }))
}

impl Head {
    /// Ends the plan. A model without a head of its own uses its embedding.
    pub fn apply(self, net: &mut Builder, x: Value) -> Result<()> {
        let selected = net.push(Op::Select { x })?;
        let hidden = net.norm(selected, self.norm)?;
        let head = Part::whole("output", net.vocabulary.into());
        let weight = if net.has("output.weight") { net.matrix(&head, net.hidden)? } else { self.embedding };
        let bias = net.bias(&head)?;
        let logits = net.push(Op::MatMul { x: hidden, weight, bias })?;
        let mut logits = net.scale(logits, self.scale)?;
        if let Some(cap) = self.soft_cap {
            logits = net.push(Op::SoftCap { x: logits, cap })?;
        }
        net.output(hidden, logits, self.embedding, weight)
    }
}
