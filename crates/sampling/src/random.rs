//! Counter-based random numbers for Gumbel-max sampling. They have no state, and use only 32-bit arithmetic,
//! so that WGSL can compute the same numbers.

/// 2³² divided by the golden ratio. Adding it keeps an input of all zeros from hashing to zero.
const GOLDEN_RATIO: u32 = 0x9e37_79b9;

/// A uniform random number strictly between 0 and 1, which depends only on the arguments: `(hash + 0.5) / 2³²`.
pub fn uniform(seed: u64, position: u32, token: u32) -> f64 {
    let mut hash = 0_u32;
    for word in [seed as u32, (seed >> 32) as u32, position, token] {
        hash = mix(hash.wrapping_add(GOLDEN_RATIO) ^ word);
    }
    (f64::from(mix(hash)) + 0.5) / (1_u64 << 32) as f64
}

/// The Gumbel noise that is added to the logit of `token` when sampling at `position`. The noise is
/// `-ln(-ln(u))`, where `u` is the [`uniform`] number of the same arguments, and ranges from -3.2 to 22.9.
///
/// Sampled tokens have `u` near 1, where f32 and a device's logarithm are both coarse. From `u = 0.5` up, a device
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
