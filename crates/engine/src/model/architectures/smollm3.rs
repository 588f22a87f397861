//! SmolLM3: Llama in which every fourth layer has no RoPE.

use weftline_kernels::Pairing;

use crate::model::Result;
use crate::model::blocks::attention::Attention;
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::{Rope, RopeDefaults};
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let rope = Rope::with_defaults(net, Pairing::Adjacent, RopeDefaults::with_base(2e6))?;
    let (x, head) = embed(net)?;
    let x = net.layers(x, |net, layer, x| {
        let turns = net.entry("attention.rope_pattern")?.unwrap_or(layer % 4 != 3);
        let attention = Attention::new(net, turns.then_some(rope))?;
        let x = net.residual(x, "attn_norm", |net, x| attention.apply(net, x))?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    head.apply(net, x)
}
