//! Granite: Llama with scales on the embedding, the scores, each branch and the logits.

use weftline_kernels::Pairing;

use crate::model::Result;
use crate::model::blocks::attention::Attention;
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::Rope;
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    // `transformers` and llama.cpp have different defaults for this key.
    net.require("attention.scale")?;
    // Despite its name, this key says whether the model has RoPE at all.
    let turns = net.get("rope.scaling.finetuned")?.unwrap_or(true);
    let rope = turns.then(|| Rope::new(net, Pairing::Adjacent)).transpose()?;
    let branch_scale = net.setting("residual_scale")?.unwrap_or(1.0);

    let (x, mut head) = embed(net)?;
    let x = net.scale(x, net.setting("embedding_scale")?.unwrap_or(1.0))?;
    let x = net.layers(x, |net, _, x| {
        let attention = Attention::new(net, rope)?;
        let x = net.residual(x, "attn_norm", |net, x| {
            let update = attention.apply(net, x)?;
            net.scale(update, branch_scale)
        })?;
        net.residual(x, "ffn_norm", |net, x| {
            let update = swiglu(net, x)?;
            net.scale(update, branch_scale)
        })
    })?;
    head.scale = net.positive("logit_scale", None)?.recip();
    head.apply(net, x)
}
