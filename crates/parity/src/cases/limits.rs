//! Numbers that exceed the range of f16, and weights that exceed one binding or one axis of a dispatch.

use weftline_kernels::{Activation, CacheEncoding, Format, Op, Precision, Result, Value, WeightId};

use crate::model::Model;
use crate::test_round::{Outcome, TestRound};
use crate::tolerance::Tolerance;
use crate::weights::uneven_matrix;

/// Adds a matrix whose rows differ in magnitude. The largest rows have a standard deviation of about `deviation`.
pub fn uneven_table(
    model: &mut Model,
    format: Format,
    columns: u32,
    rows: u32,
    deviation: f32,
) -> Result<WeightId> {
    let table = model.table(format, columns, rows, deviation)?;
    model.weights[table.index()] = uneven_matrix(format, columns, rows, deviation, &mut model.rng);
    Ok(table)
}

/// The square of 300 overflows f16, and so does a residual of 70,000 itself.
pub fn large_norm(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
    let width = 576;
    let a = model.input_rows(width, |rng, token| {
        (0..width).map(|_| [300.0, 70_000.0][token as usize % 2] * rng.sign()).collect()
    })?;
    let b = model.input(width)?;
    let stream = model.push(Op::Add { a, b })?;
    let normed = model.norm(stream, width)?;
    let y = model.linear(normed, test.cycle(&[Format::F16, Format::Q8_0]), 64, false)?;
    model.read(y)?;
    model.read_too(stream)?;
    test.check_rows(&model, Precision::Exact, Tolerance::MATMUL)?;
    test.check_rows(&model, Precision::Fast, Tolerance::chain(Precision::Fast, CacheEncoding::F32))
}

/// Both the input and the result of a matmul may exceed the range of f16.
pub fn large_matmul(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
    let width = 256;
    let x = model
        .input_rows(width, |rng, token| rng.near_grid(width, [70_000.0, 1.0, 3e6][token as usize % 3]))?;
    let float = model.linear(x, test.cycle(&[Format::F16, Format::BF16, Format::F32]), 64, false)?;
    let quantized = model.linear(x, test.cycle(&[Format::Q8_0, Format::Q4_K]), width, false)?;
    let stream = model.push(Op::Add { a: x, b: quantized })?;
    model.read(stream)?;
    model.read_too(float)?;
    test.check_matmul(&model)
}

/// In the `tall` cases each weight is about a megabyte, and no activation or expert is over 256 KiB. A backend
/// whose bindings are limited to a little more than that has to shard them.
fn tall(test: &mut TestRound) -> (Model, Format) {
    let mut model = test.model();
    model.limit_rows(33);
    (model, test.cycle(&[Format::Q8_0, Format::Q4_K, Format::F16, Format::Q6_K, Format::Q5_0]))
}

/// Checks tied embeddings: one table is both the embedding and the LM head.
fn check_tied(test: &mut TestRound, mut model: Model, table: WeightId) -> Outcome {
    let rows = model.program[table].rows;
    let x = model.push(Op::Embed { table })?;
    let x = model.push(Op::Select { x })?;
    model.program.set_hidden(model.plan, x)?;
    let logits = model.push(Op::MatMul { x, weight: table, bias: None })?;
    model.program.set_logits(model.plan, logits)?;
    let mut harness = test.start(&model, Precision::Exact, Tolerance::MATMUL)?;
    let count = model.capacity.tokens;
    let spread = (0..count).map(|index| index * (rows - 1) / (count - 1)).collect();
    harness.check(&[harness.stateless_step(vec![rows - 1], 0), harness.stateless_step(spread, 0)]).map(drop)
}

pub fn tied(test: &mut TestRound) -> Outcome {
    let (mut model, format) = tall(test);
    let table = uneven_table(&mut model, format, 1024, 1501, 1.0)?;
    check_tied(test, model, table)
}

/// Sharded matmuls are fused with a bias, a gate and a residual.
pub fn gated(test: &mut TestRound) -> Outcome {
    let (mut model, format) = tall(test);
    let x = model.input_near_grid(1024)?;
    let stream = model.input(901)?;
    let linear = |model: &mut Model, biased: bool| -> Result<Value> {
        let weight = uneven_table(model, format, 1024, 901, 1.0 / 32.0)?;
        let bias = model.vector_if(biased, 901)?;
        model.push(Op::MatMul { x, weight, bias })
    };
    let gate = linear(&mut model, false)?;
    let up = linear(&mut model, false)?;
    let gated = model.push(Op::Gate { gate, x: up, activation: Activation::Silu })?;
    let biased = linear(&mut model, true)?;
    let sum = model.push(Op::Add { a: stream, b: biased })?;
    model.read(gated)?;
    model.read_too(sum)?;
    test.check_rows(&model, Precision::Fast, Tolerance::CHAIN)
}

pub fn experts(test: &mut TestRound) -> Outcome {
    let (mut model, format) = tall(test);
    let x = model.input_near_grid(1024)?;
    let logits = model.input(11)?;
    let route = model.push(Op::Route { logits, count: 3 })?;
    let weight = uneven_table(&mut model, format, 1024, 11 * 101, 1.0 / 32.0)?;
    let y = model.push(Op::ExpertMatMul { x, weight, route })?;
    model.read(y)?;
    test.check_rows(&model, Precision::Fast, Tolerance::MATMUL)
}

/// A matmul has more outputs than one axis of a dispatch can have workgroups.
pub fn vocabulary(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
    model.limit_rows(test.cycle(&[3, 18]));
    let table = model.table(test.cycle(&[Format::Q8_0, Format::F16, Format::Q4_0]), 32, 70_001, 1.0)?;
    check_tied(test, model, table)
}

/// A table of 165 MB exceeds WebGPU's default limit for a binding.
pub fn table(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
    model.limit_rows(3);
    let table = model.table(Format::Q8_0, 1024, 151_936, 1.0)?;
    check_tied(test, model, table)
}
