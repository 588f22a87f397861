//! Chooses the tile of the GEMM without cooperative matrices, from the matmul's shape and the device alone.

use weftline_shaders::kernels::GemmTile;
use weftline_shaders::parts::ActivationEncoding;

use super::shape::MatmulShape;
use crate::capabilities::Capabilities;

/// A tile of 128 threads, each with four outputs of `thread_tokens` tokens.
const fn tile(thread_tokens: u32, step: u32) -> GemmTile {
    GemmTile { token_threads: 8, output_threads: 16, thread_tokens, thread_outputs: 4, step }
}

/// The tallest tile that the step fills and that leaves the GPU enough workgroups, with the longest step that fits.
pub fn choose_tile(device: &Capabilities, encoding: ActivationEncoding, shape: &MatmulShape) -> GemmTile {
    let tall = tile(8, 1);
    let tokens = shape.routing.map_or(shape.tokens, |routing| routing.tokens_per_expert(shape.tokens));
    let workgroups = shape.token_tiles(tall.tokens()) * shape.outputs.div_ceil(tall.outputs());
    // Tiles of int8 need little traffic to workgroup memory, so more workgroups count for more than taller ones.
    let is_int8 = encoding == ActivationEncoding::Int8;
    let enough_workgroups = device.busy_workgroups() * if is_int8 { 4 } else { 1 };
    let is_tall = tokens >= tall.tokens() && workgroups >= enough_workgroups;
    let thread_tokens = if is_tall { 8 } else { 4 };

    let longest_step = if is_int8 && !is_tall { 4 } else { 2 };
    let mut chosen = tile(thread_tokens, longest_step);
    while chosen.workgroup_bytes(encoding) > device.workgroup_memory {
        chosen.step /= 2;
    }
    chosen
}
