//! The three ops of a mixture of experts.

use weftline_kernels::{Format, MAX_EXPERTS, Op, Precision};

use crate::model::POISON;
use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial, require};

pub fn route(t: &mut Trial) -> Outcome {
    let (experts, count) =
        t.cycle(&[(8, 2), (1, 1), (131, 8), (MAX_EXPERTS, 10), (5, 5), (256, 1), (70, 33)]);
    let mut model = t.model();
    // From all equal, through many ties, to logits whose `exp` overflows.
    let logits = model.input_rows(experts, |noise, token| {
        let (levels, step) = [(1, 1.0), (4, 0.5), (1000, 0.01), (1000, 1.0)][token as usize % 4];
        (0..experts).map(|_| step * (noise.below(levels) as f32 - (levels / 2) as f32)).collect()
    })?;
    let route = model.push(Op::Route { logits, count })?;
    model.read(route)?;
    // Alone, the shares are not measured against the indices.
    let shares = model.push(Op::Slice { x: route, start: count, width: count })?;
    model.read_too(shares)?;
    t.check_rows(&model, Precision::Fast, Tolerance::FUNCTION)
}

/// Indices address weights, so they must be valid whatever the logits.
pub fn route_non_finite(t: &mut Trial) -> Outcome {
    let experts = t.cycle(&[8, 131]);
    let count = 3;
    let mut model = t.model();
    let logits = model.input_rows(experts, |noise, token| {
        let odd = [f32::NAN, f32::INFINITY, f32::NEG_INFINITY][token as usize % 3];
        (0..experts).map(|_| if token < 3 || noise.below(2) == 0 { odd } else { noise.normal() }).collect()
    })?;
    let route = model.push(Op::Route { logits, count })?;
    model.read(route)?;
    let mut pair = t.start(&model, Precision::Fast, Tolerance::EXACT)?;
    let routes = pair.run(&[pair.loose((0..12).chain(POISON).collect(), 0)])?.remove(0).hidden;
    require!(routes.len() == 14 * 2 * count as usize, "{} numbers came back", routes.len());
    for row in routes.chunks(2 * count as usize) {
        let valid = |index: &f32| index.fract() == 0.0 && (0.0..experts as f32).contains(index);
        require!(row[..count as usize].iter().all(valid), "{row:?} is no route among {experts} experts");
    }
    Ok(())
}

pub fn matmul(t: &mut Trial, format: Format) -> Outcome {
    let (experts, count, outputs) = t.cycle(&[(4, 2, 19), (7, 3, 8), (33, 1, 5), (2, 2, 1), (5, 4, 35)]);
    let mut model = t.model();
    let columns = t.columns(format).min(768);
    let inputs = if t.flip() { count } else { 1 };
    let x = model.input_near_grid(columns * inputs)?;
    let logits = model.input(experts)?;
    let route = model.push(Op::Route { logits, count })?;
    let weight = model.matrix(format, columns, experts * outputs)?;
    let y = model.push(Op::ExpertMatMul { x, weight, route })?;
    model.read(y)?;
    t.check_product(&model)
}

/// Every row chooses some experts, and none chooses others, among them the first and the last.
pub fn lopsided(t: &mut Trial) -> Outcome {
    let (experts, count) = t.cycle(&[(300, 40), (12, 3), (31, 8)]);
    let mut model = t.model();
    let x = model.input_near_grid(64 * if t.flip() { count } else { 1 })?;
    let bias = |expert: u32| match expert {
        _ if expert.is_multiple_of(3) || expert + 1 == experts => -100.0,
        1 | 5 => 100.0,
        _ => 0.0,
    };
    let logits =
        model.input_rows(experts, |noise, _| (0..experts).map(|at| bias(at) + noise.normal()).collect())?;
    let route = model.push(Op::Route { logits, count })?;
    let weight = model.matrix(Format::Q8_0, 64, experts * 5)?;
    let y = model.push(Op::ExpertMatMul { x, weight, route })?;
    model.read(y)?;
    t.check_product(&model)
}

pub fn sum(t: &mut Trial) -> Outcome {
    let (experts, count) = t.cycle(&[(8, 2), (3, 1), (40, 7)]);
    let mut model = t.model();
    let x = model.input(t.width() * count)?;
    let logits = model.input(experts)?;
    let route = model.push(Op::Route { logits, count })?;
    let scales = model.vector_if(t.cycle(&[true, false]), experts)?;
    let y = model.push(Op::ExpertSum { x, route, scales })?;
    model.read(y)?;
    t.check_rows(&model, Precision::Fast, Tolerance::FUNCTION)
}
