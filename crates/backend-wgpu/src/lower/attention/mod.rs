//! Attention, its caches, and the ops on heads around them.
//!
//! In plain decoding, and for a few rows of one sequence, the split kernel takes in the norms and rotations of the
//! queries and keys, and the write to the cache. Otherwise one dispatch before it does all of those, with any
//! Hadamard transforms: see `preparation`.

mod basis;
mod cache;
mod emit;
mod heads;
mod preparation;
mod tiling;

use std::collections::{HashMap, HashSet};

use weftline_kernels::{Attention, KvCacheId, Op, Result, Value};

use self::heads::Heads;
use self::preparation::{Entry, Preparation, Queries};
use self::tiling::{Shape, Tiling};
use super::Lowering;
use crate::resource::Resource;
use crate::rules::{Kernel, Rule, Work};

/// What is dispatched at the place of one op.
#[derive(Default)]
pub struct Fusion<'a> {
    preparations: Vec<Preparation<'a>>,
    reading: Option<Reading<'a>>,
}

/// An attention op, with the ops that its kernel takes in.
struct Reading<'a> {
    op: &'a Attention,
    rule: Rule,
    tiling: Tiling,
    /// For the older cache.
    older: Option<Tiling>,
    queries: Source<'a>,
    /// What it writes to the cache first, and how many rows of that each workgroup prepares.
    written: Option<(Entry<'a>, u32)>,
    /// The size of the Hadamard transform that it ends with.
    hadamard: Option<u32>,
    out: Value,
}

/// Where an attention kernel finds its queries.
enum Source<'a> {
    Inline(Heads<'a>),
    /// Each row has so many sets of heads; a second one is for the sinks.
    Prepared(Resource, u32),
}

/// The fusions so far, and the writes that a later attention may join.
#[derive(Default)]
struct Search<'a> {
    fusions: HashMap<Value, Fusion<'a>>,
    latest_writes: HashMap<KvCacheId, Value>,
    /// The caches that nothing has used since their latest write, which can therefore be put off.
    unread: HashSet<KvCacheId>,
}

impl<'a> Search<'a> {
    fn latest_write(&mut self, cache: KvCacheId) -> Option<(Value, &mut Preparation<'a>)> {
        let write = *self.latest_writes.get(&cache)?;
        Some((write, self.fusions.get_mut(&write)?.preparations.first_mut()?))
    }

    /// Takes the latest write to `cache` from its place, if the split kernel can do it instead.
    fn take_write(&mut self, cache: KvCacheId) -> Option<Entry<'a>> {
        let is_unread = self.unread.contains(&cache);
        let (_, write) = self.latest_write(cache).filter(|_| is_unread)?;
        let entry = write.entry.take_if(|entry| entry.heads.iter().all(|heads| heads.hadamard.is_none()))?;
        self.fusions.insert(self.latest_writes.remove(&cache)?, Fusion::default());
        Some(entry)
    }
}

