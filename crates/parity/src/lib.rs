#![doc = include_str!("../README.md")]

mod case;
mod cases;
mod harness;
mod kv_rows;
mod model;
mod rng;
mod sequences;
mod test_round;
mod tolerance;
mod weights;

pub use case::{Case, Failure, Report, Suite};
pub use cases::{cases, quick_cases};
// For the benchmarks.
#[doc(hidden)]
pub use weights::{random_values, random_weights};
