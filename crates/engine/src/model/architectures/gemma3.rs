//! Gemma 3: a norm on both sides of each branch, and five windowed layers to each global one.

use weftline_gguf::Value;
use weftline_kernels::{Activation, Pairing};

use crate::model::Result;
use crate::model::blocks::attention::{Attention, window};
use crate::model::blocks::feed_forward::dense;
use crate::model::blocks::rope::Rope;
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let ropes = [Rope::new(net, Pairing::Halves)?, Rope::windowed(net, Pairing::Halves)?];
    let (x, head) = embed(net)?;
    let x = net.scale(x, (net.hidden as f32).sqrt())?;
    let x = net.layers(x, |net, layer, x| {
        let windowed = is_windowed(net, layer)?;
        let mut attention = Attention { qk_norm: true, ..Attention::new(net, ropes[usize::from(windowed)])? };
        attention.window = window(net)?.filter(|_| windowed);
        // The 27B model scales its scores by another width than its heads', and no key says so.
        if net.layer_count == 62 {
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
