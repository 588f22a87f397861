//! For tests: simulates a GPU that flushes f16 subnormals to zero, as WGSL allows in every conversion.

const PACKING: &str = "
fn flushed(x: vec2<f32>) -> vec2<f32> {
    return select(x, vec2(0.0), abs(x) < vec2(0x1p-14f));
}

fn unpack2x16float_flushed(word: u32) -> vec2<f32> {
    return flushed(unpack2x16float(word));
}

fn pack2x16float_flushed(x: vec2<f32>) -> u32 {
    return pack2x16float(flushed(x));
}
";

const CONVERSION: &str = "
fn vec4_f16_flushed(x: vec4<f32>) -> vec4<f16> {
    return vec4<f16>(vec4(flushed(x.xy), flushed(x.zw)));
}
";

/// Rewrites a rendered kernel so that the kernel's conversions to and from f16 turn subnormals into zero.
pub fn flush_f16_subnormals(source: &str) -> String {
    // This replacement also renames `unpack2x16float`.
    let source = source.replace("pack2x16float(", "pack2x16float_flushed(") + PACKING;
    if source.contains("enable f16;") {
        source.replace("vec4<f16>(", "vec4_f16_flushed(") + CONVERSION
    } else {
        source
    }
}
