//! Ministral 3 and Devstral 2: Llama with YaRN, and with queries that are scaled up beyond the original
//! context.

use weftline_kernels::{Pairing, PositionScale};

use crate::model::Result;
use crate::model::blocks::attention::{Attention, sliding_window};
use crate::model::blocks::embedding::embed_tokens;
use crate::model::blocks::mlp::swiglu;
use crate::model::blocks::rope::{Rope, original_context};
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    net.require_key("rope.freq_base")?;
    let rope = Rope::new(net, Pairing::Adjacent)?;
    let period = original_context(net)?;
    let query_scale = net
        .optional_positive("attention.temperature_scale")?
        .map(|strength| PositionScale { strength, period });
    let (x, lm_head) = embed_tokens(net)?;
    let x = net.layers(x, |net, _, x| {
        let attention =
            Attention { query_scale, sliding_window: sliding_window(net)?, ..Attention::new(net, rope)? };
        let x = net.residual(x, "attn_norm", |net, x| attention.apply(net, x))?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    lm_head.apply(net, x)
}
