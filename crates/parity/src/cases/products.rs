//! Ops that read a matrix, in each format.

use weftline_kernels::{Format, Op, Precision};

use crate::model::TOKENS;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial};

pub fn embed(t: &mut Trial, format: Format) -> Outcome {
    let mut model = t.model();
    let table = model.table(format, t.columns(format), TOKENS, 1.0)?;
    let x = model.push(Op::Embed { table })?;
    model.read(x)?;
    let mut pair = t.start(&model, Precision::Fast, Tolerance::ARITHMETIC)?;
    pair.check(&[pair.loose(vec![TOKENS - 1], 0), pair.loose((0..TOKENS).rev().collect(), 0)]).map(drop)
}

/// Under `Fast` a result must match the exact product or that of the rounded input, both tightly. Under
/// `Exact`, and with float weights, only the first will do.
pub fn matmul(t: &mut Trial, format: Format) -> Outcome {
    let mut model = t.model();
    let columns = t.columns(format);
    let outputs = t.cycle(&[67, 1, 259, 128, 13]).min(150_000 / columns);
    let x = model.input_near_grid(columns)?;
    if t.flip() {
        let y = model.linear(x, format, outputs, t.flip())?;
        model.read(y)?;
    } else {
        let x = model.push(Op::Select { x })?;
        let y = model.linear(x, format, outputs, t.flip())?;
        model.program.set_logits(model.plan, y)?;
    }
    t.check_product(&model)
}
