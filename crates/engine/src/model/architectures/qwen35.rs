//! Qwen3.5, dense or with experts: mostly gated delta nets, with gated attention every few layers.

use weftline_kernels::{Activation, DeltaNet, Op, Pairing, Value};

use crate::model::Result;
use crate::model::blocks::attention::Attention;
use crate::model::blocks::convolution::convolve;
use crate::model::blocks::feed_forward::{dense, experts, router};
use crate::model::blocks::rope::Rope;
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    net.require("rope.dimension_count")?;
    // For text, every section of the multimodal RoPE has the same position, which makes it the plain one.
    let rope = Rope::new(net, Pairing::Halves)?;
    let interval = net.count_or("full_attention_interval", 4)?;
    let (x, head) = embed(net)?;
    let x = net.layers(x, |net, layer, x| {
        let x = net.residual(x, "attn_norm", |net, x| {
            if net.entry("attention.recurrent_layers")?.unwrap_or((layer + 1) % interval != 0) {
                return delta_net(net, x);
            }
            Attention { qk_norm: true, gated: true, ..Attention::new(net, rope)? }.apply(net, x)
        })?;
        net.residual(x, "post_attention_norm", feed_forward)
    })?;
    head.apply(net, x)
}

fn delta_net(net: &mut Builder, x: Value) -> Result<Value> {
    let key_heads = net.count("ssm.group_count")?;
    let heads = net.count("ssm.time_step_rank")?;
    let head_size = net.count("ssm.state_size")?;
    let keys = key_heads * head_size;
    let values = heads * head_size;

    let [qkv, gate] = net.parts("attn_qkv_gate", [("attn_qkv", 2 * keys + values), ("attn_gate", values)]);
    let [beta, alpha] = net.parts("ssm_beta_alpha", [("ssm_beta", heads), ("ssm_alpha", heads)]);
    let qkv = net.project(x, &qkv)?;
    let gate = net.project(x, &gate)?;
    let beta = net.project(x, &beta)?;
    let alpha = net.project(x, &alpha)?;

    let rule = DeltaNet {
        qkv: convolve(net, qkv, "ssm_conv1d", "ssm.conv_kernel", Activation::Silu)?,
        alpha,
        beta,
        decay: net.vector("ssm_a", heads)?,
        alpha_bias: net.vector("ssm_dt.bias", heads)?,
        state: net.state(&[heads, head_size, head_size])?,
        key_heads,
        head_size,
        eps: net.eps,
    };
    let mixed = net.push(Op::DeltaNet(rule))?;
    let mixed = net.head_norm(mixed, "ssm_norm", head_size)?;
    let mixed = net.gate(Activation::Silu, gate, mixed)?;
    net.linear(mixed, "ssm_out", net.hidden)
}

/// The dense network, or routed experts beside a shared one that has a gate of its own.
fn feed_forward(net: &mut Builder, x: Value) -> Result<Value> {
    if net.count_or_zero("expert_count")? == 0 {
        return dense(net, x, "", Activation::Silu);
    }
    let logits = router(net, x)?;
    let share = net.linear(x, "ffn_gate_inp_shexp", 1)?;
    let shared = dense(net, x, "_shexp", Activation::Silu)?;
    let shared = net.gate(Activation::Sigmoid, share, shared)?;
    let routed = experts(net, x, logits, Activation::Silu)?;
    net.add(routed, shared)
}
