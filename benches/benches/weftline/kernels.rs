//! Kernels with the shapes of a model of about two billion weights. A step of one token is decode, whose throughput
//! is counted in bytes read. A step of many tokens is prefill, which is counted in floating-point operations.

use std::sync::Arc;

use criterion::{Criterion, Throughput};
use weftline_kernels::{Activation, Attention, CacheEncoding, Format, Op, Result, Sampling};
use weftline_sampling::Sampler;

use crate::devices::Device;
use crate::workload::Workload;
use crate::{peer, sampler};

pub const WIDTH: u32 = 2048;
/// A step chains this many layers, so that the weights exceed most processor caches and the round trip is amortized.
pub const LAYERS: u32 = 16;
const FORMATS: [Format; 6] =
    [Format::F16, Format::Q8_0, Format::Q4_0, Format::Q5_0, Format::Q4_K, Format::Q6_K];

fn throughput(format: Format, numbers: u32, rows: u32) -> Throughput {
    match rows {
        1 => Throughput::BytesDecimal(format.bytes_for(numbers.into())),
        _ => Throughput::Elements(2 * u64::from(numbers) * u64::from(rows)),
    }
}

pub fn matmul(criterion: &mut Criterion, devices: &[Device]) {
    let build = |format, rows| -> Result<Workload> {
        let mut work = Workload::new(rows, 0);
        let mut x = work.input(WIDTH)?;
        for _ in 0..LAYERS {
            x = work.linear(x, format, WIDTH)?;
        }
        work.reading(x)
    };
    for rows in [1, 8, 128] {
        let mut group = criterion.benchmark_group(format!("matmul/rows={rows}"));
        for format in FORMATS {
            group.throughput(throughput(format, LAYERS * WIDTH * WIDTH, rows));
            build(format, rows).expect("the shapes fit").bench(&mut group, devices, &format.to_string());
            peer::matmul(&mut group, format, rows);
        }
    }
}

/// Times the ops that backends fuse: norm, the gate and up projections, the down projection and the residual.
pub fn feed_forward(criterion: &mut Criterion, devices: &[Device]) {
    const BLOCKS: u32 = 2;
    const INNER: u32 = 3 * WIDTH;
    let build = |format, rows| -> Result<Workload> {
        let mut work = Workload::new(rows, 0);
        let mut x = work.input(WIDTH)?;
        for _ in 0..BLOCKS {
            let weight = Some(work.weight(Format::F32, WIDTH, 1)?);
            let normed = work.push(Op::Norm { x, weight, size: WIDTH, eps: 1e-5 })?;
            let gate = work.linear(normed, format, INNER)?;
            let up = work.linear(normed, format, INNER)?;
            let gated = work.push(Op::Gate { gate, x: up, activation: Activation::Silu })?;
            let down = work.linear(gated, format, WIDTH)?;
            x = work.push(Op::Add { a: x, b: down })?;
        }
        work.reading(x)
    };
    for rows in [1, 128] {
        let mut group = criterion.benchmark_group(format!("feed_forward/rows={rows}"));
        for format in [Format::Q8_0, Format::Q4_K] {
            group.throughput(throughput(format, BLOCKS * 3 * WIDTH * INNER, rows));
            build(format, rows).expect("the shapes fit").bench(&mut group, devices, &format.to_string());
        }
    }
}

pub fn attention(criterion: &mut Criterion, devices: &[Device]) {
    const HEAD_SIZE: u32 = 128;
    const KV_HEADS: u32 = 4;
    let build = |rows, depth| -> Result<Workload> {
        let mut work = Workload::new(rows, depth);
        let group = work.program.add_kv_cache_group(None)?;
        let mut queries = work.input(WIDTH)?;
        let keys = work.input(KV_HEADS * HEAD_SIZE)?;
        for _ in 0..LAYERS {
            let cache = work.program.add_kv_cache(group, KV_HEADS, HEAD_SIZE, CacheEncoding::F16)?;
            work.push(Op::CacheWrite { keys, values: keys, cache })?;
            queries = work.push(Op::Attention(Attention::new(queries, cache, 0.1)))?;
        }
        work.reading(queries)
    };
    for rows in [1_u32, 128] {
        let mut group = criterion.benchmark_group(format!("attention/rows={rows}"));
        for depth in [256, 4096] {
            // Decode reads each KV head once, while prefill does arithmetic for each query head.
            let width = if rows == 1 { KV_HEADS * HEAD_SIZE } else { WIDTH };
            group.throughput(throughput(Format::F16, LAYERS * 2 * width * (depth + rows.div_ceil(2)), rows));
            build(rows, depth).expect("the shapes fit").bench(&mut group, devices, &format!("depth={depth}"));
        }
    }
}

/// Times the sampling of one token, including the round trip to the device.
pub fn sample(criterion: &mut Criterion, devices: &[Device]) {
    let build = |sampler: Sampler| -> Result<Workload> {
        let mut work = Workload::new(1, 0);
        let x = work.input(sampler.vocabulary())?;
        let logits = work.push(Op::Select { x })?;
        work.program.set_logits(work.plan, logits)?;
        work.push(Op::Sample { logits })?;
        work.step.sequences[0].sampling =
            Some(Sampling::Start { sampler: Arc::new(sampler), stop: Vec::new() });
        Ok(work)
    };
    let mut group = criterion.benchmark_group("sample");
    for (name, sampler) in sampler::usual() {
        build(sampler).expect("the shapes fit").bench(&mut group, devices, name);
    }
}
