//! DeepSeek-V3's architecture as GLM-4.7-Flash uses it: multi-head latent attention (MLA), and an MoE with routing by
//! sigmoids and a shared expert.

use weftline_kernels::{Activation, Op, Value};

use crate::model::Result;
use crate::model::blocks::embedding::embed_tokens;
use crate::model::blocks::latent_attention::LatentAttention;
use crate::model::blocks::mlp::gated_mlp;
use crate::model::blocks::moe;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let (x, lm_head) = embed_tokens(net)?;
    let attention = LatentAttention::new(net, x)?;
    let x = net.layers(x, |net, _, x| {
        let x = net.residual(x, "attn_norm", |net, x| attention.apply(net, x))?;
        net.residual(x, "ffn_norm", mlp)
    })?;
    lm_head.apply(net, x)
}

fn mlp(net: &mut Builder, x: Value) -> Result<Value> {
    let activation = Activation::Silu;
    if !net.has_tensor("ffn_gate_inp.weight") {
        return gated_mlp(net, x, "", activation);
    }
    // Without this key, the routing weights would not be normalized.
    net.require_key("expert_weights_norm")?;
    // The first files of GLM-4.7-Flash lack this key. So do those of DeepSeek-V2, which routes by softmax and no bias.
    if !net.has_tensor("exp_probs_b.bias") {
        net.require_key("expert_gating_func")?;
    }
    let router_logits = moe::router(net, x)?;
    let shared = gated_mlp(net, x, "_shexp", activation)?;
    let routing = moe::Routing::by_sigmoids(net, router_logits)?;
    let routed = moe::gated_experts(net, x, routing, |gate, x| Op::Gate { gate, x, activation })?;
    net.add(routed, shared)
}
