//! Binds caches, and moves positions from one to another.

use weftline_kernels::{CacheEncoding, KvCacheId};
use weftline_shaders::{Access, Params, params};

use crate::lower::{Dispatch, Lowering};
use crate::resource::Resource;

impl Lowering<'_> {
    pub(in crate::lower) fn cache_age(&mut self, from: KvCacheId, to: KvCacheId, lag: u32) {
        let params = params! { lag, source: self.layout(from) };
        let age = Dispatch::new("cache_age", params, [self.program[to].heads, self.bucket.rows, 1]);
        let age = self.with_cache(age, to, Access::Write).reads("source", Resource::Cache(from));
        self.dispatches.push(age);
    }

    /// Gives `dispatch` what `parts/cache.wgsl` needs.
    pub(super) fn with_cache(&self, dispatch: Dispatch, id: KvCacheId, access: Access) -> Dispatch {
        let cache = self.program[id];
        let params = params! {
            head_size: cache.head_size, cache_heads: cache.heads, block: cache.block(),
            groups: self.program.kv_cache_groups().len() as u32, cache: self.layout(id),
        };
        let dispatch = dispatch.with(params).reads("rows", Resource::Rows).reads("tables", Resource::Tables);
        dispatch.binds("cache", Resource::Cache(id), access)
    }

    fn layout(&self, id: KvCacheId) -> Params {
        let cache = self.program[id];
        let bits: u32 = match cache.encoding {
            CacheEncoding::F32 => 32,
            CacheEncoding::F16 => 16,
            CacheEncoding::Q8_0 => 8,
            CacheEncoding::Q4_0 | CacheEncoding::Basis => 4,
        };
        params! { bits, tagged: cache.encoding == CacheEncoding::Basis, group: cache.group.index() as u32 }
    }
}
