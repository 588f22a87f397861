//! Granite: Llama with multipliers on the embedding, the attention scores, each residual branch and the
//! logits.

use weftline_kernels::Pairing;

use crate::model::Result;
use crate::model::blocks::attention::Attention;
use crate::model::blocks::embedding::embed_tokens;
use crate::model::blocks::mlp::swiglu;
use crate::model::blocks::rope::Rope;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    // `transformers` and llama.cpp have different defaults for this key.
    net.require_key("attention.scale")?;
    // Despite its name, this key says whether the model has RoPE at all.
    let use_rope = net.get("rope.scaling.finetuned")?.unwrap_or(true);
    let rope = if use_rope { Some(Rope::new(net, Pairing::Adjacent)?) } else { None };
    let residual_multiplier = net.optional_positive("residual_scale")?.unwrap_or(1.0);

    let (x, mut lm_head) = embed_tokens(net)?;
    let x = net.scale(x, net.optional_positive("embedding_scale")?.unwrap_or(1.0))?;
    let x = net.layers(x, |net, _, x| {
        let attention = Attention::new(net, rope)?;
        let x = net.residual(x, "attn_norm", |net, x| {
            let update = attention.apply(net, x)?;
            net.scale(update, residual_multiplier)
        })?;
        net.residual(x, "ffn_norm", |net, x| {
            let update = swiglu(net, x)?;
            net.scale(update, residual_multiplier)
        })
    })?;
    lm_head.scale = net.positive("logit_scale", None)?.recip();
    lm_head.apply(net, x)
}
