//! Criterion benchmarks of the kernels, the tokenizer and the sampler.

mod devices;
mod kernels;
mod peer;
mod sampler;
mod tokenizer;
mod workload;

use std::time::Duration;

use criterion::Criterion;

fn main() {
    let mut criterion = Criterion::default()
        .sample_size(20)
        .warm_up_time(Duration::from_millis(500))
        .measurement_time(Duration::from_secs(2))
        .configure_from_args();
    let devices = devices::all();
    kernels::matmul(&mut criterion, &devices);
    kernels::feed_forward(&mut criterion, &devices);
    kernels::attention(&mut criterion, &devices);
    kernels::sample(&mut criterion, &devices);
    tokenizer::bench(&mut criterion);
    sampler::bench(&mut criterion);
    criterion.final_summary();
}
