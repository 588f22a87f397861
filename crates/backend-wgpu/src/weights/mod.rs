//! Weights on the device: where they go, and how they get there.

mod constants;
mod layout;
mod placement;
mod row_factor;
mod upload;

pub use constants::{Constant, Constants, Vectors};
pub use layout::{CHUNK, Layout};
pub use placement::{Placement, Shard, expert_count, product, siblings};
pub use upload::Uploader;
