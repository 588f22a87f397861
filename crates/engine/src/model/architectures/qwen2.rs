//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values, which the blocks find by name.

use weftline_kernels::Pairing;

use crate::model::Result;
use crate::model::blocks::attention::Attention;
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::{Rope, RopeDefaults};
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let rope = Rope::with_defaults(net, Pairing::Halves, RopeDefaults::QWEN)?;
    let (x, head) = embed(net)?;
    let x = net.layers(x, |net, _, x| {
        let attention = Attention::new(net, rope)?;
        let x = net.residual(x, "attn_norm", |net, x| attention.apply(net, x))?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    head.apply(net, x)
}
