//! The Gated DeltaNet layer, a linear attention with a recurrent state.

use weftline_kernels::{Activation, DeltaNet, Op, Value};

use super::convolution::causal_conv1d;
use crate::model::Result;
use crate::model::builder::{Builder, Projection};

/// Applies a Gated DeltaNet layer to `x`.
///
/// If the value heads are `grouped`, those of one key head are neighbours, as in `transformers`. Otherwise the value
/// heads cycle through the key heads.
pub fn gated_delta_net(net: &mut Builder, x: Value, grouped: bool) -> Result<Value> {
    let num_k_heads = net.count("ssm.group_count")?;
    let num_v_heads = net.count("ssm.time_step_rank")?;
    let head_dim = net.count("ssm.state_size")?;
    if !num_v_heads.is_multiple_of(num_k_heads) {
        return Err(net.bad_key("ssm.time_step_rank", num_v_heads, format!("a multiple of {num_k_heads}")));
    }
    let group_size = num_v_heads / num_k_heads;
    let key_dim = num_k_heads * head_dim;
    let value_dim = num_v_heads * head_dim;

    // Qwen3-Next has tensors that hold, for one key head after another, that head's part of several projections.
    let group_dim = group_size * head_dim;
    let [q, k, v, gate] =
        Projection::interleaved("ssm_in", num_k_heads, [head_dim, head_dim, group_dim, group_dim]);
    let [qkv, gate] = net.stored_form(
        [q.followed_by(k).followed_by(v), gate],
        net.projections("attn_qkv_gate", [("attn_qkv", 2 * key_dim + value_dim), ("attn_gate", value_dim)]),
    );
    let [beta, alpha] = if net.has_tensor("ssm_ba.weight") {
        Projection::interleaved("ssm_ba", num_k_heads, [group_size; 2])
    } else {
        net.projections("ssm_beta_alpha", [("ssm_beta", num_v_heads), ("ssm_alpha", num_v_heads)])
    };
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
        key_head_repeats: if grouped { group_size } else { 1 },
        head_size: head_dim,
        eps: net.rms_norm_eps,
    };
    let output = net.push(Op::DeltaNet(rule))?;
    let output = net.head_rms_norm(output, "ssm_norm", head_dim)?;
    let output = net.gate(Activation::Silu, gate, output)?;
    net.linear(output, "ssm_out", net.hidden_size)
}
