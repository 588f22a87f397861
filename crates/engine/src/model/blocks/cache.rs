//! Where a layer keeps its keys and values, and which of them it sees. The cache types differ only here.

use weftline_kernels::{
    self as kernels, Basis, BasisAttention, BasisOp, CacheEncoding, KvCacheId, Op, Pairing, PositionScale,
    Sinks, Value,
};

use super::attention::Attention;
use super::rope::Rope;
use crate::model::builder::Builder;
use crate::model::{CacheType, Result};

/// The first tokens, on which models rest the attention that they have no use for. Losing them, or their
/// precision, costs far more than losing any others.
const SINKS: u32 = 4;
/// The latest tokens, which a tiered cache holds in f16.
const RECENT: u32 = 128;
/// The most distinct tokens that have a basis.
const BASIS_ROWS: u32 = 1024;

#[derive(Clone, Copy)]
pub struct Cache {
    store: Store,
    head_size: u32,
    rope: Option<Rope>,
    window: Option<u32>,
    /// In endless mode: the position from which every later row sees the sinks, as RoPE was trained on no
    /// greater distance.
    last_position: Option<u32>,
    /// The size of the Hadamard transform that spreads outliers before they are quantized. It is orthogonal,
    /// so it changes no score.
    mixing: Option<u32>,
}

#[derive(Clone, Copy)]
enum Store {
    Plain(KvCacheId),
    Tiered { recent: KvCacheId, older: KvCacheId },
    Basis(Basis, Value),
}

/// Queries as a cache needs them.
#[derive(Clone, Copy)]
pub struct Queries {
    usual: Value,
    for_sinks: Option<Value>,
}

impl Cache {
    pub fn new(net: &mut Builder, layer: &Attention) -> Result<Self> {
        let Attention { head_size, rope, mut window, .. } = *layer;
        let mut last_position = None;
        if net.options.endless && window.is_none_or(|window| window >= net.context()) {
            window = Some(net.context() - SINKS);
            last_position = Some(net.context() - 1);
        }
        let mut add = |window, encoding| declare(net, layer, window, encoding);
        let (store, is_mixed) = match layer.cache_type {
            CacheType::F32 => (Store::Plain(add(window, CacheEncoding::F32)?), false),
            CacheType::Q8_0 => (Store::Plain(add(window, CacheEncoding::Q8_0)?), true),
            CacheType::Q4_0 => (Store::Plain(add(window, CacheEncoding::Q4_0)?), true),
            // A windowed layer holds only recent tokens as it is.
            CacheType::Tiered if window.is_none() => {
                window = Some(RECENT);
                let recent = add(Some(RECENT + 1), CacheEncoding::F16)?;
                (Store::Tiered { recent, older: add(None, CacheEncoding::Q4_0)? }, true)
            }
            CacheType::F16 | CacheType::Tiered => (Store::Plain(add(window, CacheEncoding::F16)?), false),
            CacheType::Basis => (basis(net, layer)?, false),
        };
        let mixing = is_mixed.then_some(1 << head_size.trailing_zeros());
        Ok(Self { store, head_size, rope, window, last_position, mixing })
    }

    /// Turns queries by their position, and grows them by `scale`.
    pub fn queries(&self, net: &mut Builder, x: Value, mut scale: Option<PositionScale>) -> Result<Queries> {
        let mut x = x;
        if net.options.endless && scale.is_some() {
            // The turn follows the position for ever, but the scale must stop where the context does.
            let still = net.computed("no_turn", vec![0.0], None)?;
            let grow = kernels::Rope::new(x, self.head_size, still, Pairing::Adjacent);
            let last_position = Some(net.context() - 1);
            x = net.push(Op::Rope(kernels::Rope { position_scale: scale.take(), last_position, ..grow }))?;
        }
        let usual = self.place(net, x, scale, None)?;
        let for_sinks = match (self.store, self.last_position) {
            (Store::Tiered { .. }, _) => Some(usual),
            (_, None) => None,
            _ if self.rope.is_none() => Some(usual),
            (_, last_position) => Some(self.place(net, x, None, last_position)?),
        };
        Ok(Queries { usual, for_sinks })
    }

