//! The kernels of the experimental `basis` KV cache, whose templates are in `wgsl/basis/`.

mod attention;
mod index;
mod write;

pub use attention::*;
pub use index::*;
use serde::Serialize;
pub use write::*;

use crate::parts::KvCacheLayout;

/// A basis KV cache. A kernel with this parameter binds the buffers of a KV cache, and `table`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct BasisLayout {
    /// The pages, which hold Q4_0 differences and a header of one word for each position.
    pub cache: KvCacheLayout,
    /// The rows of each sequence's basis table.
    pub table_rows: u32,
}
