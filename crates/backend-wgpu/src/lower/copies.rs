//! Lowers a step's copies of KV cache pages and state slots. A recurrent model makes one in each round of speculation,
//! so they are dispatches that can be recorded.

use weftline_kernels::Pool;
use weftline_shaders::kernels::CopyBlocks;

use super::cost::BYTE_COST;
use super::{Dispatch, Lowered, MAX_WORKGROUPS};
use crate::capabilities::Capabilities;
use crate::resource::Resource;

/// The dispatches that make `count` copies in each of the `buffers` of `pool`, which come with the bytes of a block.
pub fn lower_copies(device: &Capabilities, pool: Pool, count: u32, buffers: &[(Resource, u64)]) -> Lowered {
    let threads = device.usual_threads();
    let loads = 4;
    let mut dispatches = Vec::new();
    for &(buffer, bytes) in buffers {
        let block_words = (bytes / 4) as u32;
        let workgroups = block_words.div_ceil(loads * threads).min(MAX_WORKGROUPS);
        let mut dispatch = Dispatch::new(CopyBlocks { threads, block_words, loads }, [workgroups, 1, 1])
            .reads("copies", Resource::Copies(pool))
            .writes("blocks", buffer);
        dispatch.cost = 2.0 * BYTE_COST * f64::from(count) * bytes as f64;
        dispatches.push(dispatch);
    }
    Lowered { dispatches, needs: Vec::new() }
}
