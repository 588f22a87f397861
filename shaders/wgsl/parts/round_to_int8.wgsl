// Quantizes activations to int8, symmetrically, against the largest magnitude (the peak) of each chunk.

// The bits of the largest magnitude. Compared as integers, a NaN or an infinity wins, and so spoils the result.
fn peak_bits(values: vec4<f32>) -> u32 {
    let bits = bitcast<vec4<u32>>(values) & vec4(0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn round_to_bytes(values: vec4<f32>, peak: f32) -> u32 {
    // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves that integer in the lowest bits.
    let sums = fma(values, vec4(127.0 / max(peak, 1e-35)), vec4(12582912.0));
    let bytes = bitcast<vec4<u32>>(sums) & vec4(255u);
    return bytes.x | (bytes.y << 8) | (bytes.z << 16) | (bytes.w << 24);
}
