//! Chooses an attention's kernel, and divides its work among workgroups: by heads, by tokens, and by splits of the
//! positions (the split-K of flash decoding).

use weftline_kernels::{Attention, CacheEncoding, KvCache, Result};
use weftline_shaders::kernels::{AttentionCoopTiling, AttentionTiled, SplitTiling};

use super::policy::Tier;
use crate::capabilities::{Capabilities, Cooperative};
use crate::lower::{Bucket, Lowering};
use crate::rules::{Kernel, Rule, Work};

/// The most splits of an attention's positions in a dispatch that takes one token a workgroup.
pub const MAX_SPLITS: u32 = 64;

/// The kernel that an attention runs, with a dispatch for each tier of its KV cache.
pub struct AttentionKernel {
    pub rule: Rule,
    pub recent: TiledTier,
    pub older: Option<TiledTier>,
    /// If the step allows the flash decoding kernel to fuse the write to the KV cache, the number of tokens whose keys
    /// and values each workgroup would then prepare.
    pub fresh_tokens: Option<u32>,
}

impl AttentionKernel {
    pub fn is_flash_decoding(&self) -> bool {
        matches!(self.recent.tiling, AttentionTiling::Split(_))
    }
}

/// How one dispatch reads one tier of the KV cache.
pub struct TiledTier {
    pub tier: Tier,
    pub tiling: AttentionTiling,
    /// The workgroups along the heads, the splits and the tokens.
    pub grid: [u32; 3],
}

/// How a workgroup of each attention kernel divides its work.
#[derive(Clone, Copy)]
pub enum AttentionTiling {
    Split(SplitTiling),
    Tiled,
    Coop(AttentionCoopTiling),
}

/// Everything that the tiling of one tier depends on, apart from the device.
#[derive(Clone, Copy)]
struct TierShape {
    tier: Tier,
    cache: KvCache,
    query_heads: u32,
    bucket: Bucket,
    /// Whether the flash decoding kernel would end with a Hadamard transform.
    has_output_hadamard: bool,
}

impl Lowering<'_> {
    pub(super) fn choose_attention_kernel(
        &self,
        op: &Attention,
        has_output_hadamard: bool,
    ) -> Result<AttentionKernel> {
        let device = &self.target.device;
        let bucket = self.bucket;
        let shape_of = |tier: Tier| {
            let cache = self.program[tier.cache];
            let query_heads = self.plan.width(op.queries) / cache.head_size;
            TierShape { tier, cache, query_heads, bucket, has_output_hadamard }
        };
        let recent = shape_of(Tier::recent(op.cache, op.policy, op.causal, bucket.depth));
        let older = Tier::older(op.policy, bucket.depth).map(shape_of);
        let fresh_tokens = recent.fresh_tokens(device);

        let cooperative = recent.tile_cooperative(device);
        // Many decoding sequences hide a chunk of prefill in the average. Flash decoding would read the KV cache
        // once for each token of that chunk, so over a hundred such tokens choose the kernel as a lone prompt does.
        let prefill_tokens = bucket.rows.saturating_sub(bucket.sequences);
        let sequence_tokens = (bucket.rows / bucket.sequences).max(prefill_tokens / 8).max(1);
        let fills_tiles = 8 * bucket.sequences <= bucket.rows || bucket.sequences == 1;
        let work = Work::Attention { fits_fragments: cooperative.is_some(), fills_tiles };
        let rule = self.choose(work, sequence_tokens)?;
        if rule.kernel == Kernel::AttentionCoop
            && let Some(recent) = cooperative
        {
            // The older tier has the same heads, so the cooperative kernel fits that tier too.
            let older = older.and_then(|older| older.tile_cooperative(device));
            return Ok(AttentionKernel { rule, recent, older, fresh_tokens });
        }
        let tile = |shape: TierShape| match rule.kernel {
            Kernel::AttentionTiled => shape.tile_in_f32(device),
            _ => shape.tile_flash_decoding(device),
        };
        Ok(AttentionKernel { rule, recent: tile(recent), older: older.map(tile), fresh_tokens })
    }
}

impl TierShape {
    /// See [`AttentionKernel::fresh_tokens`].
    fn fresh_tokens(&self, device: &Capabilities) -> Option<u32> {
        let bucket = self.bucket;
        if self.cache.encoding.is_quantized() {
            return None;
        }
        if bucket.decodes {
            return Some(1);
        }
        // The fresh keys and values, in f32, may take a quarter of workgroup memory.
        let most_key_values = (device.workgroup_memory / 32).min(1024);
        let are_few = bucket.sequences == 1 && bucket.rows * self.cache.head_size <= most_key_values;
        are_few.then_some(bucket.rows)
    }

    /// The grid's size along the splits: as many of `wanted` as leave the partial results within one binding, and then
    /// the split of the sinks.
    fn grid_splits(&self, device: &Capabilities, wanted: u32) -> u32 {
        let sink_splits = self.tier.sink_splits();
        let heads = u64::from(self.bucket.rows * self.query_heads);
        let split_bytes = 4 * heads * u64::from(self.cache.head_size + 2);
        let mut splits = wanted;
        while splits > 1 && u64::from(splits + sink_splits) * split_bytes > device.binding {
            splits /= 2;
        }
        splits + sink_splits
    }

