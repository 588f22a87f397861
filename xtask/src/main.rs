//! Tests, benchmarks and other automation for this repository.
fn main() {}