    /// Keys as [`write`](Self::write) needs them.
    pub fn keys(&self, net: &mut Builder, x: Value) -> Result<Value> {
        if matches!(self.store, Store::Basis(..)) { Ok(x) } else { self.place(net, x, None, None) }
    }

    pub fn write(&self, net: &mut Builder, keys: Value, values: Value) -> Result<()> {
        let values = self.mix(net, values)?;
        match self.store {
            Store::Plain(cache) => net.push(Op::CacheWrite { keys, values, cache })?,
            Store::Basis(basis, index) => {
                net.push(Op::Basis(BasisOp::Write { keys, values, index, basis }))?
            }
            Store::Tiered { recent, older } => {
                net.push(Op::CacheWrite { keys, values, cache: recent })?;
                net.push(Op::CacheAge { from: recent, to: older, lag: RECENT })?
            }
        };
        Ok(())
    }

    pub fn attend(&self, net: &mut Builder, queries: Queries, scale: f32, causal: bool) -> Result<Value> {
        let window = self.window;
        let Queries { usual: queries, for_sinks } = queries;
        let (cache, older) = match self.store {
            Store::Plain(cache) => (cache, None),
            Store::Tiered { recent, older } => (recent, Some(older)),
            Store::Basis(basis, _) => {
                let rotation = self.rope.map(|rope| rope.0);
                return net.push(Op::Basis(BasisOp::Attention(BasisAttention {
                    queries,
                    basis,
                    scale,
                    window,
                    rotation,
                })));
            }
        };
        let sinks = for_sinks.filter(|_| causal).map(|queries| Sinks { count: SINKS, queries });
        let policy = kernels::CachePolicy { window, sinks, older };
        let attention = kernels::Attention { queries, cache, scale, causal, policy };
        let mixed = net.push(Op::Attention(attention))?;
        self.mix(net, mixed)
    }

    fn place(
        &self,
        net: &mut Builder,
        mut x: Value,
        position_scale: Option<PositionScale>,
        last_position: Option<u32>,
    ) -> Result<Value> {
        if let Some(rope) = self.rope {
            x = net.push(Op::Rope(kernels::Rope {
                position_scale,
                last_position,
                ..rope.of(x, self.head_size)
            }))?;
        }
        self.mix(net, x)
    }

    fn mix(&self, net: &mut Builder, x: Value) -> Result<Value> {
        self.mixing.map_or(Ok(x), |size| net.push(Op::Hadamard { x, size }))
    }
}

/// Caches with the same window share a group.
fn declare(
    net: &mut Builder,
    layer: &Attention,
    window: Option<u32>,
    encoding: CacheEncoding,
) -> Result<KvCacheId> {
    let existing = net.program.kv_cache_groups().find(|(_, group)| group.window == window).map(|(id, _)| id);
    let group = existing.map_or_else(|| net.program.add_kv_cache_group(window), Ok)?;
    Ok(net.program.add_kv_cache(group, layer.kv_heads, layer.head_size, encoding)?)
}

fn basis(net: &mut Builder, layer: &Attention) -> Result<Store> {
    let rows = BASIS_ROWS.min(net.vocabulary);
    let index = match net.basis_index {
        Some(index) => index,
        None => {
            let state = net.state(&[rows + 1])?;
            net.push(Op::Basis(BasisOp::Index { state, rows }))?
        }
    };
    net.basis_index = Some(index);
    let table = net.state(&[rows, layer.kv_heads, layer.head_size])?;
    Ok(Store::Basis(Basis { cache: declare(net, layer, layer.window, CacheEncoding::Basis)?, table }, index))
}
