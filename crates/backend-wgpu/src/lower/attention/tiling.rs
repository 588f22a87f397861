//! How the attention kernels divide their work.

use weftline_kernels::{CacheEncoding, KvCache};
use weftline_shaders::{Params, params};

use crate::capabilities::{Capabilities, Cooperative};
use crate::lower::{BUSY, Bucket, Dispatch};

#[derive(Clone, Copy)]
pub struct Shape {
    pub cache: KvCache,
    pub query_heads: u32,
    pub bucket: Bucket,
    /// The most positions that a row sees.
    pub depth: u32,
    /// Whether the split kernel would end with a Hadamard transform.
    pub mixes: bool,
}

impl Shape {
    /// The rows whose keys and values each workgroup of the split kernel would have to prepare in order to take in
    /// the write to the cache, if it can.
    pub fn fresh_rows(&self, device: &Capabilities) -> Option<u32> {
        let bucket = self.bucket;
        let room = (device.workgroup_memory / 32).min(1024);
        let are_few = bucket.sequences == 1 && bucket.rows * self.cache.head_size <= room;
        let rows = if bucket.decodes { Some(1) } else { are_few.then_some(bucket.rows) };
        rows.filter(|_| !self.cache.encoding.is_quantized())
    }
}

pub struct Tiling {
    file: &'static str,
    params: Params,
    /// Heads, splits of the positions, rows. With several splits, `attention_merge` must follow.
    grid: [u32; 3],
}

impl Tiling {
    pub fn dispatch(&self) -> Dispatch {
        Dispatch::new(self.file, self.params.clone(), self.grid)
    }

    pub fn split(device: &Capabilities, shape: &Shape) -> Self {
        let &Shape { cache, query_heads, bucket: Bucket { rows, .. }, depth, mixes } = shape;
        let across = (cache.head_size / 8).next_power_of_two().max(8);
        // A thread takes eight pieces of a tile. A second dispatch costs about as much as two tiles, and once there
        // are splits, smaller workgroups spread them better.
        let is_deep = depth > 2 * (8 * 256 / across);
        let threads = if is_deep && across <= 16 { 128 } else { 256 };
        let tile = 8 * threads / across;
        let most_splits = if is_deep { depth.div_ceil(tile).next_power_of_two().min(64) } else { 1 };

        // More heads in a workgroup read the cache less often, but leave fewer workgroups.
        let fresh = shape.fresh_rows(device).unwrap_or(1);
        let memory = |heads: u32| {
            let held = heads + if mixes { heads } else { 2 * fresh };
            4 * (held * cache.head_size + 8 * threads + (heads + 1) * threads / across) + 64
        };
        let busy = 2 * BUSY;
        let suits = |&heads: &u32| {
            (query_heads / cache.heads).is_multiple_of(heads)
                && memory(heads) <= device.workgroup_memory
                && rows * query_heads / heads * most_splits >= busy
        };
        let heads = (2..=4).rev().find(suits).unwrap_or(1);
        let splits = (busy / (rows * query_heads / heads)).next_power_of_two().min(most_splits);
        Self {
            file: "attention_split",
            params: params! { threads, heads, tile, across },
            grid: [query_heads / heads, splits, rows],
        }
    }

    pub fn basis(shape: &Shape) -> Self {
        let &Shape { query_heads, bucket: Bucket { rows, .. }, depth, .. } = shape;
        // Its workgroups are small and slow, so there should be many. A tile is 64 positions.
        let splits = (8 * BUSY / (rows * query_heads)).clamp(1, 64).min(depth.div_ceil(64));
        Self {
            file: "basis_attention",
            params: params! {},
            grid: [query_heads, splits.next_power_of_two(), rows],
        }
    }

    /// `None` if the device has no cooperative matrices, or they do not fit the heads.
    pub fn cooperative(device: &Capabilities, shape: &Shape) -> Option<Self> {
        let &Shape { cache, query_heads, bucket, depth, .. } = shape;
        let Cooperative { side, subgroup, wide } = device.cooperative?;
        // A subgroup holds a head's queries and sums in registers, and an exact cache must not be rounded.
        if !cache.head_size.is_multiple_of(side)
            || cache.head_size > 16 * side
            || cache.encoding == CacheEncoding::F32
        {
            return None;
        }
        let suits = |&(subgroups, keys): &(u32, u32)| {
            let tile_rows = subgroups * side;
            let head_quads = 2 * keys * (cache.head_size / 8 + 1);
            let memory =
                16 * (head_quads + tile_rows * (keys / 4 + keys / 8 + 2) + subgroups * subgroup / 4 + 1);
            // Each of a row's threads makes whole quads of weights, and a fragment of each query fits among the keys.
            let divides =
                subgroup >= side && keys >= 8 * subgroup / side && tile_rows * side / 8 <= head_quads;
            memory <= device.workgroup_memory
                && divides
                && (subgroups == 4 || tile_rows <= bucket.rows / bucket.sequences)
        };
        let (subgroups, keys) = [(8, 32), (4, 32), (4, 16)].into_iter().find(suits)?;

        let threads = subgroups * subgroup;
        let tiles = bucket.tiles(subgroups * side);
        let splits =
            (BUSY / (tiles * query_heads)).next_power_of_two().min((depth / 512).next_power_of_two());
        Some(Self {
            file: "attention_coop",
            params: params! { threads, side, wide, subgroups, keys },
            grid: [query_heads, splits, tiles],
        })
    }
}