    /// The tiling for `attention_split.wgsl`.
    fn tile_flash_decoding(&self, device: &Capabilities) -> TiledTier {
        /// The most pieces of eight values that a thread loads from a tile's keys, and again from its values.
        const MAX_LOADS: u32 = 8;
        let head_size = self.cache.head_size;
        let depth = self.tier.depth;
        let rows = self.bucket.rows;

        // A stream has a thread for each piece of a value.
        let stream_threads = (head_size / 8).next_power_of_two().max(8);
        let tile_for = |threads: u32| MAX_LOADS * threads / stream_threads;
        // The merge of splits costs about as much as two tiles. Once there are splits, smaller workgroups spread them
        // better.
        let is_deep = depth > 2 * tile_for(device.usual_threads());
        // With many tokens, smaller workgroups have fewer streams to merge, and more of them run at once.
        let wanted_workgroups = 2 * device.busy_workgroups();
        let is_crowded = rows * self.query_heads >= wanted_workgroups;
        let threads =
            if (is_deep || is_crowded) && stream_threads <= 16 { 128 } else { device.usual_threads() };
        let tile = tile_for(threads);
        let streams = threads / stream_threads;
        let most_splits = if is_deep { depth.div_ceil(tile).next_power_of_two().min(MAX_SPLITS) } else { 1 };

        // More heads in a workgroup read the KV cache less often, but leave fewer workgroups.
        let fresh_tokens = self.fresh_tokens(device).unwrap_or(1);
        let workgroup_bytes = |heads: u32| {
            let held_heads = heads + if self.has_output_hadamard { heads } else { 2 * fresh_tokens };
            4 * (held_heads * head_size + 8 * threads + (heads + 1) * streams) + 64
        };
        let suits = |&heads: &u32| {
            (self.query_heads / self.cache.heads).is_multiple_of(heads)
                && workgroup_bytes(heads) <= device.workgroup_memory
                && rows * self.query_heads / heads * most_splits >= wanted_workgroups
        };
        let heads = [4, 3, 2].into_iter().find(suits).unwrap_or(1);
        let head_groups = self.query_heads / heads;
        let splits = (wanted_workgroups / (rows * head_groups)).next_power_of_two().min(most_splits);

        // Fewer loads take fewer registers, which pays if there are more workgroups than can run at once.
        let has_waves = !is_deep && rows * head_groups >= 2 * wanted_workgroups;
        let loads = if has_waves { MAX_LOADS / 2 } else { MAX_LOADS };

        let tiling = SplitTiling { threads, heads, loads, slices: stream_threads / loads, streams };
        let grid = [head_groups, self.grid_splits(device, splits), rows];
        TiledTier { tier: self.tier, tiling: AttentionTiling::Split(tiling), grid }
    }

    /// The tiling for `attention_tiled.wgsl`.
    fn tile_in_f32(&self, device: &Capabilities) -> TiledTier {
        /// A split is worth its merge only with about this many positions.
        const SPLIT_DEPTH: u32 = 128;
        /// The workgroups are small, so a multiprocessor needs this many to be busy.
        const RESIDENT_WORKGROUPS: u32 = 8;
        let tiles = self.bucket.tiles(AttentionTiled::TILE_ROWS);
        let most_splits = (self.tier.depth / SPLIT_DEPTH).next_power_of_two().min(MAX_SPLITS);
        let wanted_workgroups = RESIDENT_WORKGROUPS * device.busy_workgroups();
        let splits = (wanted_workgroups / (tiles * self.query_heads)).next_power_of_two().min(most_splits);
        let grid = [self.query_heads, self.grid_splits(device, splits), tiles];
        TiledTier { tier: self.tier, tiling: AttentionTiling::Tiled, grid }
    }

    /// The tiling for `attention_coop.wgsl`, or `None` if the device has no cooperative matrices that fit the heads.
    fn tile_cooperative(&self, device: &Capabilities) -> Option<TiledTier> {
        /// A split is worth its merge only with about this many positions.
        const SPLIT_DEPTH: u32 = 512;
        let Cooperative { side, subgroup, wide } = device.cooperative?;
        let head_size = self.cache.head_size;
        let bucket = self.bucket;
        // A subgroup holds a head's queries and sums in registers, and an exact KV cache must not be rounded.
        if !head_size.is_multiple_of(side)
            || head_size > 16 * side
            || self.cache.encoding == CacheEncoding::F32
        {
            return None;
        }

        // The candidates, from the largest to the smallest. Workgroup memory is counted in quads of words.
        for (subgroups, keys) in [(8, 32), (4, 32), (4, 16)] {
            let threads = subgroups * subgroup;
            let tile_rows = subgroups * side;
            let head_quads = 2 * keys * (head_size / 8 + 1);
            let score_quads = tile_rows * (keys / 4 + keys / 8 + 2);
            let total_quads = threads / 4 + 1;
            let fits_memory = 16 * (head_quads + score_quads + total_quads) <= device.workgroup_memory;
            // Each of a token's threads must make whole quads of weights.
            let divides_weights = subgroup >= side && keys >= 8 * subgroup / side;
            // One fragment of every subgroup's queries must fit in the place of the keys and values.
            let fits_queries = tile_rows * side / 8 <= head_quads;
            let has_enough_tokens = subgroups == 4 || tile_rows <= bucket.rows / bucket.sequences;
            if !(fits_memory && divides_weights && fits_queries && has_enough_tokens) {
                continue;
            }

            let tiling = AttentionCoopTiling {
                threads,
                subgroups,
                side,
                wide,
                keys,
                loads: (keys * head_size / 8).div_ceil(threads),
                own_quads: keys / 4 / (threads / tile_rows),
                query_batch: (head_quads / tile_rows * 8 / side).max(1),
            };
            let tiles = bucket.tiles(tile_rows);
            let most_splits = (self.tier.depth / SPLIT_DEPTH).next_power_of_two();
            let splits =
                (device.busy_workgroups() / (tiles * self.query_heads)).next_power_of_two().min(most_splits);
            let grid = [self.query_heads, self.grid_splits(device, splits), tiles];
            return Some(TiledTier { tier: self.tier, tiling: AttentionTiling::Coop(tiling), grid });
        }
        None
    }
}
