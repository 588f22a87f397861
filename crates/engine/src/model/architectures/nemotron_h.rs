//! Nemotron-H and Nemotron 3, dense or MoE: a hybrid in which each layer is only one of Mamba-2, attention without a
//! position embedding, or an MLP with squared ReLU.

use weftline_kernels::Value;

use crate::model::Result;
use crate::model::blocks::attention::Attention;
use crate::model::blocks::embedding::embed_tokens;
use crate::model::blocks::mamba2::mamba2;
use crate::model::blocks::mlp::squared_relu_mlp;
use crate::model::blocks::moe;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let (x, lm_head) = embed_tokens(net)?;
    let x = net.layers(x, |net, _, x| net.residual(x, "attn_norm", mixer))?;
    lm_head.apply(net, x)
}

fn mixer(net: &mut Builder, x: Value) -> Result<Value> {
    if net.has_tensor("ffn_gate_inp.weight") {
        experts(net, x)
    } else if net.has_tensor("ffn_up.weight") {
        squared_relu_mlp(net, x, "")
    } else if net.count_or_zero("attention.head_count_kv")? > 0 {
        Attention::new(net, None)?.apply(net, x)
    } else {
        mamba2(net, x)
    }
}

/// The routed experts, which may work in a narrower space (LatentMoE), plus a shared expert.
fn experts(net: &mut Builder, x: Value) -> Result<Value> {
    // Without this key, the routing weights would not be normalized.
    net.require_key("expert_weights_norm")?;
    // In a pruned model, a layer may have fewer experts than `expert_count`.
    let router_logits = net.linear(x, "ffn_gate_inp", net.shape("ffn_gate_inp.weight")?.rows)?;
    let shared = squared_relu_mlp(net, x, "_shexp")?;
    let routed = if net.has_tensor("ffn_latent_down.weight") {
        let latent_size = net.shape("ffn_latent_down.weight")?.rows;
        let latent = net.linear(x, "ffn_latent_down", latent_size)?;
        let routed = moe::squared_relu_experts(net, latent, router_logits)?;
        net.linear(routed, "ffn_latent_up", net.hidden_size)?
    } else {
        moe::squared_relu_experts(net, x, router_logits)?
    };
    net.add(routed, shared)
}
