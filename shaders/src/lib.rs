#![doc = include_str!("../README.md")]

mod float;
mod flush;
pub mod kernels;
pub mod parts;
mod shader;
pub mod shared;
mod subgroup_matrices;
mod templates;

pub use float::Float;
#[doc(hidden)]
pub use flush::flush_f16_subnormals;
pub use shader::{Access, Error, Shader};
pub use subgroup_matrices::to_subgroup_matrices;
pub use templates::hash_templates;
