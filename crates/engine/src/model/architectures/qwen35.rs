//! Qwen3.5, dense or MoE: a hybrid of Gated DeltaNet (linear attention) layers, with gated full attention
//! every few layers.

use weftline_kernels::{Activation, DeltaNet, Op, Pairing, Value};

use crate::model::Result;
use crate::model::blocks::attention::Attention;
use crate::model::blocks::convolution::causal_conv1d;
use crate::model::blocks::embedding::embed_tokens;
use crate::model::blocks::mlp::gated_mlp;
use crate::model::blocks::moe;
use crate::model::blocks::rope::Rope;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    net.require_key("rope.dimension_count")?;
    // For text, every section of the multimodal RoPE (M-RoPE) has the same position, so it equals plain RoPE.
    let rope = Rope::new(net, Pairing::Halves)?;
    let full_attention_interval = net.count_or("full_attention_interval", 4)?;
    let (x, lm_head) = embed_tokens(net)?;
    let x = net.layers(x, |net, layer, x| {
        let x = net.residual(x, "attn_norm", |net, x| {
            let is_linear_by_default = (layer + 1) % full_attention_interval != 0;
            if net.layer_value("attention.recurrent_layers")?.unwrap_or(is_linear_by_default) {
                return gated_delta_net(net, x);
            }
            Attention { qk_norm: true, output_gate: true, ..Attention::new(net, rope)? }.apply(net, x)
        })?;
        net.residual(x, "post_attention_norm", mlp)
    })?;
    lm_head.apply(net, x)
}

fn gated_delta_net(net: &mut Builder, x: Value) -> Result<Value> {
    let num_k_heads = net.count("ssm.group_count")?;
    let num_v_heads = net.count("ssm.time_step_rank")?;
    let head_dim = net.count("ssm.state_size")?;
    let key_dim = num_k_heads * head_dim;
    let value_dim = num_v_heads * head_dim;

    let [qkv, gate] =
        net.projections("attn_qkv_gate", [("attn_qkv", 2 * key_dim + value_dim), ("attn_gate", value_dim)]);
    let [beta, alpha] =
        net.projections("ssm_beta_alpha", [("ssm_beta", num_v_heads), ("ssm_alpha", num_v_heads)]);
    let qkv = net.project(x, &qkv)?;
    let gate = net.project(x, &gate)?;
    let beta = net.project(x, &beta)?;
    let alpha = net.project(x, &alpha)?;

    let rule = DeltaNet {
        qkv: causal_conv1d(net, qkv, "ssm_conv1d", "ssm.conv_kernel", Activation::Silu)?,
        alpha,
        beta,
        decay: net.vector("ssm_a", num_v_heads)?,
        alpha_bias: net.vector("ssm_dt.bias", num_v_heads)?,
        state: net.state(&[num_v_heads, head_dim, head_dim])?,
        key_heads: num_k_heads,
        head_size: head_dim,
        eps: net.rms_norm_eps,
    };
    let output = net.push(Op::DeltaNet(rule))?;
    let output = net.head_rms_norm(output, "ssm_norm", head_dim)?;
    let output = net.gate(Activation::Silu, gate, output)?;
    net.linear(output, "ssm_out", net.hidden_size)
}

/// The dense MLP, or else the routed experts plus a shared expert that has a gate of its own.
fn mlp(net: &mut Builder, x: Value) -> Result<Value> {
    if net.count_or_zero("expert_count")? == 0 {
        return gated_mlp(net, x, "", Activation::Silu);
    }
    let router_logits = moe::router(net, x)?;
    let shared_expert_gate = net.linear(x, "ffn_gate_inp_shexp", 1)?;
    let shared = gated_mlp(net, x, "_shexp", Activation::Silu)?;
    let shared = net.gate(Activation::Sigmoid, shared_expert_gate, shared)?;
    let routed = moe::experts(net, x, router_logits, Activation::Silu)?;
    net.add(routed, shared)
}
