//! Emits the dispatches of an attention: flash attention or flash decoding over each tier of the KV cache, and the
//! merge of their splits (split-K).

use weftline_kernels::{Attention, SinkLogits, Value};
use weftline_shaders::Access;
use weftline_shaders::kernels::{
    AttentionCoop, AttentionMerge, AttentionSplit, AttentionTiled, FusedCacheWrite, KernelParams,
    SinkLogitRows, SplitTiling,
};
use weftline_shaders::parts::{HeadTransform, KvCacheLayout, QueryLayout, RelativeBias};

use super::heads::PendingHeads;
use super::preparation::CacheWrite;
use super::tiling::{AttentionKernel, AttentionTiling, TiledTier};
use crate::lower::{Dispatch, Lowering};
use crate::resource::Resource;
use crate::weights::{Constant, Constants};

/// An attention op, with the ops that its kernel fuses.
pub struct FusedAttention<'a> {
    pub op: &'a Attention,
    pub kernel: AttentionKernel,
    pub queries: QuerySource<'a>,
    pub cache_write: Option<FusedWrite<'a>>,
    /// The size of the Hadamard transform that the kernel ends with.
    pub output_hadamard: Option<u32>,
    /// The value that the last fused op makes.
    pub out: Value,
}

/// Where an attention kernel finds its queries.
#[derive(Clone, Copy)]
pub enum QuerySource<'a> {
    /// The kernel reads a value, and itself applies whatever the heads still need.
    Fused(PendingHeads<'a>),
    /// An earlier dispatch left `sets` sets of heads for each token in `buffer`. A second set scores the sinks.
    Prepared { buffer: Resource, sets: u32 },
}

/// A write to the KV cache that the flash decoding kernel does before it attends.
#[derive(Clone, Copy)]
pub struct FusedWrite<'a> {
    pub write: CacheWrite<'a>,
    /// The tokens whose keys and values each workgroup prepares.
    pub tokens: u32,
}

impl FusedAttention<'_> {
    /// Whether the tiers' dispatches leave partial results, which must then be merged. The merge also counts the
    /// learned sinks, unless those are shared by all tokens and a single split of flash decoding can count them.
    fn needs_merge(&self) -> bool {
        let leaves_sinks = match self.op.sink_logits {
            Some(SinkLogits::Shared(_)) => !self.kernel.is_flash_decoding(),
            Some(SinkLogits::PerToken(_)) => true,
            None => false,
        };
        self.kernel.recent.grid[1] > 1 || self.kernel.older.is_some() || leaves_sinks
    }
}

