// One chunk of a product's input, and its dot product with one chunk of weights.

{% if encoding == "int8" %}
struct Inputs {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: f32,
}

fn dot16(a: vec4<u32>, b: vec4<u32>, sum: i32) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

{% for f in formats %}
fn dot_{{ f.name }}(w: Levels, x: Inputs) -> f32 {
    let ones = vec4(0x01010101u);
    {% if f.group == 32 %}
    var sum = w.scales.x * f32(dot16(w.high, x.high, dot16(w.low, x.low, 0)));
    {% if f.has_min %}
    sum -= w.mins.x * f32(dot16(ones, x.high, dot16(ones, x.low, 0)));
    {% endif %}
    {% else %}
    var sum = dot(w.scales, vec2<f32>(vec2(dot16(w.low, x.low, 0), dot16(w.high, x.high, 0))));
    {% if f.has_min %}
    sum -= dot(w.mins, vec2<f32>(vec2(dot16(ones, x.low, 0), dot16(ones, x.high, 0))));
    {% endif %}
    {% endif %}
    return sum * x.scale;
}

{% endfor %}
{% else %}
// Construct it by this name. naga gives an alias of an array a SPIR-V type of its own, which `array(..)` lacks.
alias Inputs = array<vec4<f32>, 8>;

{% for f in formats %}
fn dot_{{ f.name }}(w: array<vec4<f32>, 8>, x: Inputs) -> f32 {
    return {% for i in range(8) %}dot(w[{{ i }}], x[{{ i }}]){{ ";" if loop.last else " + " }}{% endfor +%}
}

{% endfor %}
{% endif %}
{% if bound.staged %}
{{ bound.staged }}: array<vec4<u32>>;

// The `stage` kernel describes the layout.
{% if encoding == "int8" %}
fn inputs(row: u32, chunk: u32) -> Inputs {
    let start = row * {{ staged_quads }};
    let scale = bitcast<f32>(staged[start + 2 * CHUNKS + chunk / 4][chunk % 4]);
    return Inputs(staged[start + chunk], staged[start + CHUNKS + chunk], scale);
}
{% elif encoding == "f32" %}
fn input_quad(row: u32, chunk: u32, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(staged[row * {{ staged_quads }} + quad * CHUNKS + chunk]);
}

fn inputs(row: u32, chunk: u32) -> Inputs {
    return Inputs({% for i in range(8) %}input_quad(row, chunk, {{ i }}), {% endfor %});
}
{% else %}
// Values `8 * index` to `8 * index + 7` of the row.
fn input_halves(row: u32, index: u32) -> vec4<u32> {
    return staged[row * {{ staged_quads }} + index];
}

fn input_factor(row: u32) -> f32 {
    return bitcast<f32>(input_halves(row, 4 * CHUNKS).x);
}
{% endif %}
{% endif %}
