//! The choices that change a model's program.

use weftline_kernels::Format;

use super::{ModelError, Result};

/// How keys and values are cached.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CacheType {
    /// Exactly.
    F32,
    /// In half precision.
    #[default]
    F16,
    /// In 8.5 bits a number, after a rotation that evens out their sizes.
    Q8_0,
    /// In 4.5 bits a number, after the same rotation.
    Q4_0,
    /// The first 4 and the latest 128 tokens as `F16`, and those between as `Q4_0`.
    Tiered,
    /// Experimental. The first occurrence of each of 1,024 distinct tokens as `F16`, and each position's
    /// difference from that in 4.5 bits. A token that finds the table full is its difference from zero.
    Basis,
}

/// The choices that change a model's program.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct BuildOptions {
    pub(super) cache: CacheType,
    pub(super) quantize: Option<Format>,
    pub(super) context: Option<u32>,
    pub(super) endless: bool,
}

impl BuildOptions {
    /// The least context in endless mode.
    const LEAST_KEPT: u32 = 16;
    /// The context in endless mode if none is given. Every reply that is long enough will fill it.
    const USUALLY_KEPT: u32 = 8192;

    /// How keys and values are cached; F16 by default.
    #[must_use]
    pub fn cache(self, cache: CacheType) -> Self {
        Self { cache, ..self }
    }

    /// Q8_0 or Q4_0, to encode float matrices while loading. The head gets Q8_0 either way. Routers and
    /// other small, sensitive matrices stay as stored, and so do rows that are not whole blocks.
    #[must_use]
    pub fn quantize(self, format: impl Into<Option<Format>>) -> Self {
        Self { quantize: format.into(), ..self }
    }

    /// The most tokens that attention sees; by default the model's own limit, or at most 8,192 if
    /// endless.
    #[must_use]
    pub fn context(self, tokens: impl Into<Option<u32>>) -> Self {
        Self { context: tokens.into(), ..self }
    }

    /// Whether sequences may outgrow the context. Attention then sees the first 4 tokens and the latest.
    #[must_use]
    pub fn endless(self, endless: bool) -> Self {
        Self { endless, ..self }
    }

    /// The context of a model that was made for `own` positions.
    pub(super) fn context_for(&self, own: u32) -> u32 {
        let usual = if self.endless { own.clamp(Self::LEAST_KEPT, Self::USUALLY_KEPT) } else { own };
        self.context.unwrap_or(usual)
    }

    pub(super) fn check(&self, has_draft: bool) -> Result<()> {
        if let Some(format) = self.quantize.filter(|f| !matches!(f, Format::Q8_0 | Format::Q4_0)) {
            return Err(ModelError::Quantize(format));
        }
        let least = Self::LEAST_KEPT;
        let most = crate::runtime::ENDLESS_LENGTH;
        let fault = if self.endless && matches!(self.cache, CacheType::Tiered | CacheType::Basis) {
            "endless mode cannot use a tiered or basis cache; use f16, q8_0 or q4_0".into()
        } else if self.endless && self.context.is_some_and(|context| !(least..=most).contains(&context)) {
            format!("endless mode keeps from {least} to {most} tokens; give a context in that range")
        } else if has_draft && self.cache == CacheType::Basis {
            "a basis cache cannot take back a rejected draft; use another cache type".into()
        } else {
            return Ok(());
        };
        Err(ModelError::Options(fault))
    }
}
