//! Qwen3, dense or with experts: Llama with a norm on each head of the queries and keys.

use weftline_kernels::Pairing;

use crate::model::Result;
use crate::model::blocks::attention::{Attention, window};
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::{Rope, RopeDefaults};
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let rope = Rope::with_defaults(net, Pairing::Halves, RopeDefaults::QWEN)?;
    let (x, head) = embed(net)?;
    let x = net.layers(x, |net, _, x| {
        let attention = Attention { qk_norm: true, window: window(net)?, ..Attention::new(net, rope)? };
        let x = net.residual(x, "attn_norm", |net, x| attention.apply(net, x))?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    head.apply(net, x)
}
