//! Random numbers without state, in 32-bit arithmetic that WGSL can repeat.

/// A number strictly between 0 and 1 that is a function of its arguments alone: `(hash + 0.5) / 2³²`.
pub fn uniform(seed: u64, position: u32, token: u32) -> f64 {
    let words = [seed as u32, (seed >> 32) as u32, position, token];
    let hash = words.into_iter().fold(0_u32, |hash, word| mix(hash.wrapping_add(0x9e37_79b9) ^ word));
    (f64::from(mix(hash)) + 0.5) / (1_u64 << 32) as f64
}

/// The noise of `token` in the draw at `position`: `-ln(-ln(u))` for its [`uniform`] `u`, from -3.2 to 22.9.
///
/// Winners have `u` near 1, where f32 and a device's logarithm are both coarse. From `u = 0.5` up, a device
/// should take `v = 1 - u` from the inverted hash, and `-ln(u)` as `2 (s + s³/3 + … + s¹³/13)` with
/// `s = v / (2 - v)`.
pub fn gumbel(seed: u64, position: u32, token: u32) -> f64 {
    -(-uniform(seed, position, token).ln()).ln()
}

/// A bijection in which every input bit affects every output bit, with MurmurHash3's multipliers.
fn mix(x: u32) -> u32 {
    let x = (x ^ x >> 16).wrapping_mul(0x85eb_ca6b);
    let x = (x ^ x >> 13).wrapping_mul(0xc2b2_ae35);
    x ^ x >> 16
}
