//! Random numbers without state, in 32-bit arithmetic that WGSL can repeat.

/// What a random number is for. Each purpose has its own independent numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stream {
    /// Drawing a token.
    Sample,
    /// Drawing a draft token.
    Draft,
    /// Accepting or rejecting a draft token.
    Accept,
    /// Drawing the replacement of a rejected draft token.
    Residual,
}

/// A number in `[0, 1)` that is a function of its arguments alone.
pub fn uniform(seed: u64, position: u32, stream: Stream) -> f32 {
    let words = [seed as u32, (seed >> 32) as u32, stream as u32, position];
    let hash = words.into_iter().fold(0_u32, |hash, word| mix(hash.wrapping_add(0x9e37_79b9) ^ word));
    (mix(hash) >> 8) as f32 / (1 << 24) as f32
}

/// A bijection in which every input bit affects every output bit, with MurmurHash3's multipliers.
fn mix(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}
