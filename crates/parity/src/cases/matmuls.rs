//! Embedding and matmul, with each weight format.

use weftline_kernels::{Format, Op, Precision};

use crate::model::TOKENS;
use crate::test_round::{Outcome, TestRound};
use crate::tolerance::Tolerance;

pub fn embed(test: &mut TestRound, format: Format) -> Outcome {
    let mut model = test.model();
    let table = model.table(format, test.columns(format), TOKENS, 1.0)?;
    let x = model.push(Op::Embed { table })?;
    model.read(x)?;
    let mut harness = test.start(&model, Precision::Fast, Tolerance::ARITHMETIC)?;
    harness
        .check(&[
            harness.stateless_step(vec![TOKENS - 1], 0),
            harness.stateless_step((0..TOKENS).rev().collect(), 0),
        ])
        .map(drop)
}

/// Under `Fast`, a result must tightly match either the exact matmul or the matmul of the quantized activations.
/// Under `Exact`, and with float weights, only the exact matmul is accepted.
pub fn matmul(test: &mut TestRound, format: Format) -> Outcome {
    let mut model = test.model();
    let columns = test.columns(format);
    let outputs = test.cycle(&[67, 1, 259, 128, 13]).min(150_000 / columns);
    let x = model.input_near_grid(columns)?;
    if test.flip() {
        let y = model.linear(x, format, outputs, test.flip())?;
        model.read(y)?;
    } else {
        let x = model.push(Op::Select { x })?;
        let y = model.linear(x, format, outputs, test.flip())?;
        model.program.set_logits(model.plan, y)?;
    }
    test.check_matmul(&model)
}
