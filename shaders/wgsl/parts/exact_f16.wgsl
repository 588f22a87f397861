// Conversions that keep f16 subnormals, which `pack2x16float` and `unpack2x16float` may flush to zero.
// No intermediate result is a subnormal of either width.

// Converts the f16 in the low half of `bits`.
fn exact_f16_to_f32(bits: u32) -> f32 {
    // Setting the lowest exponent bit of a subnormal makes it normal, and moves it away from zero by the smallest
    // normal number, which is then subtracted.
    let raise = select(0u, 0x400u, (bits & 0x7c00u) == 0);
    return unpack2x16float(bits | raise).x - unpack2x16float((bits & 0x8000u) | raise).x;
}

// Returns the f16 bits of `value`, which must be exact in f16 or be NaN.
fn exact_f32_to_f16(value: f32) -> u32 {
    let bits = bitcast<u32>(value);
    if (bits & 0x7fffffffu) >= bitcast<u32>(0x1p-14f) {
        return pack2x16float(vec2(value, 0.0));
    }
    return ((bits >> 16) & 0x8000u) | u32(abs(value) * 0x1p24f);
}
