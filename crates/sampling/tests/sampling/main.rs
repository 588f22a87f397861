//! The host sampler, which defines what every device must sample.

#[cfg(feature = "grammar")]
mod gbnf;
#[cfg(feature = "grammar")]
mod grammars;
mod randomness;
#[cfg(feature = "grammar")]
mod schemas;
mod settings;

use weftline_sampling::{Sampler, Settings};

/// A sampler that changes nothing but what `change` sets.
fn sampler(vocabulary: usize, prompt: &[u32], change: impl FnOnce(&mut Settings)) -> Sampler {
    let mut settings = Settings::default();
    settings.temperature = 1.0;
    settings.top_k = 0;
    settings.top_p = 1.0;
    change(&mut settings);
    Sampler::new(settings, vocabulary as u32, prompt).unwrap()
}
