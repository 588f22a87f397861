//! Estimates how much work a dispatch is, so that submissions can be cut into equal parts. Only the ratios between
//! estimates matter, because the device's speed is measured in the same unit. That unit is about one FLOP.

use weftline_kernels::{KvCacheId, Op};

use super::{Dispatch, Lowering};
use crate::resource::Resource;

/// A small GPU computes about this many FLOPs in the time that it takes to read a byte.
pub(super) const BYTE_COST: f64 = 16.0;
/// A workgroup of an elementwise kernel reads and writes about a KiB each.
const WORKGROUP_COST: f64 = 2048.0 * BYTE_COST;
/// Attention in tiles of f32 takes about this many times as long for a FLOP as a GEMM in int8.
const TILED_ATTENTION_COST: f64 = 3.0;
/// Flash decoding reads the KV cache again for each token. One of its FLOPs then takes about as long as this many of a
/// GEMM's.
const UNTILED_ATTENTION_COST: f64 = 6.0;

impl Lowering<'_> {
    pub(super) fn cost(&self, dispatch: &Dispatch) -> f64 {
        let workgroups: f64 = dispatch.grid.iter().map(|&count| f64::from(count)).product();
        let mut cost =
            WORKGROUP_COST * workgroups + BYTE_COST * dispatch.bytes as f64 + dispatch.flops as f64;
        if dispatch.flops == 0 && dispatch.shader.file().contains("attention") {
            let flop_cost = match dispatch.shader.file() {
                "attention_coop" => 1.0,
                "attention_tiled" => TILED_ATTENTION_COST,
                _ => UNTILED_ATTENTION_COST,
            };
            for resource in &dispatch.resources {
                if let &Resource::KvCache(cache) = resource {
                    cost += flop_cost * self.attention_flops(cache);
                }
            }
        }
        cost
    }

    /// The FLOPs of an attention over `cache`, if every token is as deep as the bucket allows.
    fn attention_flops(&self, cache: KvCacheId) -> f64 {
        let query_width = self.plan.ops().find_map(|(_, op)| match op {
            Op::Attention(op) if op.cache == cache || op.policy.older == Some(cache) => {
                Some(self.plan.width(op.queries))
            }
            _ => None,
        });
        let cache = self.program[cache];
        let window = self.program[cache.group].window.unwrap_or(u32::MAX);
        let positions = self.bucket.depth.min(window);
        4.0 * f64::from(self.bucket.rows)
            * f64::from(positions)
            * f64::from(query_width.unwrap_or(cache.width()))
    }
}
