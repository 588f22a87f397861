//! LFM2: gated short convolutions, with attention in the layers that have key/value heads.

use weftline_kernels::{Activation, Pairing, Value};

use crate::model::Result;
use crate::model::blocks::attention::{Attention, window};
use crate::model::blocks::convolution::convolve;
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::{Rope, RopeDefaults};
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::{Builder, Part};

pub fn describe(net: &mut Builder) -> Result<()> {
    let rope = Rope::with_defaults(net, Pairing::Halves, RopeDefaults::with_base(1e6))?;
    let (x, mut head) = embed(net)?;
    let x = net.layers(x, |net, _, x| {
        let x = net.residual(x, "attn_norm", |net, x| {
            if net.entry::<u32>("attention.head_count_kv")? == Some(0) {
                return short_convolution(net, x);
            }
            Attention { qk_norm: true, window: window(net)?, ..Attention::new(net, rope)? }.apply(net, x)
        })?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    head.norm = "token_embd_norm";
    head.apply(net, x)
}

/// `out(c * conv(b * x))`, where one projection gives `b`, `c` and `x`.
fn short_convolution(net: &mut Builder, input: Value) -> Result<Value> {
    let [b, c, x] = Part::fused("shortconv.in_proj", [net.hidden; 3]);
    let b = net.project(input, &b)?;
    let x = net.project(input, &x)?;
    let c = net.project(input, &c)?;
    let x = net.gate(Activation::Identity, b, x)?;
    let x = convolve(net, x, "shortconv.conv", "shortconv.l_cache", Activation::Identity)?;
    let x = net.gate(Activation::Identity, c, x)?;
    net.linear(x, "shortconv.out_proj", net.hidden)
}
