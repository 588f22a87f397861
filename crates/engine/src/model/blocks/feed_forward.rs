//! Gated feed-forward networks, dense and routed. Their inner widths are those of their tensors.

use weftline_kernels::{Activation, Op, Value};

use crate::model::Result;
use crate::model::builder::{Builder, Part};

/// Experts if the model has any, else the dense network; either with the SiLU gate.
pub fn swiglu(net: &mut Builder, x: Value) -> Result<Value> {
    if net.count_or_zero("expert_count")? == 0 {
        return dense(net, x, "", Activation::Silu);
    }
    let logits = router(net, x)?;
    experts(net, x, logits, Activation::Silu)
}

/// `down(activation(gate(x)) * up(x))`, from the tensors whose names end in `suffix`.
pub fn dense(net: &mut Builder, x: Value, suffix: &str, activation: Activation) -> Result<Value> {
    let [gate, up, down] = ["ffn_gate", "ffn_up", "ffn_down"].map(|name| format!("{name}{suffix}"));
    let (width, _) = net.shape(&format!("{down}.weight"))?;
    // Phi-3 keeps the gate in the first half of `ffn_up`.
    let [gate, up] =
        if net.shape(&format!("{up}.weight"))?.1 == 2 * width && !net.has(&format!("{gate}.weight")) {
            Part::fused(&up, [width; 2])
        } else {
            [gate, up].map(|name| Part::whole(&name, width.into()))
        };
    let gate = net.project(x, &gate)?;
    let up = net.project(x, &up)?;
    let inner = net.gate(activation, gate, up)?;
    net.linear(inner, &down, net.hidden)
}

/// A logit for each expert.
pub fn router(net: &mut Builder, x: Value) -> Result<Value> {
    net.linear(x, "ffn_gate_inp", net.count("expert_count")?)
}

/// The experts with the highest `logits`, each a dense network, weighted by the softmax of those logits.
pub fn experts(net: &mut Builder, x: Value, logits: Value, activation: Activation) -> Result<Value> {
    let experts = net.width(logits);
    let route = net.push(Op::Route { logits, count: net.within("expert_used_count", None, 1..=experts)? })?;
    let product = |net: &mut Builder, x, part: &Part, columns| {
        let weight = net.matrix(part, columns)?;
        net.push(Op::ExpertMatMul { x, weight, route })
    };
    let for_each_expert = |name, rows: u32| Part::whole(name, u64::from(rows) * u64::from(experts));

    let hidden = net.hidden;
    let (width, _) = net.shape("ffn_down_exps.weight")?;
    let [gate, up] = if net.has("ffn_gate_up_exps.weight") {
        for_each_expert("ffn_gate_up_exps", 2 * width).alternating(width)
    } else {
        ["ffn_gate_exps", "ffn_up_exps"].map(|name| for_each_expert(name, width))
    };
    let gate = product(net, x, &gate, hidden)?;
    let up = product(net, x, &up, hidden)?;
    let inner = net.gate(activation, gate, up)?;
    let results = product(net, inner, &for_each_expert("ffn_down_exps", hidden), width)?;
    let scales =
        net.has("ffn_down_exps.scale").then(|| net.vector("ffn_down_exps.scale", experts)).transpose()?;
    net.push(Op::ExpertSum { x: results, route, scales })
}
