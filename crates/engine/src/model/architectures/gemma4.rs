//! Gemma 4: Gemma 3's block, with layers that share caches, an input of its own for each layer, and in
//! one size, experts beside the dense network.

use weftline_kernels::{Activation, Op, Pairing, Value};

use super::gemma3::is_windowed;
use crate::model::Result;
use crate::model::blocks::attention::{Attention, head_size, window};
use crate::model::blocks::feed_forward::{dense, experts, router};
use crate::model::blocks::rope::{Rope, RopeDefaults};
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::{Builder, Part};

pub fn describe(net: &mut Builder) -> Result<()> {
    net.require("attention.sliding_window")?;
    net.require("attention.sliding_window_pattern")?;
    // Only this tensor says that global layers rotate part of a head.
    net.shape("rope_freqs.weight")?;
    // Both pairs are indexed by whether a layer is windowed.
    let ropes = [
        Rope::with_defaults(net, Pairing::Halves, RopeDefaults::with_base(1e6))?,
        Rope::windowed(net, Pairing::Halves)?,
    ];
    let mut latest_caches = [None, None];
    let sharing = net.within("attention.shared_kv_layers", Some(0), 0..=net.layer_count - 1)?;
    let input_width = net.count_or_zero("embedding_length_per_layer_input")?;

    let (x, head) = embed(net)?;
    let x = net.scale(x, (net.hidden as f32).sqrt())?;
    let inputs = (input_width > 0).then(|| layer_inputs(net, x, input_width)).transpose()?;
    let x = net.layers(x, |net, layer, x| {
        let windowed = is_windowed(net, layer)?;
        let attention = Attention {
            head_size: head_size(net, if windowed { "_swa" } else { "" })?,
            window: window(net)?.filter(|_| windowed),
            scale: net.setting("attention.scale")?.or(Some(1.0)),
            qk_norm: true,
            value_norm: true,
            ..Attention::new(net, ropes[usize::from(windowed)])?
        };
        let x = net.residual(x, "attn_norm", |net, x| {
            let latest = &mut latest_caches[usize::from(windowed)];
            let update = if layer < net.layer_count - sharing {
                let cache = *latest.insert(attention.cache(net)?);
                attention.write_and_read(net, x, cache)?
            } else {
                // The last layers read the last cache of their kind. Older files still give them weights.
                ["attn_k.", "attn_v.", "attn_k_norm."].into_iter().for_each(|unused| net.skip(unused));
                let too_many =
                    || net.bad_key("attention.shared_kv_layers", sharing, "low enough to leave a cache");
                let cache = latest.ok_or_else(too_many)?;
                attention.read(net, x, cache)?
            };
            net.norm(update, "post_attention_norm")
        })?;
        let mut x = feed_forward(net, x)?;
        if let Some(inputs) = inputs {
            let input = net.push(Op::Slice { x: inputs, start: layer * input_width, width: input_width })?;
            x = mix_in(net, x, input)?;
        }
        if net.has("layer_output_scale.weight") {
            let weight = Some(net.vector("layer_output_scale.weight", 1)?);
            x = net.push(Op::Scale { x, factor: 1.0, weight })?;
        }
        Ok(x)
    })?;
    head.apply(net, x)
}

/// Every layer's input, side by side: `(√width * table[token] + norm(project(x) / √hidden)) / √2`.
fn layer_inputs(net: &mut Builder, x: Value, width: u32) -> Result<Value> {
    let all = width * net.layer_count;
    let table = net.matrix(&Part::whole("per_layer_token_embd", net.vocabulary.into()), all)?;
    let embedded = net.push(Op::Embed { table })?;
    let embedded = net.scale(embedded, (width as f32 / 2.0).sqrt())?;
    let projected = net.linear(x, "per_layer_model_proj", all)?;
    // Dividing a norm's input by √hidden is the same as multiplying its epsilon by hidden.
    let weight = Some(net.scaled_vector("per_layer_proj_norm.weight", width, 0.5_f32.sqrt())?);
    let projected =
        net.push(Op::Norm { x: projected, weight, size: width, eps: net.eps * net.hidden as f32 })?;
    net.add(embedded, projected)
}

/// `x + norm(project(gelu(gate(x)) * input))`.
fn mix_in(net: &mut Builder, x: Value, input: Value) -> Result<Value> {
    let gate = net.linear(x, "inp_gate", net.width(input))?;
    let update = net.gate(Activation::Gelu, gate, input)?;
    let update = net.linear(update, "proj", net.hidden)?;
    let update = net.norm(update, "post_norm")?;
    net.add(x, update)
}

fn feed_forward(net: &mut Builder, x: Value) -> Result<Value> {
    net.residual(x, "ffn_norm", |net, normed| {
        let mut update = dense(net, normed, "", Activation::Gelu)?;
        if net.has("ffn_gate_inp.weight") {
            let dense = net.norm(update, "post_ffw_norm_1")?;
            let routed = routed(net, x)?;
            update = net.add(dense, routed)?;
        }
        net.norm(update, "post_ffw_norm")
    })
}

/// The router and the experts each norm the residual stream in their own way.
fn routed(net: &mut Builder, x: Value) -> Result<Value> {
    let size = net.hidden;
    let weight = Some(net.scaled_vector("ffn_gate_inp.scale", size, (size as f32).sqrt().recip())?);
    let for_router = net.push(Op::Norm { x, weight, size, eps: net.eps })?;
    let logits = router(net, for_router)?;
    let for_experts = net.norm(x, "pre_ffw_norm_2")?;
    let update = experts(net, for_experts, logits, Activation::Gelu)?;
    net.norm(update, "post_ffw_norm_2")
}
