//! Rotary position embedding (RoPE), and RoPE scaling for longer contexts: linear, Llama 3's, YaRN and
//! LongRoPE.

use weftline_kernels::{Pairing, RopeParams, Value, WeightId};

use super::attention::head_dim;
use super::yarn::Yarn;
use crate::model::builder::Builder;
use crate::model::long_rope::LongRopeFactors;
use crate::model::{ModelError, Result};

/// The RoPE parameters, which many layers share.
#[derive(Clone, Copy)]
pub struct Rope {
    pub params: RopeParams,
}

/// The base of the frequencies (`rope_theta`) in a file that states none, unless its family has another.
const DEFAULT_BASE: f32 = 10_000.0;

impl Rope {
    /// The RoPE of full-attention layers, with the RoPE scaling that the metadata names.
    pub fn new(net: &mut Builder, pairing: Pairing) -> Result<Self> {
        Self::with_default_base(net, pairing, DEFAULT_BASE)
    }

    /// [`Rope::new`] for a family whose default base is not Llama's.
    pub fn with_default_base(net: &mut Builder, pairing: Pairing, default_base: f32) -> Result<Self> {
        let width = rotary_dim(net, "rope.dimension_count", head_dim(net, "")?)?;
        let base = net.positive("rope.freq_base", Some(default_base))?;
        let mut frequencies = inv_freq(base, width);
        let factor =
            net.optional_positive("rope.scaling.factor")?.or(net.optional_positive("rope.scale_linear")?);
        let scaling = net.get("rope.scaling.type")?.unwrap_or("linear");
        let has_two_sets =
            net.has_tensor("rope_factors_long.weight") || net.has_tensor("rope_factors_short.weight");
        let is_long_rope = has_two_sets || scaling == "longrope";
        let default_magnitude = if is_long_rope { long_rope_magnitude(net)? } else { 1.0 };
        let mut magnitude = net.positive("rope.scaling.attn_factor", Some(default_magnitude))?;
        match scaling {
            "none" | "default" | "" | "longrope" => {}
            "linear" => {
                let factor = f64::from(factor.unwrap_or(1.0));
                for frequency in &mut frequencies {
                    *frequency /= factor;
                }
            }
            "yarn" => magnitude *= Yarn::read(net, factor)?.apply(&mut frequencies, base.into()),
            other => return Err(ModelError::Unsupported(format!("the RoPE scaling `{other}`"))),
        }
        let frequencies = if is_long_rope {
            long_rope(net, to_f32(frequencies))?
        } else {
            // Llama 3 and Gemma 4 store a divisor for each pair.
            let divisors = Some("rope_freqs.weight").filter(|name| net.has_tensor(name));
            net.computed("rope", to_f32(frequencies), divisors)?
        };
        Ok(Self { params: RopeParams { frequencies, pairing, magnitude } })
    }

    /// The RoPE of sliding-window layers, which have a base of their own and are never scaled.
    pub fn sliding(net: &mut Builder, pairing: Pairing) -> Result<Self> {
        let width = rotary_dim(net, "rope.dimension_count_swa", head_dim(net, "_swa")?)?;
        let base = net.positive("rope.freq_base_swa", Some(DEFAULT_BASE))?;
        let frequencies = net.computed("rope_swa", to_f32(inv_freq(base, width)), None)?;
        Ok(Self { params: RopeParams { frequencies, pairing, magnitude: 1.0 } })
    }

    /// The RoPE of latent attention, which rotates the first `width` values of a head and is never scaled.
    pub fn latent(net: &mut Builder, width: u32) -> Result<Self> {
        let has_factor = net.optional_positive("rope.scaling.factor")?.is_some_and(|factor| factor != 1.0);
        // YaRN without a factor takes the ratio of two contexts.
        if has_factor || net.get("rope.scaling.type")? == Some("yarn") {
            return Err(ModelError::Unsupported("RoPE scaling in its latent attention".into()));
        }
        let base = net.positive("rope.freq_base", Some(DEFAULT_BASE))?;
        let frequencies = net.computed("rope", to_f32(inv_freq(base, width)), None)?;
        Ok(Self { params: RopeParams { frequencies, pairing: Pairing::Adjacent, magnitude: 1.0 } })
    }

    /// The op that applies this RoPE to each head of `x`.
    pub fn op(self, x: Value, head_dim: u32) -> weftline_kernels::Rope {
        let RopeParams { frequencies, pairing, magnitude } = self.params;
        weftline_kernels::Rope { magnitude, ..weftline_kernels::Rope::new(x, head_dim, frequencies, pairing) }
    }
}

/// The frequencies for short sequences under LongRoPE. If the context allows long sequences, their
/// frequencies are recorded in the builder.
fn long_rope(net: &mut Builder, frequencies: Vec<f32>) -> Result<WeightId> {
    net.ignore_tensors("rope_factors_");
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
    let original = original_context(net)?;
    Ok(long_rope_gain(f64::from(net.context_length) / f64::from(original), original) as f32)
}

/// LongRoPE's gain on cos and sin for a context that is `stretch` times the original one.
pub fn long_rope_gain(stretch: f64, original_context: u32) -> f64 {
    (1.0 + stretch.max(1.0).ln() / f64::from(original_context.max(2)).ln()).sqrt()
}

/// The context that the model was trained on before RoPE scaling extended it.
pub fn original_context(net: &Builder) -> Result<u32> {
    net.integer_in("rope.scaling.original_context_length", Some(net.context_length), 1..=u32::MAX)
}

/// How many of a head's `head_dim` values RoPE rotates. Without `key`, it rotates them all.
pub fn rotary_dim(net: &Builder, key: &str, head_dim: u32) -> Result<u32> {
    match net.integer_in(key, Some(head_dim), 2..=head_dim)? {
        width if width.is_multiple_of(2) => Ok(width),
        width => Err(net.bad_key(key, width, "even")),
    }
}

/// The inverse frequency of each pair, in radians per position.
///
/// A large position multiplies even the last bit of a frequency into a visible angle, so the values are
/// rounded to f32 at the same steps as in training.
pub fn inv_freq(base: f32, width: u32) -> Vec<f64> {
    let period = |pair: u32| f64::from(base).powf(((2 * pair) as f32 / width as f32).into()) as f32;
    (0..width / 2).map(|pair| period(pair).recip().into()).collect()
}

fn to_f32(values: Vec<f64>) -> Vec<f32> {
    values.into_iter().map(|value| value as f32).collect()
}
