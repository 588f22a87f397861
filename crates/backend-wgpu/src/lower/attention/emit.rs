//! The dispatches of an attention: one for each of its caches, and one to merge their splits.

use weftline_kernels::KvCacheId;
use weftline_shaders::{Access, Params, params};

use super::{Reading, Source, Tiling};
use crate::lower::{Dispatch, Lowering};
use crate::resource::Resource;
use crate::rules::Kernel;
use crate::weights::Constants;

impl Lowering<'_> {
    pub(super) fn read(&mut self, reading: &Reading<'_>) {
        let Reading { op, tiling, older, .. } = reading;
        let head_size = self.program[op.cache].head_size;
        let out = self.home(reading.out);
        let query_heads = self.plan.width(op.queries) / head_size;

        let sinks = op.policy.sinks.map(|sinks| sinks.count);
        let mut recent = self.reader(reading, op.cache, tiling, params! { sinks, older_from: None::<u32> });
        recent.grid[1] += u32::from(sinks.is_some());
        let older = op.policy.older.zip(older.as_ref()).map(|(cache, tiling)| {
            let older_from = op.policy.window.map(|window| window + sinks.unwrap_or(0));
            self.reader(reading, cache, tiling, params! { sinks: None::<u32>, older_from })
        });
        self.finish(recent, older, [query_heads, head_size], out);
    }

    /// The dispatch that reads `id`, without its output. `reach` says which positions.
    fn reader(&mut self, reading: &Reading<'_>, id: KvCacheId, tiling: &Tiling, reach: Params) -> Dispatch {
        let op = reading.op;
        let cache = self.program[id];
        let mut constants = Constants::default();
        let query_heads = self.plan.width(op.queries) / cache.head_size;
        let (query, queries, query_sets) = match reading.queries {
            Source::Inline(heads) => (Some(heads), self.home(heads.x), 1),
            Source::Prepared(buffer, sets) => (None, buffer, sets),
        };
        let [key, value] = [0, 1].map(|part| reading.written.as_ref().map(|(entry, _)| &entry.heads[part]));
        let params = params! {
            query_heads, query_sets, scale: op.scale, window: op.policy.window, causal: op.causal,
            hadamard: reading.hadamard, fresh_rows: reading.written.as_ref().map_or(1, |&(_, rows)| rows),
            query: self.heads_params(query.as_ref(), &mut constants),
            key: self.heads_params(key, &mut constants),
            value: self.heads_params(value, &mut constants),
        };
        let (access, write) =
            if key.is_some() { (Access::Write, " +cache_write") } else { (Access::Read, "") };
        let mix = if reading.hadamard.is_some() { " +hadamard" } else { "" };
        let shape = format!("{query_heads}/{}x{} {:?}", cache.heads, cache.head_size, cache.encoding);
        self.with_cache(tiling.dispatch().with(params).with(reach), id, access)
            .labelled(format!("{} {shape}{write}{mix}", reading.rule.name))
            .reads("spans", (reading.rule.kernel == Kernel::AttentionCoop).then_some(Resource::Spans))
            .reads("queries", queries)
            .reads("keys", key.map(|key| self.home(key.x)))
            .reads("values", value.map(|value| self.home(value.x)))
            .reads("constants", self.constants(constants))
    }

    /// Pushes the dispatches that read the caches, and then a merge unless there is only one split in all.
    pub(super) fn finish(
        &mut self,
        recent: Dispatch,
        older: Option<Dispatch>,
        heads: [u32; 2],
        out: Resource,
    ) {
        if recent.grid[1] == 1 && older.is_none() {
            return self.dispatches.push(recent.with(params! { partial: false }).writes("out", out));
        }
        let [query_heads, head_size] = heads;
        let rows = self.bucket.rows;
        let mut push = |dispatch: Dispatch| {
            let splits = dispatch.grid[1];
            let buffer = self.temporary(head_size + 2, rows * query_heads * splits);
            self.dispatches.push(dispatch.with(params! { partial: true }).writes("out", buffer));
            (buffer, splits)
        };
        let (partials, splits) = push(recent);
        let (older, older_splits) = older.map(push).unzip();
        let params = params! { head_size, query_heads, splits, older_splits: older_splits.unwrap_or(0) };
        let merge = Dispatch::new("attention_merge", params, [head_size.div_ceil(32), query_heads, rows]);
        self.dispatches.push(merge.reads("partials", partials).reads("older", older).writes("out", out));
    }
}
