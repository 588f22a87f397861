//! The ops of the basis cache. Each has one portable kernel, and takes in no other op.

use weftline_kernels::{Basis, BasisAttention, StateId, Value};
use weftline_shaders::{Access, params};

use super::Tiling;
use crate::lower::{Dispatch, Lowering};
use crate::resource::Resource;
use crate::weights::Constants;

impl Lowering<'_> {
    pub(in crate::lower) fn basis_index(&mut self, value: Value, state: StateId, table_rows: u32) {
        let index = Dispatch::new("basis_index", params! { table_rows }, [self.bucket.sequences, 1, 1])
            .reads("spans", Resource::Spans)
            .reads("rows", Resource::Rows)
            .writes("state", Resource::State(state))
            .writes("out", self.home(value));
        self.dispatches.push(index);
    }

    pub(in crate::lower) fn basis_write(&mut self, keys: Value, values: Value, index: Value, basis: Basis) {
        let grid = [self.program[basis.cache].heads, self.bucket.rows, 1];
        for (fills, access) in [(true, [Access::Read, Access::Write]), (false, [Access::Write, Access::Read])]
        {
            let write = self
                .with_basis(Dispatch::new("basis_write", params! { fills }, grid), basis, access)
                .reads("keys", self.home(keys))
                .reads("values", self.home(values))
                .reads("index", self.home(index));
            self.dispatches.push(write);
        }
    }

    pub(in crate::lower) fn basis_attention(&mut self, value: Value, op: &BasisAttention) {
        let shape = self.shape(op.queries, op.basis.cache, op.window);
        let mut constants = Constants::default();
        let params = params! {
            query_heads: shape.query_heads, query_sets: 1_u32, scale: op.scale,
            window: op.window, causal: true, sinks: None::<u32>, older_from: None::<u32>,
            rope: op.rotation.map(|rotation| self.rope_params(rotation, None, &mut constants)),
        };
        let attention = self
            .with_basis(Tiling::basis(&shape).dispatch().with(params), op.basis, [Access::Read; 2])
            .reads("queries", self.home(op.queries))
            .reads("constants", self.constants(constants));
        let out = self.home(value);
        self.finish(attention, None, [shape.query_heads, shape.cache.head_size], out);
    }

    /// Gives `dispatch` what `parts/basis.wgsl` needs, with this access to the cache and to the table.
    fn with_basis(&self, dispatch: Dispatch, basis: Basis, [cache, table]: [Access; 2]) -> Dispatch {
        let table_rows = self.program[basis.table] / self.program[basis.cache].width();
        let dispatch = self.with_cache(dispatch.with(params! { table_rows }), basis.cache, cache);
        dispatch.binds("table", Resource::State(basis.table), table)
    }
}
