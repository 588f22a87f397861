#![doc = include_str!("../README.md")]

mod case;
mod cases;
mod model;
mod noise;
mod pair;
mod storable;
mod strand;
mod tolerance;
mod trial;
mod weights;

pub use case::{Case, Failure, Report, Suite};
pub use cases::{cases, quick_cases};
// For the benchmarks.
#[doc(hidden)]
pub use weights::{random_values, random_weights};
