{# Declares `Inputs`, a chunk of 32 activations, and for each format F the dot product `dot_F` of a chunk of
   weights with `Inputs`. The kernel must also call `declare_weights`. #}
{% macro declare_dots(formats, encoding) %}
{% if encoding == "int8" %}
// A chunk of activations, quantized to 32 signed bytes with one scale.
struct Inputs {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: f32,
    // The sum of the bytes, which a weight's minimum multiplies.
    sum: f32,
}

// Adds the dot product of 16 signed bytes to `sum`, with packed dot instructions (DP4A).
fn dot16(a: vec4<u32>, b: vec4<u32>, sum: i32) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

// A dot product with these bytes sums the activations.
const ONES = vec4(0x01010101u);

{% for format in formats %}
fn dot_{{ format.name }}(w: Int8Weights, x: Inputs) -> f32 {
    const HAS_MIN = {{ format.quantization.has_min | lower }};
    {% if format.quantization.has_scale_per_half %}
    var sum = dot(w.scales, vec2<f32>(vec2(dot16(w.low, x.low, 0), dot16(w.high, x.high, 0))));
    if HAS_MIN {
        sum -= dot(w.mins, vec2<f32>(vec2(dot16(ONES, x.low, 0), dot16(ONES, x.high, 0))));
    }
    {% else %}
    var sum = w.scales.x * f32(dot16(w.high, x.high, dot16(w.low, x.low, 0)));
    if HAS_MIN {
        sum -= w.mins.x * x.sum;
    }
    {% endif %}
    return sum * x.scale;
}

{% endfor %}
{% elif encoding == "f16" %}
// A chunk of activations, with two f16 in each word. Only a GEMM takes these, and it needs no dot product.
alias Inputs = array<vec4<u32>, 4>;
{% else %}
// A chunk of activations. Always construct one as `Inputs(..)`: naga gives an alias of an array a SPIR-V type of
// its own, which `array(..)` lacks.
alias Inputs = array<vec4<f32>, 8>;

{% for format in formats %}
fn dot_{{ format.name }}(w: array<vec4<f32>, 8>, x: Inputs) -> f32 {
    return dot(w[0], x[0]) + dot(w[1], x[1]) + dot(w[2], x[2]) + dot(w[3], x[3])
        + dot(w[4], x[4]) + dot(w[5], x[5]) + dot(w[6], x[6]) + dot(w[7], x[7]);
}

{% endfor %}
{% endif %}
{% endmacro %}
