//! Criterion benchmarks of the kernels, tokenizer and sampler.
