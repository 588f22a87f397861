//! Weights on the device: where they go, and in what layout.

mod constants;
mod layout;
mod placement;
mod row_factor;

pub use constants::{Constant, Constants, Vectors};
pub use layout::{CHUNK, Layout};
pub use placement::{Placement, Shard, expert_count, product, siblings};
pub use row_factor::FACTOR_BYTES;
