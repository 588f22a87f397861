//! Gemma 3: a norm on both sides of each branch, and five windowed layers to each global one.

use weftline_gguf::Value;
use weftline_kernels::{Activation, Pairing};

use crate::model::Result;
use crate::model::blocks::attention::{Attention, window};
use crate::model::blocks::feed_forward::dense;
use crate::model::blocks::rope::{Rope, RopeDefaults};
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let ropes = [
        Rope::with_defaults(net, Pairing::Halves, rope_defaults(net))?,
        Rope::windowed(net, Pairing::Halves)?,
    ];
    let (x, mut head) = embed(net)?;
    // The version of Ollama's converter that wrote this key also wrote Gemma 2's soft cap, which Gemma 3 lacks.
    if net.has_key("rope.global.freq_base") {
        head.soft_cap = None;
    }
    let x = net.scale(x, (net.hidden as f32).sqrt())?;
    let x = net.layers(x, |net, layer, x| {
        let windowed = is_windowed(net, layer)?;
        let mut attention = Attention { qk_norm: true, ..Attention::new(net, ropes[usize::from(windowed)])? };
        attention.window = window(net)?.filter(|_| windowed);
        // The 27B model scales its scores by another width than its heads', and no key says so.
        if net.layer_count == 62 && attention.scale.is_none() {
            attention.scale = Some((net.hidden as f32 / attention.heads as f32).sqrt().recip());
        }
        let x = net.residual(x, "attn_norm", |net, x| {
            let update = attention.apply(net, x)?;
            net.norm(update, "post_attention_norm")
        })?;
        net.residual(x, "ffn_norm", |net, x| {
            let update = dense(net, x, "", Activation::Gelu)?;
            net.norm(update, "post_ffw_norm")
        })
    })?;
    head.apply(net, x)
}

/// The models with a context of 128K scale RoPE linearly by 8. Ollama's files leave that out. They are
/// known by having their own names for the RoPE bases, or no base at all.
fn rope_defaults(net: &Builder) -> RopeDefaults {
    let is_ollamas = net.has_key("rope.local.freq_base") || !net.has_key("rope.freq_base");
    let linear_factor = if is_ollamas && net.context_length >= 131_072 { 8.0 } else { 1.0 };
    RopeDefaults { linear_factor, ..RopeDefaults::with_base(1e6) }
}

/// The pattern is a flag for each layer, or a period whose last layer is global.
pub fn is_windowed(net: &Builder, layer: u32) -> Result<bool> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    if net.get::<u32>("attention.sliding_window")?.unwrap_or(0) == 0 {
        return Ok(false);
    }
    match net.get::<&Value>(PATTERN)? {
        Some(Value::Array(_)) => Ok(net.entry(PATTERN)? == Some(true)),
        _ => Ok(!(layer + 1).is_multiple_of(net.count_or(PATTERN, 6)?)),
    }
}