impl Lowering<'_> {
    pub(super) fn attend(&mut self, attention: &FusedAttention<'_>) {
        let out = self.buffer_of(attention.out);
        let recent = self.read_tier(attention, &attention.kernel.recent);
        if attention.needs_merge() {
            let older = attention.kernel.older.as_ref().map(|older| self.read_tier(attention, older));
            let query_heads = self.query_layout(attention).heads;
            let head_size = self.program[attention.op.cache].head_size;
            self.push_and_merge(recent, older, query_heads, head_size, attention.op.sink_logits, out);
        } else {
            self.dispatches.push(recent.writes("out", out));
        }
    }

    /// The dispatch that attends to one tier of the KV cache. Its output is not bound yet.
    fn read_tier(&mut self, attention: &FusedAttention<'_>, tiled: &TiledTier) -> Dispatch {
        let cache = self.kv_cache_layout(tiled.tier.cache);
        let queries = self.query_layout(attention);
        let visible = tiled.tier.visible;
        let relative_bias = self.relative_bias(attention.op, tiled);
        let partial = attention.needs_merge();
        let mut dispatch = match tiled.tiling {
            AttentionTiling::Split(tiling) => self.flash_decoding(attention, tiled, tiling, cache),
            AttentionTiling::Tiled => {
                let kernel = AttentionTiled { cache, visible, queries, relative_bias, partial };
                self.flash_attention(attention, tiled, kernel.into())
            }
            AttentionTiling::Coop(tiling) => {
                let kernel = AttentionCoop { tiling, cache, visible, queries, relative_bias, partial };
                self.flash_attention(attention, tiled, kernel.into())
            }
        };

        if let Some(bias) = attention.op.relative_bias {
            dispatch = dispatch
                .reads("bias_queries", self.buffer_of(bias.queries))
                .reads("bias_table", self.constant(Some(Constant::Floats(bias.table))));
        }

        let rule = attention.kernel.rule;
        let encoding = self.program[tiled.tier.cache].encoding;
        let mut label =
            format!("{} {}/{}x{} {encoding:?}", rule.name, queries.heads, cache.heads, cache.head_size);
        if attention.cache_write.is_some() {
            label += " +cache_write";
        }
        if attention.output_hadamard.is_some() {
            label += " +hadamard";
        }
        dispatch.multiplies_in_f16 = rule.multiplies_in_f16();
        dispatch.labelled(label)
    }

    fn flash_attention(
        &mut self,
        attention: &FusedAttention<'_>,
        tiled: &TiledTier,
        kernel: KernelParams,
    ) -> Dispatch {
        Dispatch::new(kernel, tiled.grid)
            .binds_kv_cache(tiled.tier.cache, Access::Read)
            .reads("spans", Resource::Spans)
            .reads("queries", self.query_buffer(attention.queries))
    }

    fn flash_decoding(
        &mut self,
        attention: &FusedAttention<'_>,
        tiled: &TiledTier,
        tiling: SplitTiling,
        cache: KvCacheLayout,
    ) -> Dispatch {
        let mut constants = Constants::default();
        let query_transform = match &attention.queries {
            QuerySource::Fused(heads) => self.head_transform(heads, &mut constants),
            QuerySource::Prepared { .. } => HeadTransform::default(),
        };
        let cache_write = attention.cache_write.map(|FusedWrite { write, tokens }| FusedCacheWrite {
            tokens,
            key: self.head_transform(&write.keys, &mut constants),
            value: self.head_transform(&write.values, &mut constants),
        });
        let sink_logits = match attention.op.sink_logits {
            Some(SinkLogits::Shared(logits)) if !attention.needs_merge() => {
                Some(constants.add(self.program, Constant::Floats(logits)))
            }
            _ => None,
        };
        let kernel = AttentionSplit {
            tiling,
            cache,
            visible: tiled.tier.visible,
            queries: self.query_layout(attention),
            relative_bias: self.relative_bias(attention.op, tiled),
            sink_logits,
            query_transform,
            cache_write,
            output_hadamard: attention.output_hadamard,
            has_constants: !constants.is_empty(),
            partial: attention.needs_merge(),
        };

        let access = if cache_write.is_some() { Access::Write } else { Access::Read };
        let mut dispatch = Dispatch::new(kernel, tiled.grid)
            .binds_kv_cache(tiled.tier.cache, access)
            .reads("queries", self.query_buffer(attention.queries));
        if let Some(FusedWrite { write, .. }) = attention.cache_write {
            dispatch = dispatch
                .reads("keys", self.buffer_of(write.keys.x))
                .reads("values", self.buffer_of(write.values.x));
        }
        dispatch.reads("constants", self.constants(constants))
    }

    fn relative_bias(&self, op: &Attention, tiled: &TiledTier) -> Option<RelativeBias> {
        let table = &self.program[op.relative_bias?.table];
        let lag = if tiled.tier.cache == op.cache { 0 } else { op.policy.older_lag() as u32 };
        Some(RelativeBias { rank: table.columns, extent: table.rows, lag })
    }

    fn query_layout(&self, attention: &FusedAttention<'_>) -> QueryLayout {
        let op = attention.op;
        let sets = match attention.queries {
            QuerySource::Fused(_) => 1,
            QuerySource::Prepared { sets, .. } => sets,
        };
        let heads = self.plan.width(op.queries) / self.program[op.cache].head_size;
        QueryLayout { heads, sets, scale: op.scale.into(), soft_cap: op.soft_cap.map(Into::into) }
    }

    fn query_buffer(&mut self, queries: QuerySource<'_>) -> Resource {
        match queries {
            QuerySource::Fused(heads) => self.buffer_of(heads.x),
            QuerySource::Prepared { buffer, .. } => buffer,
        }
    }

    /// Pushes the dispatches that leave partial results for each tier, and then the dispatch that merges those results
    /// into `out`.
    pub(super) fn push_and_merge(
        &mut self,
        recent: Dispatch,
        older: Option<Dispatch>,
        query_heads: u32,
        head_size: u32,
        sink_logits: Option<SinkLogits>,
        out: Resource,
    ) {
        let splits = recent.grid[1];
        let older_splits = older.as_ref().map(|older| older.grid[1]);
        let recent_results = self.push_partial(recent, query_heads, head_size);
        let older_results = older.map(|older| self.push_partial(older, query_heads, head_size));

        let sinks = sink_logits.map(|logits| match logits {
            SinkLogits::Shared(vector) => {
                (SinkLogitRows::Shared, self.constant(Some(Constant::Floats(vector))))
            }
            SinkLogits::PerToken(value) => (SinkLogitRows::PerToken, Some(self.buffer_of(value))),
        });
        // Teams shorten the merge of a few heads. Many heads fill the GPU anyway, and need fewer workgroups without.
        let device = &self.target.device;
        let has_few_splits = splits.max(older_splits.unwrap_or(0)) <= 8;
        let is_crowded = self.bucket.rows * query_heads >= 4 * device.busy_workgroups() && has_few_splits;
        let (teams, columns) =
            if is_crowded { (1, self.threads_for(head_size)) } else { (device.usual_threads() / 32, 32) };
        let kernel = AttentionMerge {
            teams,
            columns,
            head_size,
            query_heads,
            splits,
            older_splits,
            sink_logits: sinks.map(|(rows, _)| rows),
        };
        let grid = [head_size.div_ceil(columns), query_heads, self.bucket.rows];
        let merge = Dispatch::new(kernel, grid)
            .reads("recent", recent_results)
            .reads("older", older_results)
            .reads("sink_logits", sinks.and_then(|(_, buffer)| buffer))
            .writes("out", out);
        self.dispatches.push(merge);
    }

    /// Pushes `dispatch` with a temporary for its partial results, and returns that temporary.
    fn push_partial(&mut self, dispatch: Dispatch, query_heads: u32, head_size: u32) -> Resource {
        let splits = dispatch.grid[1];
        // A partial result has the weighted sums of a head, and then the softmax's maximum and total.
        let results = self.temporary(head_size + 2, self.bucket.rows * query_heads * splits);
        self.dispatches.push(dispatch.writes("out", results));
        results
    }
}
