//! The shape rules of the ops that use a cache.

use super::{Scope, finite, parts, same};
use crate::error::ensure;
use crate::{
    Attention, Basis, BasisAttention, BasisOp, CacheEncoding, Error, KvCache, KvCacheId, MAX_SIZE, Op,
    PAGE_TOKENS, Result, Sinks, Value,
};

impl Scope<'_> {
    pub(super) fn entry(&self, keys: Value, values: Value, cache: &KvCache) -> Result<()> {
        same("the width of the keys", self.plan.width(keys), cache.width().into())?;
        same("the width of the values", self.plan.width(values), cache.width().into())
    }

    pub(super) fn age(&self, from: KvCacheId, to: KvCacheId, lag: u32) -> Result<()> {
        self.tiers(from, to)?;
        let kept = self.kept(&self.program[from]);
        ensure!(
            (1..kept).contains(&lag),
            Shape,
            "its lag of {lag} must be above 0 and below its group's window of {kept}"
        );
        let reads = |op: &Op| matches!(op, Op::Attention(earlier) if earlier.policy.older == Some(to));
        ensure!(!self.plan.ops.iter().any(reads), Shape, "it must come before the attention that reads it");
        Ok(())
    }

    pub(super) fn attention(&self, attention: &Attention) -> Result<u32> {
        let Attention { queries, cache, scale, causal, policy } = *attention;
        let crate::CachePolicy { window, sinks, older } = policy;
        let width = self.queries(queries, self.plain(cache)?, scale, window)?;
        let slides = causal && window.is_some();
        ensure!(
            slides || (sinks.is_none() && older.is_none()),
            Shape,
            "sinks and an older cache need a causal window"
        );
        if let Some(Sinks { count, queries }) = sinks {
            ensure!(
                (1..=PAGE_TOKENS).contains(&count),
                Shape,
                "it has {count} sinks, not 1 to {PAGE_TOKENS}"
            );
            same("the width of the sinks' queries", self.plan.width(queries), width.into())?;
        }
        if let Some(older) = older {
            self.tiers(cache, older)?;
            ensure!(
                self.kept(&self.program[older]) == MAX_SIZE,
                Shape,
                "its older cache cannot have a window"
            );
            let other_lag =
                |op: &Op| matches!(*op, Op::CacheAge { to, lag, .. } if to == older && Some(lag) != window);
            ensure!(
                !self.plan.ops.iter().any(other_lag),
                Shape,
                "its window is not the lag of its older cache"
            );
        }
        Ok(width)
    }

    pub(super) fn basis_write(&self, keys: Value, values: Value, index: Value, basis: Basis) -> Result<()> {
        let cache = self.basis(basis)?;
        self.entry(keys, values, cache)?;
        match *self.plan.op(index) {
            Op::Basis(BasisOp::Index { state, .. }) if state == basis.table => {
                Err(Error::Shape("its table is its index's state".into()))
            }
            Op::Basis(BasisOp::Index { rows, .. }) => {
                self.state(basis.table, u64::from(rows) * u64::from(cache.width()))
            }
            _ => Err(Error::Shape("its index does not come from a basis_index op".into())),
        }
    }

    pub(super) fn basis_attention(&self, attention: &BasisAttention) -> Result<u32> {
        let cache = self.basis(attention.basis)?;
        attention.rotation.map_or(Ok(()), |rotation| self.rotation(rotation, cache.head_size))?;
        self.queries(attention.queries, cache, attention.scale, attention.window)
    }

    /// What every attention needs. It returns the width of the result.
    fn queries(&self, queries: Value, cache: &KvCache, scale: f32, window: Option<u32>) -> Result<u32> {
        parts(self.plan.width(queries), cache.width())?;
        finite("the scale", scale)?;
        let kept = self.kept(cache);
        let window = window.unwrap_or(MAX_SIZE);
        ensure!(
            (1..=kept).contains(&window),
            Shape,
            "its window of {window} is not within its group's {kept}"
        );
        Ok(self.plan.width(queries))
    }

    fn tiers(&self, recent: KvCacheId, older: KvCacheId) -> Result<()> {
        let recent = self.cache(recent)?;
        let older = self.cache(older)?;
        let from = recent.encoding;
        let to = older.encoding;
        let fits = from == CacheEncoding::F16 && to.is_quantized();
        ensure!(fits, Shape, "positions age from F16 to Q8_0 or Q4_0, not from {from:?} to {to:?}");
        same("the number of older heads", older.heads, recent.heads.into())?;
        same("the size of an older head", older.head_size, recent.head_size.into())
    }

    /// How many of the latest positions `cache` is sure to hold.
    fn kept(&self, cache: &KvCache) -> u32 {
        self.program[cache.group].window.unwrap_or(MAX_SIZE)
    }

    fn basis(&self, Basis { cache, table }: Basis) -> Result<&KvCache> {
        let cache = self.cache(cache)?;
        ensure!(
            cache.encoding == CacheEncoding::Basis,
            Shape,
            "its cache is {:?}, not Basis",
            cache.encoding
        );
        ensure!(table.index() < self.program.states().len(), Shape, "{table:?} belongs to another program");
        parts(self.program[table], cache.width()).map(|_| cache)
    }

    /// A cache that needs no table.
    pub(super) fn plain(&self, id: KvCacheId) -> Result<&KvCache> {
        let cache = self.cache(id)?;
        ensure!(cache.encoding != CacheEncoding::Basis, Shape, "only the basis ops take a Basis cache");
        Ok(cache)
    }

    fn cache(&self, id: KvCacheId) -> Result<&KvCache> {
        ensure!(id.index() < self.program.kv_caches().len(), Shape, "{id:?} belongs to another program");
        Ok(&self.program[id])
    }
}
