//! Ops that keep a recurrent state in a state slot.

use weftline_kernels::{DeltaNet, Format, Op, Precision};

use super::elementwise::ACTIVATIONS;
use crate::test_round::{Outcome, TestRound};
use crate::tolerance::Tolerance;

pub fn conv(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
    let channels = test.width();
    let taps = test.cycle(&[4, 2, 8, 3, 5]);
    let x = model.input(channels)?;
    let weight = model.matrix(Format::F32, taps, channels)?;
    let state = model.program.add_state((taps - 1) * channels)?;
    let y = model.push(Op::Conv { x, weight, state, activation: test.cycle(&ACTIVATIONS) })?;
    model.read(y)?;
    test.start(&model, Precision::Fast, Tolerance::FUNCTION)?
        .check_mixed_batches(test.within(0..4), test.row_counts())
}

pub fn delta_net(test: &mut TestRound) -> Outcome {
    let (head_size, key_heads, heads) =
        test.cycle(&[(128, 2, 4), (8, 3, 9), (72, 1, 3), (64, 2, 2), (512, 1, 1), (24, 2, 6), (256, 1, 2)]);
    let mut model = test.model();
    let qkv = model.input_sized((2 * key_heads + heads) * head_size, &[1.0, 4.0, 1.0, 1e-3, 0.0])?;
    // Some gates overflow a naive softplus or sigmoid.
    let gates = [1.0, 1.0, 1.0, 3.0, 1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 100.0];
    let alpha = model.input_sized(heads, &gates)?;
    let beta = model.input_sized(heads, &gates)?;
    let decay = model.vector(heads, -0.3, -0.01)?;
    let alpha_bias = model.vector(heads, -2.0, 1.0)?;
    let state = model.program.add_state(heads * head_size * head_size)?;
    let net = DeltaNet { qkv, alpha, beta, decay, alpha_bias, state, key_heads, head_size, eps: 1e-6 };
    let x = model.push(Op::DeltaNet(net))?;
    // The outputs shrink with the head size; this brings them to the size that tolerances assume.
    let y = model.push(Op::Scale { x, factor: head_size as f32 / 4.0, weight: None })?;
    model.read(y)?;
    test.start(&model, Precision::Fast, Tolerance::RECURRENCE)?
        .check_mixed_batches(test.within(0..4), test.row_counts())
}
