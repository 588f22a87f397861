//! Rotary position embedding, and the ways of stretching it to longer contexts.

use std::f64::consts::TAU;

use weftline_kernels::{Pairing, Rotation, Value};

use super::attention::head_size;
use crate::model::builder::Builder;
use crate::model::{ModelError, Result};

/// One set of frequencies, which many layers share.
#[derive(Clone, Copy)]
pub struct Rope(pub Rotation);

impl Rope {
    /// The rotation of layers that see the whole context, with whatever scaling the model names.
    pub fn new(net: &mut Builder, pairing: Pairing) -> Result<Self> {
        let width = rotated_width(net, "rope.dimension_count", head_size(net, "")?)?;
        let base = net.positive("rope.freq_base", Some(10_000.0))?;
        let mut frequencies = frequencies(base, width);
        let mut magnitude = net.positive("rope.scaling.attn_factor", Some(1.0))?;
        let factor = net.setting("rope.scaling.factor")?.or(net.setting("rope.scale_linear")?).unwrap_or(1.0);
        let scaling = net.get("rope.scaling.type")?.unwrap_or("linear");
        match scaling {
            "none" | "longrope" => {}
            "linear" => frequencies.iter_mut().for_each(|frequency| *frequency /= f64::from(factor)),
            "yarn" => magnitude *= yarn(net, &mut frequencies, base.into(), factor.into())?,
            other => return Err(ModelError::Unsupported(format!("the RoPE scaling `{other}`"))),
        }
        // Llama 3 and Gemma 4 store a divisor for each pair. Phi-3 stores one set for each kind of context.
        let has_sets = net.has("rope_factors_long.weight") || net.has("rope_factors_short.weight");
        let divisors = if has_sets || scaling == "longrope" {
            net.skip("rope_factors_");
            let long = net.context() > original_context(net)?;
            Some(if long { "rope_factors_long.weight" } else { "rope_factors_short.weight" })
        } else {
            Some("rope_freqs.weight").filter(|name| net.has(name))
        };
        let frequencies = net.computed("rope", narrow(frequencies), divisors)?;
        Ok(Self(Rotation { frequencies, pairing, magnitude }))
    }

    /// The rotation of windowed layers, which have a base of their own and are never stretched.
    pub fn windowed(net: &mut Builder, pairing: Pairing) -> Result<Self> {
        let width = rotated_width(net, "rope.dimension_count_swa", head_size(net, "_swa")?)?;
        let values = narrow(frequencies(net.positive("rope.freq_base_swa", Some(10_000.0))?, width));
        Ok(Self(Rotation { frequencies: net.computed("rope_swa", values, None)?, pairing, magnitude: 1.0 }))
    }

    /// The op that turns the heads of `x`.
    pub fn of(self, x: Value, head_size: u32) -> weftline_kernels::Rope {
        let Rotation { frequencies, pairing, magnitude } = self.0;
        weftline_kernels::Rope {
            magnitude,
            ..weftline_kernels::Rope::new(x, head_size, frequencies, pairing)
        }
    }
}

/// The context that the model was trained on before it was stretched.
pub fn original_context(net: &Builder) -> Result<u32> {
    net.within("rope.scaling.original_context_length", Some(net.context_length), 1..=u32::MAX)
}

fn rotated_width(net: &Builder, key: &str, head_size: u32) -> Result<u32> {
    match net.within(key, Some(head_size), 2..=head_size)? {
        width if width.is_multiple_of(2) => Ok(width),
        width => Err(net.bad_key(key, width, "even")),
    }
}

/// Radians per position, for each pair. Positions multiply the last bit of these, so they are rounded at
/// the same steps as in training.
pub fn frequencies(base: f32, width: u32) -> Vec<f64> {
    let period = |pair: u32| f64::from(base).powf(((2 * pair) as f32 / width as f32).into()) as f32;
    (0..width / 2).map(|pair| period(pair).recip().into()).collect()
}

fn narrow(values: Vec<f64>) -> Vec<f32> {
    values.into_iter().map(|value| value as f32).collect()
}

/// YaRN's gain on cos and sin for a context stretched by `factor`.
pub fn yarn_gain(factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * factor.max(1.0).ln()
}

/// YaRN leaves alone the pairs that turn often within the original context, slows those that turn
/// seldom by `factor`, and blends between. Returns the magnitude that goes with that.
fn yarn(net: &Builder, frequencies: &mut [f64], base: f64, factor: f64) -> Result<f32> {
    let (pairs, context) = (frequencies.len() as f64, f64::from(original_context(net)?));
    let pair_with = |turns: f32| pairs * (context / (f64::from(turns) * TAU)).ln() / base.ln();
    let first = pair_with(net.positive("rope.scaling.yarn_beta_fast", Some(32.0))?).floor().max(0.0);
    let last =
        pair_with(net.positive("rope.scaling.yarn_beta_slow", Some(1.0))?).ceil().min(2.0 * pairs - 1.0);
    for (pair, frequency) in frequencies.iter_mut().enumerate() {
        let slowed = ((pair as f64 - first) / (last - first).max(0.001)).clamp(0.0, 1.0);
        *frequency *= 1.0 - slowed + slowed / factor;
    }
    let offset = net.setting("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
    let usual = yarn_gain(factor, 1.0) / yarn_gain(factor, offset.into());
    Ok(net.setting("rope.scaling.yarn_attn_factor")?.unwrap_or(usual as f32))
}
