//! The stored layout of each quantized format. Each function gets exactly one block's bytes.

use half::f16;

use super::Block;

pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The E2M1 floats, doubled to make them integers.
pub const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

fn half_at(bytes: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32()
}

/// Every format packs fields of `BITS` bits the same way: a run of `RUN` bytes holds the next `RUN`
/// values in its lowest fields, the `RUN` after those in the fields above, and so on.
#[inline(always)]
fn fields<const BITS: usize, const RUN: usize>(bytes: &[u8], out: &mut [u8], merge: impl Fn(u8, u8) -> u8) {
    let mut outputs = out.as_chunks_mut::<RUN>().0.iter_mut();
    for run in bytes.as_chunks::<RUN>().0 {
        for (shift, values) in (0..8).step_by(BITS).zip(&mut outputs) {
            for (value, byte) in values.iter_mut().zip(run) {
                *value = merge(*value, byte >> shift & ((1 << BITS) - 1));
            }
        }
    }
}

/// Sets the low bits of each value.
fn low<const BITS: usize, const RUN: usize>(bytes: &[u8], out: &mut [u8]) {
    fields::<BITS, RUN>(bytes, out, |_, field| field);
}

/// Adds bits above the `below` that each value already has.
fn high<const BITS: usize, const RUN: usize>(bytes: &[u8], below: u32, out: &mut [u8]) {
    fields::<BITS, RUN>(bytes, out, |value, field| value | field << below);
}

/// Scale, 16 bytes of nibbles. IQ4_NL is stored alike.
pub fn q4_0(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 0);
    low::<4, 16>(&bytes[2..18], &mut block.codes);
}

/// Scale, offset, 16 bytes of nibbles.
pub fn q4_1(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 0);
    block.min = -half_at(bytes, 2);
    low::<4, 16>(&bytes[4..20], &mut block.codes);
}

/// Scale, 32 fifth bits, 16 bytes of nibbles.
pub fn q5_0(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 0);
    low::<4, 16>(&bytes[6..22], &mut block.codes);
    high::<1, 1>(&bytes[2..6], 4, &mut block.codes);
}

/// Scale, offset, 32 fifth bits, 16 bytes of nibbles.
pub fn q5_1(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 0);
    block.min = -half_at(bytes, 2);
    low::<4, 16>(&bytes[8..24], &mut block.codes);
    high::<1, 1>(&bytes[4..8], 4, &mut block.codes);
}

/// Scale, 32 signed bytes.
pub fn q8_0(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 0);
    block.codes.iter_mut().zip(&bytes[2..34]).for_each(|(code, byte)| *code = byte ^ 0x80);
}

/// An exponent byte, 16 bytes of nibbles.
pub fn mxfp4(bytes: &[u8], block: &mut Block) {
    // The exponent's bias is 127, and one more undoes the doubling of the levels.
    block.scale = 2_f64.powi(i32::from(bytes[0]) - 128) as f32;
    low::<4, 16>(&bytes[1..17], &mut block.codes);
}

/// 16 bytes with a group's scale and minimum each, 64 of 2-bit codes, scale, minimum.
pub fn q2_k(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 80);
    block.min = half_at(bytes, 82);
    block.group_scales = std::array::from_fn(|group| (bytes[group] & 15) as i8);
    block.group_mins = std::array::from_fn(|group| bytes[group] >> 4);
    low::<2, 32>(&bytes[16..80], &mut block.codes);
}

/// 32 bytes of third bits, 64 of 2-bit codes, 12 of 6-bit group scales, scale.
pub fn q3_k(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 108);
    let mut scales = [0; 16];
    low::<4, 8>(&bytes[96..104], &mut scales);
    high::<2, 4>(&bytes[104..108], 4, &mut scales);
    block.group_scales = scales.map(|scale| scale as i8 - 32);
    low::<2, 32>(&bytes[32..96], &mut block.codes);
    high::<1, 32>(&bytes[..32], 2, &mut block.codes);
}

/// The 16 bytes that begin Q4_K and Q5_K: scale, minimum, and eight 6-bit group scales and minimums.
/// The first four of each fill the low bits of a byte; the others are a nibble and those bytes' top bits.
fn scales_and_mins(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 0);
    block.min = half_at(bytes, 2);
    let scales = &bytes[4..8];
    let mins = &bytes[8..12];
    let nibbles = &bytes[12..16];
    for i in 0..4 {
        block.group_scales[2 * i..][..2].fill((scales[i] & 63) as i8);
        block.group_mins[2 * i..][..2].fill(mins[i] & 63);
        block.group_scales[8 + 2 * i..][..2].fill((nibbles[i] & 15 | scales[i] >> 6 << 4) as i8);
        block.group_mins[8 + 2 * i..][..2].fill(nibbles[i] >> 4 | mins[i] >> 6 << 4);
    }
}

/// Scales and minimums, 128 bytes of nibbles.
pub fn q4_k(bytes: &[u8], block: &mut Block) {
    scales_and_mins(bytes, block);
    low::<4, 32>(&bytes[16..144], &mut block.codes);
}

/// Scales and minimums, 32 bytes of fifth bits, 128 of nibbles.
pub fn q5_k(bytes: &[u8], block: &mut Block) {
    scales_and_mins(bytes, block);
    low::<4, 32>(&bytes[48..176], &mut block.codes);
    high::<1, 32>(&bytes[16..48], 4, &mut block.codes);
}

/// 128 bytes of nibbles, 64 of top bit pairs, 16 signed group scales, scale.
pub fn q6_k(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 208);
    block.group_scales = std::array::from_fn(|group| bytes[192 + group] as i8);
    low::<4, 64>(&bytes[..128], &mut block.codes);
    high::<2, 32>(&bytes[128..192], 4, &mut block.codes);
}

/// Scale, the top bit pairs and then the nibbles of eight group scales, 128 bytes of nibbles.
pub fn iq4_xs(bytes: &[u8], block: &mut Block) {
    block.scale = half_at(bytes, 0);
    let mut scales = [0; 8];
    low::<4, 1>(&bytes[4..8], &mut scales);
    high::<2, 1>(&bytes[2..4], 4, &mut scales);
    block.group_scales = std::array::from_fn(|group| scales[group / 2] as i8 - 32);
    low::<4, 16>(&bytes[8..136], &mut block.codes);
}
