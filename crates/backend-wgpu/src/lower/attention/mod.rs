//! Attention and the cache. The split kernel takes in the norm and rotation of its queries, and in decoding
//! also those of the keys and the write to the cache.

mod tiling;

use std::collections::HashMap;

use weftline_kernels::{Attention, CacheEncoding, CacheId, Op, Pairing, Result, Rope, Value, WeightId};
use weftline_shaders::{Params, params};

use self::tiling::{Shape, Tiling};
use super::{Dispatch, Lowering};
use crate::buffers::Resource;
use crate::rules::{Kernel, Rule, Work};
use crate::weights::{Constant, Constants};

/// An attention op, with the ops that its dispatch takes in.
pub struct Fusion<'a> {
    op: &'a Attention,
    rule: Rule,
    tiling: Tiling,
    queries: Heads<'a>,
    /// The keys and values that it writes to the cache first.
    written: Option<[Heads<'a>; 2]>,
}

/// Heads that are still to be normed and turned.
struct Heads<'a> {
    x: Value,
    norm: Option<(Option<WeightId>, f32)>,
    rope: Option<&'a Rope>,
}

impl<'a> Lowering<'a> {
    pub(super) fn fuse_attention(&mut self, ops: &[Value]) -> Result<HashMap<Value, Fusion<'a>>> {
        let (plan, mut fusions, mut unread_writes) = (self.plan, HashMap::new(), HashMap::new());
        for &value in ops {
            match plan.op(value) {
                &Op::CacheWrite { keys, values, cache } => {
                    unread_writes.insert(cache, (value, [keys, values]));
                }
                Op::Attention(op) => {
                    let fusion = self.fuse(op, unread_writes.remove(&op.cache))?;
                    fusions.insert(value, fusion);
                }
                _ => {}
            }
        }
        Ok(fusions)
    }

    /// `write` is the latest write to the op's cache, with its keys and values, if nothing has read it yet.
    fn fuse(&mut self, op: &'a Attention, write: Option<(Value, [Value; 2])>) -> Result<Fusion<'a>> {
        let (device, cache) = (&self.target.device, self.program[op.cache]);
        let shape = Shape {
            cache,
            query_heads: self.plan.width(op.queries) / cache.head_size,
            bucket: self.bucket,
            depth: self.bucket.depth.min(op.window.unwrap_or(u32::MAX)),
        };
        let (rows, tiled) =
            ((self.bucket.rows / self.bucket.sequences).max(1), Tiling::cooperative(device, &shape));
        let rule = self.choose(Work::Attention { tiles: tiled.is_some() }, rows)?;
        if let Some(tiling) = tiled.filter(|_| rule.kernel == Kernel::AttentionCoop) {
            let queries = Heads { x: op.queries, norm: None, rope: None };
            return Ok(Fusion { op, rule, tiling, queries, written: None });
        }
        let write = write.filter(|_| self.bucket.decodes);
        self.fused.extend(write.map(|(write, _)| write));
        let written = write.map(|(_, inputs)| inputs.map(|x| self.take_in(x, cache.head_size)));
        let (tiling, queries) = (Tiling::split(device, &shape), self.take_in(op.queries, cache.head_size));
        Ok(Fusion { op, rule, tiling, queries, written })
    }

    /// Takes in the rotation that makes `x`, and the norm before that, where nothing else needs them.
    fn take_in(&mut self, x: Value, head_size: u32) -> Heads<'a> {
        let mut heads = Heads { x, norm: None, rope: None };
        if let (Op::Rope(rope), Some(_)) = (self.plan.op(heads.x), self.only_reader(heads.x))
            && rope.head_size == head_size
        {
            self.fused.insert(heads.x);
            (heads.x, heads.rope) = (rope.x, Some(rope));
        }
        if let (&Op::Norm { x, weight, size, eps }, Some(_)) =
            (self.plan.op(heads.x), self.only_reader(heads.x))
            && size == head_size
        {
            self.fused.insert(heads.x);
            (heads.x, heads.norm) = (x, Some((weight, eps)));
        }
        heads
    }

    pub(super) fn attention(&mut self, value: Value, fusion: &Fusion<'_>) {
        let (op, rows, out) = (fusion.op, self.bucket.rows, self.home(value));
        let cache = self.program[op.cache];
        let query_heads = self.plan.width(value) / cache.head_size;
        let Tiling { file, grid: grid @ [_, splits, _], .. } = fusion.tiling;

        let mut constants = Constants::default();
        let [key, value] = [0, 1].map(|index| fusion.written.as_ref().map(|written| &written[index]));
        let params = params! {
            query_heads, partial: splits > 1, scale: op.scale, window: op.window, causal: op.causal,
            query: self.heads_params(Some(&fusion.queries), &mut constants),
            key: self.heads_params(key, &mut constants),
            value: self.heads_params(value, &mut constants),
        };
        let partials = (splits > 1).then(|| self.temporary(cache.head_size + 2, rows * query_heads * splits));
        let label = format!("{} {query_heads}/{}x{}", fusion.rule.name, cache.heads, cache.head_size);
        let split = self
            .with_cache(
                Dispatch::new(file, params, grid).with(fusion.tiling.params.clone()),
                op.cache,
                key.is_some(),
            )
            .labelled(if key.is_some() { label + " +cache_write" } else { label })
            .reads("spans", (fusion.rule.kernel == Kernel::AttentionCoop).then_some(Resource::Spans))
            .reads("queries", self.home(fusion.queries.x))
            .reads("keys", key.map(|key| self.home(key.x)))
            .reads("values", value.map(|value| self.home(value.x)))
            .reads("constants", self.constants(constants))
            .writes("out", partials.unwrap_or(out));
        self.dispatches.push(split);
        if let Some(partials) = partials {
            let params = params! { head_size: cache.head_size, query_heads, splits };
            let merge =
                Dispatch::new("attention_merge", params, [cache.head_size.div_ceil(32), query_heads, rows]);
            self.dispatches.push(merge.reads("partials", partials).writes("out", out));
        }
    }

    pub(super) fn cache_write(&mut self, keys: Value, values: Value, cache: CacheId) {
        let grid = [(self.plan.width(keys) / 8).div_ceil(64), self.bucket.rows, 1];
        let write = self.with_cache(Dispatch::new("cache_write", params! {}, grid), cache, true);
        let write = write.reads("keys", self.home(keys)).reads("values", self.home(values));
        self.dispatches.push(write);
    }

    /// Gives `dispatch` what `parts/cache.wgsl` needs.
    fn with_cache(&self, dispatch: Dispatch, id: CacheId, writes: bool) -> Dispatch {
        let cache = self.program[id];
        let encoding = match cache.encoding {
            CacheEncoding::F32 => "f32",
            CacheEncoding::F16 => "f16",
        };
        let dispatch =
            dispatch.reads("rows", Resource::Rows).reads("tables", Resource::Tables).with(params! {
                encoding, head_size: cache.head_size, cache_heads: cache.heads,
                group: cache.group.index() as u32, groups: self.program.groups().len() as u32,
            });
        if writes {
            dispatch.writes("cache", Resource::Cache(id))
        } else {
            dispatch.reads("cache", Resource::Cache(id))
        }
    }

    fn heads_params(&self, heads: Option<&Heads<'_>>, constants: &mut Constants) -> Params {
        let norm = heads.and_then(|heads| heads.norm).map(|(weight, eps)| {
            params! { eps, weight: weight.map(|weight| constants.add(self.program, Constant::Floats(weight))) }
        });
        params! { norm, rope: heads.and_then(|heads| heads.rope).map(|rope| self.rope_params(rope, constants)) }
    }

    pub(super) fn rope_params(&self, rope: &Rope, constants: &mut Constants) -> Params {
        params! {
            pairs: self.program[rope.frequencies].columns,
            frequencies: constants.add(self.program, Constant::Turns(rope.frequencies)),
            adjacent: rope.pairing == Pairing::Adjacent,
            magnitude: rope.magnitude,
            period: rope.position_scale.map(|scale| scale.period),
            strength: rope.position_scale.map(|scale| scale.strength),
        }
    }
}
