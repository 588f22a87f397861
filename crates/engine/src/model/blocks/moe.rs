//! Mixture of experts (MoE): top-k routing, and a gated MLP for each expert.

use weftline_kernels::{Activation, Op, Value};

use crate::model::Result;
use crate::model::builder::{Builder, Projection};

/// The MoE router, which gives each token a logit for each expert.
pub fn router(net: &mut Builder, x: Value) -> Result<Value> {
    net.linear(x, "ffn_gate_inp", net.count("expert_count")?)
}

/// Routes each token to the experts with the highest `router_logits`, and sums those experts' outputs, weighted
/// by the softmax of their logits.
pub fn experts(net: &mut Builder, x: Value, router_logits: Value, activation: Activation) -> Result<Value> {
    let num_experts = net.width(router_logits);
    let top_k = net.integer_in("expert_used_count", None, 1..=num_experts)?;
    let route = net.push(Op::Route { logits: router_logits, count: top_k })?;

    // One tensor holds the same matrix of every expert, one after another.
    let stacked = |name, rows: u32| Projection::whole(name, u64::from(rows) * u64::from(num_experts));
    let hidden_size = net.hidden_size;
    let intermediate_size = net.shape("ffn_down_exps.weight")?.columns;
    let [gate_proj, up_proj] = if net.has_tensor("ffn_gate_up_exps.weight") {
        stacked("ffn_gate_up_exps", 2 * intermediate_size).deinterleave(intermediate_size)
    } else {
        [stacked("ffn_gate_exps", intermediate_size), stacked("ffn_up_exps", intermediate_size)]
    };
    let down_proj = stacked("ffn_down_exps", hidden_size);

    let expert_matmul = |net: &mut Builder, x, projection: &Projection, columns| {
        let weight = net.matrix(projection, columns)?;
        net.push(Op::ExpertMatMul { x, weight, route })
    };
    let gate = expert_matmul(net, x, &gate_proj, hidden_size)?;
    let up = expert_matmul(net, x, &up_proj, hidden_size)?;
    let intermediate = net.gate(activation, gate, up)?;
    let outputs = expert_matmul(net, intermediate, &down_proj, intermediate_size)?;

    let mut scales = None;
    if net.has_tensor("ffn_down_exps.scale") {
        scales = Some(net.vector("ffn_down_exps.scale", num_experts)?);
    }
    net.push(Op::ExpertSum { x: outputs, route, scales })
}
