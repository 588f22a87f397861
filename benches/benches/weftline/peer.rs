//! Times candle's quantized matmuls on the CPU, with the same weights as Weftline's.

use candle_core::quantized::ggml_file::qtensor_from_ggml;
use candle_core::quantized::{GgmlDType, QMatMul};
use candle_core::{Device, Module, Result, Tensor};
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId};
use weftline_kernels::Format;
use weftline_parity::{random_values, random_weights};

use crate::kernels::{LAYERS, WIDTH};

/// Only quantized formats are compared, since candle widens F16 weights when it loads them.
pub fn matmul(group: &mut BenchmarkGroup<WallTime>, format: Format, rows: u32) {
    let dtype = match format {
        Format::Q8_0 => GgmlDType::Q8_0,
        Format::Q4_0 => GgmlDType::Q4_0,
        Format::Q5_0 => GgmlDType::Q5_0,
        Format::Q4_K => GgmlDType::Q4K,
        Format::Q6_K => GgmlDType::Q6K,
        _ => return,
    };
    let rows = rows as usize;
    let width = WIDTH as usize;
    let layer = |seed: u32| {
        let bytes = random_weights(format, WIDTH, WIDTH, seed.into());
        QMatMul::from_qtensor(qtensor_from_ggml(dtype, &bytes, vec![width, width], &Device::Cpu)?)
    };
    let mut loaded = None;
    group.bench_function(BenchmarkId::new("candle", format), |bencher| {
        let layers =
            loaded.get_or_insert_with(|| (1..=LAYERS).map(layer).collect::<Result<Vec<_>>>().unwrap());
        let input = Tensor::from_vec(random_values(rows * width, 0), (rows, width), &Device::Cpu).unwrap();
        bencher.iter(|| layers.iter().try_fold(input.clone(), |x, layer| layer.forward(&x)).unwrap());
    });
}