impl<'a> Lowering<'a> {
    /// Finds a fusion for every cache write and attention.
    pub(super) fn fuse_attention(&mut self, ops: &[Value]) -> Result<HashMap<Value, Fusion<'a>>> {
        let plan = self.plan;
        let mut search = Search::default();
        for &value in ops {
            match *plan.op(value) {
                Op::CacheWrite { keys, values, cache } => {
                    let head_size = self.program[cache].head_size;
                    let heads = [keys, values].map(|x| self.take_in(&[x], value, head_size)[0]);
                    let write = Preparation { head_size, queries: None, entry: Some(Entry { cache, heads }) };
                    search.fusions.insert(value, Fusion { preparations: vec![write], reading: None });
                    search.latest_writes.insert(cache, value);
                    search.unread.insert(cache);
                }
                Op::CacheAge { from, to, .. } => search.unread.retain(|&cache| cache != from && cache != to),
                Op::Attention(ref op) => {
                    let fusion = self.fuse(value, op, &mut search)?;
                    search.fusions.insert(value, fusion);
                    search.unread.remove(&op.cache);
                }
                _ => {}
            }
        }
        Ok(search.fusions)
    }

    fn fuse(&mut self, value: Value, op: &'a Attention, search: &mut Search<'a>) -> Result<Fusion<'a>> {
        let cache = self.program[op.cache];
        let ending = self.only_reader(value).and_then(|reader| match *self.plan.op(reader) {
            Op::Hadamard { size, .. } if cache.head_size.is_multiple_of(size) => Some((reader, size)),
            _ => None,
        });
        let (rule, tiling, older) = self.tile(op, ending.is_some())?;
        let is_split = rule.kernel == Kernel::AttentionSplit;
        let ending = ending.filter(|_| is_split);
        self.fused.extend(ending.map(|(reader, _)| reader));

        let mut inputs = self.plan.op(value).inputs();
        inputs.dedup();
        let sets = self.take_in(&inputs, value, cache.head_size);
        let can_inline = is_split && matches!(sets[..], [Heads { hadamard: None, .. }]);
        let is_plain = op.policy.sinks.is_none() && op.policy.older.is_none() && ending.is_none();
        let fresh = self.shape(op.queries, op.cache, op.policy.window).fresh_rows(&self.target.device);
        let written = fresh
            .filter(|_| can_inline && is_plain)
            .and_then(|rows| Some((search.take_write(op.cache)?, rows)));

        // The queries can share the dispatch of a write that comes after their source.
        let shared =
            search.latest_write(op.cache).filter(|(at, write)| sets[0].x < *at && write.queries.is_none());
        let mut preparations = Vec::new();
        let queries = if matches!(sets[..], [heads] if heads.is_ready()) || (can_inline && shared.is_none()) {
            Source::Inline(sets[0])
        } else {
            let count = sets.len() as u32;
            let out = self.temporary(count * self.plan.width(value), self.bucket.rows);
            // A dispatch has room to bind only one source of queries.
            let mut parts = sets
                .chunk_by(|a, b| a.x == b.x)
                .zip(0..)
                .map(|(ways, first_set)| Some(Queries { ways: ways.to_vec(), out, sets: count, first_set }));
            if let Some((_, write)) = shared {
                write.queries = parts.next().flatten();
            }
            preparations.extend(parts.map(|queries| Preparation {
                head_size: cache.head_size,
                queries,
                entry: None,
            }));
            Source::Prepared(out, count)
        };
        let hadamard = ending.map(|(_, size)| size);
        let out = ending.map_or(value, |(reader, _)| reader);
        let reading = Reading { op, rule, tiling, older, queries, written, hadamard, out };
        Ok(Fusion { preparations, reading: Some(reading) })
    }

    /// The rule, and its tilings for the attention's cache and for its older one.
    fn tile(&self, op: &Attention, mixes: bool) -> Result<(Rule, Tiling, Option<Tiling>)> {
        let device = &self.target.device;
        let bucket = self.bucket;
        let recent = Shape { mixes, ..self.shape(op.queries, op.cache, op.policy.window) };
        let depth = (bucket.depth - recent.depth).max(1);
        let older = op.policy.older.map(|older| Shape { cache: self.program[older], depth, ..recent });

        let tiled = Tiling::cooperative(device, &recent);
        let rows = (bucket.rows / bucket.sequences).max(1);
        let rule = self.choose(Work::Attention { tiles: tiled.is_some() }, rows)?;
        Ok(match tiled.filter(|_| rule.kernel == Kernel::AttentionCoop) {
            // The older cache has the same heads, so it fits too.
            Some(tiling) => (rule, tiling, older.and_then(|older| Tiling::cooperative(device, &older))),
            None => (rule, Tiling::split(device, &recent), older.map(|older| Tiling::split(device, &older))),
        })
    }

    fn shape(&self, queries: Value, cache: KvCacheId, window: Option<u32>) -> Shape {
        let cache = self.program[cache];
        let bucket = self.bucket;
        let query_heads = self.plan.width(queries) / cache.head_size;
        let depth = window.unwrap_or(u32::MAX);
        Shape { cache, query_heads, bucket, depth: depth.min(bucket.depth), mixes: false }
    }

    pub(super) fn attention(&mut self, fusion: &Fusion<'_>) {
        fusion.preparations.iter().for_each(|preparation| self.prepare(preparation));
        if let Some(reading) = &fusion.reading {
            self.read(reading);
        }
    }
}
