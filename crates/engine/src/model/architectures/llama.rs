//! Llama 2 and 3, Mistral, MiniCPM5 and SmolLM2; with experts, Mixtral.

use weftline_kernels::Pairing;

use crate::model::Result;
use crate::model::blocks::attention::{Attention, window};
use crate::model::blocks::feed_forward::swiglu;
use crate::model::blocks::rope::{Rope, RopeDefaults};
use crate::model::blocks::vocabulary::embed;
use crate::model::builder::Builder;

pub fn describe(net: &mut Builder) -> Result<()> {
    let is_mixtral = net.count_or_zero("expert_count")? > 0;
    let base = if is_mixtral { 1e6 } else { 1e4 };
    let rope = Rope::with_defaults(net, Pairing::Adjacent, RopeDefaults::with_base(base))?;
    let (x, head) = embed(net)?;
    let x = net.layers(x, |net, _, x| {
        let attention = Attention { window: window(net)?, ..Attention::new(net, rope)? };
        let x = net.residual(x, "attn_norm", |net, x| attention.apply(net, x))?;
        net.residual(x, "ffn_norm", swiglu)
    })?;
    head.apply(net, x)
}
