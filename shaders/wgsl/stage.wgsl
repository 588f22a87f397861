// Prepares the input of a product, a workgroup for each row or for each of its `pieces`. In quads of words, a
// staged row is
//   int8  the low half of every chunk, the high half of every chunk, then a scale for each
//   f32   the first four values of every chunk, then the second four, and so on
//   f16   the values in order, scaled to fill the range of f16, then the factor that undoes that

const THREADS = {{ threads }}u;
const CHUNKS = {{ chunks }}u;
const STRIDE = {{ staged_quads }}u;

{% if bound.constants %}
{{ bound.constants }}: array<vec4<f32>>;
{% endif %}
{{ bound.staged }}: array<{{ {"int8": "u32", "f32": "vec4<f32>", "f16": "vec2<u32>"}[encoding] }}>;
{% include "parts/activation" %}
{% include "parts/input" %}
{% include "parts/reduce" %}
{% include "parts/rounding" %}

var<workgroup> peaks: array<u32, {{ "2 * THREADS" if encoding == "int8" else 1 }}>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let row = group.x;
    var factor = 1.0;
    {% if norm or encoding == "f16" %}
    var squares = 0.0;
    var peak = 1e-30;
    for (var quad = t; quad < QUADS; quad += {{ unroll }} * THREADS) {
        {% for u in range(unroll) %}
        let values{{ u }} = input(row, quad + {{ u }} * THREADS);
        {% endfor %}
        {% for u in range(unroll) %}
        squares += dot(values{{ u }}, values{{ u }});
        peak = max(peak, bitcast<f32>(peak_bits(values{{ u }} * norm_weight(quad + {{ u }} * THREADS))));
        {% endfor %}
    }
    let totals = reduce(t, squares, peak);
    {% if norm %}
    factor = inverseSqrt(totals.x / f32(COLUMNS) + {{ norm.eps }});
    {% endif %}
    {% if encoding == "f16" %}
    if t == 0 {
        staged[2 * (row * STRIDE + 4 * CHUNKS)] = vec2(bitcast<u32>(factor * totals.y / 16384.0));
    }
    factor = 16384.0 / totals.y;
    {% endif %}
    {% endif %}

    for (var first = group.y * {{ unroll }} * THREADS; first < QUADS; first += {{ pieces * unroll }} * THREADS) {
        {% for u in range(unroll) %}
        let quad{{ u }} = first + {{ u }} * THREADS + t;
        let values{{ u }} = input(row, quad{{ u }}) * norm_weight(quad{{ u }}) * factor;
        {% endfor %}
        {% for u in range(unroll) %}
        write(t, row, quad{{ u }}, values{{ u }});
        {% endfor %}
    }
}

fn write(t: u32, row: u32, quad: u32, values: vec4<f32>) {
    let chunk = quad / 8;
    {% if encoding == "int8" %}
    // Calls take turns between two halves of `peaks`, so that one barrier is enough.
    let own = quad % (2 * THREADS);
    peaks[own] = peak_bits(values);
    workgroupBarrier();
    var peak = 0u;
    {% for i in range(8) %}
    peak = max(peak, peaks[own / 8 * 8 + {{ i }}]);
    {% endfor %}
    {% endif %}
    if quad >= QUADS {
        return;
    }
    {% if encoding == "int8" %}
    staged[4 * (row * STRIDE + quad % 8 / 4 * CHUNKS + chunk) + quad % 4] = round_to_bytes(values, bitcast<f32>(peak));
    if quad % 8 == 0 {
        staged[4 * (row * STRIDE + 2 * CHUNKS) + chunk] = bitcast<u32>(bitcast<f32>(peak) / 127.0);
    }
    {% elif encoding == "f32" %}
    staged[row * STRIDE + quad % 8 * CHUNKS + chunk] = values;
    {% else %}
    staged[2 * row * STRIDE + quad] = vec2(pack2x16float(values.xy), pack2x16float(values.zw));
    {% endif %}
}
