//! The dispatch that readies a layer's queries, and writes its keys and values to the cache.

use weftline_kernels::{KvCacheId, Rope, Value};
use weftline_shaders::{Access, params};

use super::Heads;
use crate::lower::{Dispatch, Lowering};
use crate::resource::Resource;
use crate::weights::Constants;

/// The work of one dispatch of `heads.wgsl`.
pub struct Preparation<'a> {
    pub head_size: u32,
    pub queries: Option<Queries<'a>>,
    pub entry: Option<Entry<'a>>,
}

/// Heads that go to a buffer.
pub struct Queries<'a> {
    /// One or two, with the same source.
    pub ways: Vec<Heads<'a>>,
    pub out: Resource,
    /// The sets of heads in a row of `out`, and the first that `ways` fill.
    pub sets: u32,
    pub first_set: u32,
}

/// Keys and values that go to a cache.
pub struct Entry<'a> {
    pub cache: KvCacheId,
    pub heads: [Heads<'a>; 2],
}

impl Lowering<'_> {
    /// A rotation that no attention took in.
    pub(in crate::lower) fn rope(&mut self, value: Value, rope: &Rope) {
        let mut heads = Heads::new(rope.x, value);
        heads.rope = Some(rope);
        self.transform(value, heads, rope.head_size);
    }

    /// A Hadamard transform that no attention took in.
    pub(in crate::lower) fn hadamard(&mut self, value: Value, x: Value, size: u32) {
        let mut heads = Heads::new(x, value);
        heads.hadamard = Some(size);
        // Several small runs share a workgroup.
        self.transform(value, heads, size.max(1 << self.plan.width(x).trailing_zeros().min(8)));
    }

    fn transform(&mut self, value: Value, heads: Heads<'_>, head_size: u32) {
        let queries = Queries { ways: vec![heads], out: self.home(value), sets: 1, first_set: 0 };
        self.prepare(&Preparation { head_size, queries: Some(queries), entry: None });
    }

    pub(super) fn prepare(&mut self, preparation: &Preparation<'_>) {
        let &Preparation { head_size, ref queries, ref entry } = preparation;
        let ways = queries.as_ref().map_or(&[][..], |queries| &queries.ways);
        let stored = entry.as_ref().map_or(&[][..], |entry| &entry.heads);
        let any = |has: fn(&Heads<'_>) -> bool| ways.iter().chain(stored).any(has);
        let normed = any(|heads| heads.norm.is_some());
        let turned = any(|heads| heads.rope.is_some());
        let mixed = any(|heads| heads.hadamard.is_some());
        let [x_heads, cache_heads] =
            [ways, stored].map(|list| list.first().map_or(0, |heads| self.plan.width(heads.x) / head_size));

        let mut constants = Constants::default();
        let [way_params, entry_params] = [ways, stored].map(|list| {
            list.iter().map(|heads| self.heads_params(Some(heads), &mut constants)).collect::<Vec<_>>()
        });
        let threads = (head_size.next_power_of_two() / 2).max(32);
        let params = params! { threads, head_size, x_heads, normed, ways: way_params, entry: entry_params };
        let rows = ways.first().map_or(self.bucket.rows, |heads| self.rows(heads.x));
        let steps = [
            (normed, " +norm"),
            (turned, " +rope"),
            (mixed, " +hadamard"),
            (entry.is_some(), " +cache_write"),
        ];
        let steps: String = steps.into_iter().filter_map(|(is_done, name)| is_done.then_some(name)).collect();
        let mut dispatch = Dispatch::new("heads", params, [x_heads + cache_heads, rows, 1])
            .labelled(format!("heads {x_heads}/{cache_heads}x{head_size}{steps}"))
            .reads("constants", self.constants(constants));
        if let &Some(Queries { ref ways, out, sets, first_set }) = queries {
            dispatch = dispatch
                .with(params! { sets, first_set })
                .reads("x", self.home(ways[0].x))
                .writes("out", out);
        }
        let dispatch = match *entry {
            Some(Entry { cache, heads: [keys, values] }) => self
                .with_cache(dispatch, cache, Access::Write)
                .reads("keys", self.home(keys.x))
                .reads("values", self.home(values.x)),
            None => dispatch.reads("rows", turned.then_some(Resource::Rows)),
        };
        self.dispatches.push(dispatch);
    }
}
