//! Ministral 3 and Devstral 2: Llama with YaRN, and queries that grow beyond the original context.

use weftline_kernels::{Pairing, PositionScale};

use crate::model::Result;
use crate::model::blocks::attention::{Attention, window};
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::{Rope, original_context};
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    net.require("rope.freq_base")?;
    let rope = Rope::new(net, Pairing::Adjacent)?;
    let period = original_context(net)?;
    let query_scale =
        net.setting("attention.temperature_scale")?.map(|strength| PositionScale { strength, period });
    let (x, head) = embed(net)?;
    let x = net.layers(x, |net, _, x| {
        let attention = Attention { query_scale, window: window(net)?, ..Attention::new(net, rope)? };
        let x = net.residual(x, "attn_norm", |net, x| attention.apply(net, x))?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    head.apply(net, x)
}
