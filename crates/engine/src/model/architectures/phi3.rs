//! Phi-3 and Phi-4: Llama with fused projections, and RoPE that may turn only part of a head.

use weftline_kernels::Pairing;

use crate::model::Result;
use crate::model::blocks::attention::{Attention, window};
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::Rope;
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let rope = Rope::new(net, Pairing::Halves)?;
    let (x, head) = embed(net)?;
    let x = net.layers(x, |net, _, x| {
        let attention = Attention { window: window(net)?, ..Attention::new(net, rope)? };
        let x = net.residual(x, "attn_norm", |net, x| attention.apply(net, x))?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    head.apply(net, x)
}
