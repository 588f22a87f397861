//! Multi-head latent attention (MLA), from DeepSeek-V2.
//!
//! A head's key and value are linear in one *latent* that all heads share. So the key's matrix is applied to the query
//! and the value's matrix to the attention's output (weight absorption), and the KV cache holds only the latent. RoPE
//! cannot pass through those matrices, so each query and each latent has a further part that is rotated. That part
//! comes first here, where a partial RoPE finds it.

use weftline_kernels::{MAX_EXPERTS, MAX_HEAD_SIZE, MAX_LATENT_SIZE, Op, Value};

use super::attention::Attention;
use super::rope::{Rope, rotary_dim};
use crate::model::builder::{Builder, Projection};
use crate::model::{CacheType, ModelError, Result};

/// The latent attention of every layer of a model.
#[derive(Clone, Copy)]
pub struct LatentAttention {
    /// The attention over the latents, which has one KV head.
    inner: Attention,
    /// The part of a query head that RoPE rotates (`qk_rope_head_dim`).
    rope_dim: u32,
    /// The rest of a query head (`qk_nope_head_dim`).
    nope_dim: u32,
    value_dim: u32,
    /// The width of the latent (`kv_lora_rank`).
    rank: u32,
    /// The route that [`route_to_every_head`] makes.
    head_route: Value,
}

impl LatentAttention {
    /// Reads the sizes from the metadata. `x` is any value with a row for each token.
    pub fn new(net: &mut Builder, x: Value) -> Result<Self> {
        if net.has_tensor("blk.0.attn_kv_b.weight") && !net.has_tensor("blk.0.attn_k_b.weight") {
            let feature = "`attn_kv_b` in place of `attn_k_b` and `attn_v_b`, which newer conversions have";
            return Err(ModelError::Unsupported(feature.into()));
        }
        if net.options.cache == CacheType::Basis {
            return Err(ModelError::Options("the `basis` KV cache cannot hold latent attention".into()));
        }
        let num_heads = net.integer_in("attention.head_count", None, 1..=MAX_EXPERTS)?;
        let query_dim = net.integer_in("attention.key_length_mla", None, 3..=MAX_HEAD_SIZE)?;
        let value_dim = net.integer_in("attention.value_length_mla", None, 1..=MAX_HEAD_SIZE)?;
        net.require_key("rope.dimension_count")?;
        let rope_dim = rotary_dim(net, "rope.dimension_count", query_dim - 1)?;
        let rank = net.integer_in("attention.kv_lora_rank", None, 1..=MAX_LATENT_SIZE - rope_dim)?;
        let inner = Attention {
            rope: Some(Rope::latent(net, rope_dim)?),
            scaling: net.optional_positive("attention.scale")?.or(Some((query_dim as f32).sqrt().recip())),
            is_latent: true,
            ..Attention::with_heads(net, num_heads, 1, rope_dim + rank)
        };
        let head_route = route_to_every_head(net, x, num_heads)?;
        Ok(Self { inner, rope_dim, nope_dim: query_dim - rope_dim, value_dim, rank, head_route })
    }

    /// Self-attention on `x`, with a KV cache that belongs to this layer alone.
    pub fn apply(&self, net: &mut Builder, x: Value) -> Result<Value> {
        let heads = self.inner.num_heads;
        let (query_input, query_proj) = if net.has_tensor("attn_q_a.weight") {
            (net.linear(x, "attn_q_a", net.length("attention.q_lora_rank")?)?, "attn_q_b")
        } else {
            (x, "attn_q")
        };
        let [latent_proj, rope_key_proj] = Projection::fused("attn_kv_a_mqa", [self.rank, self.rope_dim]);
        let latent = net.project(x, &latent_proj)?;
        let rope_key = net.project(x, &rope_key_proj)?;

        let queries = self.absorbed_queries(net, query_input, query_proj)?;
        let latent = net.rms_norm(latent, "attn_kv_a_norm")?;
        let keys = net.push(Op::Concat { a: rope_key, b: latent })?;

        let cache = self.inner.new_kv_cache(net)?;
        let queries = cache.prepare_queries(net, queries, None)?;
        let keys = cache.prepare_keys(net, keys)?;
        cache.write(net, keys, keys)?;
        let attended = cache.attend(net, queries, self.inner.softmax())?;

        let latents =
            net.push(Op::SliceHeads { x: attended, heads, start: self.rope_dim, width: self.rank })?;
        let attn_output = self.matmul_by_head(net, latents, "attn_v_b", self.value_dim)?;
        net.linear(attn_output, "attn_output", net.hidden_size)
    }

    /// The queries that score a cached latent, from the input of the projection `name`.
    fn absorbed_queries(&self, net: &mut Builder, mut x: Value, name: &str) -> Result<Value> {
        let heads = self.inner.num_heads;
        if net.has_tensor("attn_q_a.weight") {
            x = net.rms_norm(x, "attn_q_a_norm")?;
        }
        let [nope_proj, rope_proj] = Projection::interleaved(name, heads, [self.nope_dim, self.rope_dim]);
        let nope = net.project(x, &nope_proj)?;
        let rope = net.project(x, &rope_proj)?;
        let absorbed = self.matmul_by_head(net, nope, "attn_k_b", self.rank)?;
        net.push(Op::ConcatHeads { a: rope, b: absorbed, heads })
    }

    /// Multiplies each head of `x` by its own matrix of `rows` rows, from the tensor `name`.
    fn matmul_by_head(&self, net: &mut Builder, x: Value, name: &str, rows: u32) -> Result<Value> {
        let heads = self.inner.num_heads;
        let weight = net.matrix(&Projection::whole(name, (heads * rows).into()), net.width(x) / heads)?;
        net.push(Op::ExpertMatMul { x, weight, route: self.head_route })
    }
}

/// A route that chooses all of `heads` experts in order, with which an expert matmul has a matrix for each head.
fn route_to_every_head(net: &mut Builder, x: Value, heads: u32) -> Result<Value> {
    // A sigmoid lies between 0 and 1, so these biases alone decide the order.
    let biases = (0..heads).map(|head| -2.0 * head as f32).collect();
    let bias = net.computed("head_order", biases, None)?;
    let logits = net.push(Op::Slice { x, start: 0, width: heads })?;
    net.push(Op::SigmoidRoute { logits, count: heads, bias: Some(bias) })
}
