//! Rotary position embedding, and the ways of stretching it to longer contexts.

use weftline_kernels::{Pairing, RopeParams, Value, WeightId};

use super::attention::head_size;
use super::yarn::Yarn;
use crate::model::builder::Builder;
use crate::model::long_rope::LongRopeFactors;
use crate::model::{ModelError, Result};

/// One set of frequencies, which many layers share.
#[derive(Clone, Copy)]
pub struct Rope(pub RopeParams);

/// What a family's RoPE is where a file does not say.
#[derive(Clone, Copy)]
pub struct RopeDefaults {
    /// The base of the frequencies (`rope_theta`).
    pub base: f32,
    /// The factor of linear scaling, for a file that names no scaling at all.
    pub linear_factor: f32,
    /// The original context of every model of the family that uses YaRN, if they share one.
    pub yarn_context: Option<u32>,
}

impl RopeDefaults {
    /// The defaults of Llama, which most families share.
    pub const LLAMA: Self = Self::with_base(10_000.0);
    /// Qwen2 and Qwen3 are stretched from 32,768 tokens, which Ollama's files of them do not say.
    pub const QWEN: Self = Self { yarn_context: Some(32_768), ..Self::LLAMA };

    pub const fn with_base(base: f32) -> Self {
        Self { base, linear_factor: 1.0, yarn_context: None }
    }
}

impl Rope {
    /// The rotation of layers that see the whole context, with whatever scaling the model names.
    pub fn new(net: &mut Builder, pairing: Pairing) -> Result<Self> {
        Self::with_defaults(net, pairing, RopeDefaults::LLAMA)
    }

    /// [`Rope::new`] for a family whose defaults are not Llama's.
    pub fn with_defaults(net: &mut Builder, pairing: Pairing, defaults: RopeDefaults) -> Result<Self> {
        let width = rotated_width(net, "rope.dimension_count", head_size(net, "")?)?;
        let base = net.positive("rope.freq_base", Some(defaults.base))?;
        let mut frequencies = frequencies(base, width);
        let factor = net.setting("rope.scaling.factor")?.or(net.setting("rope.scale_linear")?);
        let scaling = net.get("rope.scaling.type")?.unwrap_or("linear");
        let has_two_sets = net.has("rope_factors_long.weight") || net.has("rope_factors_short.weight");
        let is_long_rope = has_two_sets || scaling == "longrope";
        let usual_magnitude = if is_long_rope { long_rope_magnitude(net)? } else { 1.0 };
        let mut magnitude = net.positive("rope.scaling.attn_factor", Some(usual_magnitude))?;
        match scaling {
            "none" | "default" | "" | "longrope" => {}
            "linear" => {
                let factor = f64::from(factor.unwrap_or(defaults.linear_factor));
                frequencies.iter_mut().for_each(|frequency| *frequency /= factor);
            }
            "yarn" => magnitude *= Yarn::read(net, factor, defaults)?.apply(&mut frequencies, base.into()),
            other => return Err(ModelError::Unsupported(format!("the RoPE scaling `{other}`"))),
        }
        let frequencies = if is_long_rope {
            long_rope(net, narrow(frequencies))?
        } else {
            // Llama 3 and Gemma 4 store a divisor for each pair.
            let divisors = Some("rope_freqs.weight").filter(|name| net.has(name));
            net.computed("rope", narrow(frequencies), divisors)?
        };
        Ok(Self(RopeParams { frequencies, pairing, magnitude }))
    }

    /// The rotation of windowed layers, which have a base of their own and are never stretched.
    pub fn windowed(net: &mut Builder, pairing: Pairing) -> Result<Self> {
        let width = rotated_width(net, "rope.dimension_count_swa", head_size(net, "_swa")?)?;
        let values = narrow(frequencies(net.positive("rope.freq_base_swa", Some(10_000.0))?, width));
        Ok(Self(RopeParams { frequencies: net.computed("rope_swa", values, None)?, pairing, magnitude: 1.0 }))
    }

    /// The op that turns the heads of `x`.
    pub fn of(self, x: Value, head_size: u32) -> weftline_kernels::Rope {
        let RopeParams { frequencies, pairing, magnitude } = self.0;
        weftline_kernels::Rope {
            magnitude,
            ..weftline_kernels::Rope::new(x, head_size, frequencies, pairing)
        }
    }
}

/// The frequencies for short sequences under LongRoPE. If the context allows long sequences, their
/// frequencies are recorded in the builder.
fn long_rope(net: &mut Builder, frequencies: Vec<f32>) -> Result<WeightId> {
    net.skip("rope_factors_");
    let short = net.computed("rope", frequencies.clone(), Some("rope_factors_short.weight"))?;
    let short_limit = original_context(net)?;
    if net.context() > short_limit {
        let long = net.computed("rope_long", frequencies, Some("rope_factors_long.weight"))?;
        net.long_rope = Some(LongRopeFactors { short, long, short_limit });
    }
    Ok(short)
}

/// LongRoPE's gain on cos and sin, for a file that does not state it. It applies at every length.
fn long_rope_magnitude(net: &Builder) -> Result<f32> {
    let original = f64::from(original_context(net)?.max(2));
    let stretch = (f64::from(net.context_length) / original).max(1.0);
    Ok((1.0 + stretch.ln() / original.ln()).sqrt() as f32)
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
