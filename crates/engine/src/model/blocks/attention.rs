//! Grouped-query attention, with the options by which the families differ.

use weftline_kernels::{Activation, MAX_HEAD_SIZE, Op, PositionScale, Value};

use super::cache::{Cache, Queries};
use super::rope::Rope;
use crate::model::builder::{Builder, Part};
use crate::model::{CacheType, ModelError, Result};

/// One layer's attention. Start from [`Attention::new`] and change what differs.
#[derive(Clone, Copy)]
pub struct Attention {
    pub heads: u32,
    pub kv_heads: u32,
    pub head_size: u32,
    pub rope: Option<Rope>,
    /// Multiplies the scores. By default `1 / √head_size`.
    pub scale: Option<f32>,
    pub window: Option<u32>,
    /// Whether each head of the queries and keys is normed before it turns.
    pub qk_norm: bool,
    /// Whether each head of the values is normed, with no weight. Such a layer may lack `attn_v`, and
    /// then takes its values from the keys' projection.
    pub value_norm: bool,
    /// Whether `attn_q` gives each head a gate for its output, after its query.
    pub gated: bool,
    /// Grows the queries with their position.
    pub query_scale: Option<PositionScale>,
    /// Whether a row sees nothing after itself.
    pub causal: bool,
    pub cache_type: CacheType,
}

/// The width of a head, by the keys that end in `suffix` if there are any.
pub fn head_size(net: &Builder, suffix: &str) -> Result<u32> {
    let usual = match (suffix, net.get::<u32>("attention.key_length")?) {
        ("", Some(size)) => size,
        ("", None) => net.hidden / net.count("attention.head_count")?,
        _ => head_size(net, "")?,
    };
    let size = net.within(&format!("attention.key_length{suffix}"), Some(usual), 8..=MAX_HEAD_SIZE)?;
    match net.get::<u32>(&format!("attention.value_length{suffix}"))? {
        Some(other) if other != size => {
            Err(ModelError::Unsupported(format!("keys of {size} with values of {other} in its attention")))
        }
        _ => Ok(size),
    }
}

/// The sliding window, if the model has one that the context can outgrow.
pub fn window(net: &Builder) -> Result<Option<u32>> {
    let longest = net.context().max(net.context_length);
    Ok(net.get("attention.sliding_window")?.filter(|window| (1..longest).contains(window)))
}

impl Attention {
    /// Plain causal attention, with this layer's head counts and the scale that the metadata gives.
    pub fn new(net: &Builder, rope: impl Into<Option<Rope>>) -> Result<Self> {
        let heads = net.count("attention.head_count")?;
        let kv_heads = net.count_or("attention.head_count_kv", heads)?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(net.bad_key("attention.head_count_kv", kv_heads, format!("a divisor of {heads}")));
        }
        Ok(Self {
            heads,
            kv_heads,
            head_size: head_size(net, "")?,
            rope: rope.into(),
            scale: net.setting("attention.scale")?,
            window: None,
            qk_norm: false,
            value_norm: false,
            gated: false,
            query_scale: None,
            causal: true,
            cache_type: net.options.cache,
        })
    }

    pub fn apply(&self, net: &mut Builder, x: Value) -> Result<Value> {
        let cache = self.cache(net)?;
        self.write_and_read(net, x, cache)
    }

    pub fn cache(&self, net: &mut Builder) -> Result<Cache> {
        Cache::new(net, self)
    }

    /// Adds this layer's keys and values to `cache`, and attends over it.
    pub fn write_and_read(&self, net: &mut Builder, x: Value, cache: Cache) -> Result<Value> {
        let (queries, gate) = self.project_queries(net, x)?;
        let entry = self.project_entry(net, x)?;
        let queries = self.place_queries(net, queries, cache)?;
        self.write(net, entry, cache)?;
        self.attend(net, queries, gate, cache)
    }

    /// Attends over a cache that an earlier layer filled.
    pub fn read(&self, net: &mut Builder, x: Value, cache: Cache) -> Result<Value> {
        let (queries, gate) = self.project_queries(net, x)?;
        let queries = self.place_queries(net, queries, cache)?;
        self.attend(net, queries, gate, cache)
    }

    /// The keys and the values of `x`, as [`write`](Self::write) takes them.
    pub fn project_entry(&self, net: &mut Builder, x: Value) -> Result<(Value, Value)> {
        let [_, key_part, value_part] = self.parts(net);
        let keys = net.project(x, &key_part)?;
        let from_keys = self.value_norm && !net.has("attn_v.weight") && !net.has("attn_qkv.weight");
        Ok((keys, if from_keys { keys } else { net.project(x, &value_part)? }))
    }

    pub fn write(&self, net: &mut Builder, (keys, mut values): (Value, Value), cache: Cache) -> Result<()> {
        let keys = self.norm(net, keys, "attn_k_norm")?;
        let keys = cache.keys(net, keys)?;
        if self.value_norm {
            values = net.push(Op::Norm { x: values, weight: None, size: self.head_size, eps: net.eps })?;
        }
        cache.write(net, keys, values)
    }

    fn parts(&self, net: &Builder) -> [Part; 3] {
        let queries = self.heads * self.head_size * if self.gated { 2 } else { 1 };
        let keys = self.kv_heads * self.head_size;
        net.parts("attn_qkv", [("attn_q", queries), ("attn_k", keys), ("attn_v", keys)])
    }

    fn project_queries(&self, net: &mut Builder, x: Value) -> Result<(Value, Option<Value>)> {
        let [part, ..] = self.parts(net);
        if !self.gated {
            return Ok((net.project(x, &part)?, None));
        }
        let [queries, gate] = part.alternating(self.head_size);
        Ok((net.project(x, &queries)?, Some(net.project(x, &gate)?)))
    }

    fn place_queries(&self, net: &mut Builder, x: Value, cache: Cache) -> Result<Queries> {
        let x = self.norm(net, x, "attn_q_norm")?;
        cache.queries(net, x, self.query_scale)
    }

    fn norm(&self, net: &mut Builder, x: Value, name: &str) -> Result<Value> {
        if self.qk_norm { net.head_norm(x, name, self.head_size) } else { Ok(x) }
    }

    fn attend(
        &self,
        net: &mut Builder,
        queries: Queries,
        gate: Option<Value>,
        cache: Cache,
    ) -> Result<Value> {
        let scale = self.scale.unwrap_or((self.head_size as f32).sqrt().recip());
        let mut mixed = cache.attend(net, queries, scale, self.causal)?;
        if let Some(gate) = gate {
            mixed = net.gate(Activation::Sigmoid, gate, mixed)?;
        }
        net.linear(mixed, "attn_output", net.hidden)
    }
}
