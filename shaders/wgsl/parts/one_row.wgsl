// Prepares one row of a product's input in workgroup memory, which saves a dispatch.

{% include "parts/input" %}
{% set passes = (chunks * 8 + threads - 1) // threads %}

// Quad q of chunk c is at q * PITCH + c, which spreads both writes and reads over the banks.
const PITCH = {{ pitch }}u;
{% if encoding == "int8" %}
var<workgroup> quads: array<u32, 8 * PITCH>;
var<workgroup> peaks: array<u32, {{ passes }} * THREADS>;
var<workgroup> scales: array<f32, CHUNKS>;
{% else %}
var<workgroup> quads: array<vec4<f32>, 8 * PITCH>;
{% endif %}
{% if norm %}
// A norm's factor is applied to the results, so nothing waits for it.
var<workgroup> squares: array<f32, THREADS + 16>;
{% endif %}

fn prepare(t: u32, row: u32) {
    {% for p in range(passes) %}
    let quad{{ p }} = {{ p }} * THREADS + t;
    let raw{{ p }} = input(row, quad{{ p }});
    let values{{ p }} = raw{{ p }} * norm_weight(quad{{ p }});
    {% endfor %}
    {% if norm %}
    squares[t] = 0.0{% for p in range(passes) %} + dot(raw{{ p }}, raw{{ p }}){% endfor %};
    {% endif %}
    {% if encoding == "int8" %}
    {% for p in range(passes) %}
    peaks[quad{{ p }}] = peak_bits(values{{ p }});
    {% endfor %}
    workgroupBarrier();
    {% endif %}
    {% for p in range(passes) %}
    if quad{{ p }} < QUADS {
        let chunk = quad{{ p }} / 8;
        {% if encoding == "int8" %}
        var peak = 0u;
        {% for i in range(8) %}
        peak = max(peak, peaks[chunk * 8 + {{ i }}]);
        {% endfor %}
        quads[t % 8 * PITCH + chunk] = round_to_bytes(values{{ p }}, bitcast<f32>(peak));
        if t % 8 == 0 { scales[chunk] = bitcast<f32>(peak) * (1.0 / 127.0); }
        {% else %}
        quads[t % 8 * PITCH + chunk] = values{{ p }};
        {% endif %}
    }
    {% endfor %}
    workgroupBarrier();
    {% if norm %}
    if t < 16 {
        squares[THREADS + t] = 0.0{% for i in range(threads // 16) %} + squares[t + {{ 16 * i }}]{% endfor %};
    }
    {% endif %}
}

fn inputs(row: u32, chunk: u32) -> Inputs {
    {% for i in range(8) %}
    let q{{ i }} = quads[{{ i }} * PITCH + chunk];
    {% endfor %}
    {% if encoding == "int8" %}
    return Inputs(vec4(q0, q1, q2, q3), vec4(q4, q5, q6, q7), scales[chunk]);
    {% else %}
    return array(q0, q1, q2, q3, q4, q5, q6, q7);
    {% endif %}
}
{% if norm %}

// It can be called after one more barrier.
fn norm_factor() -> f32 {
    let total = 0.0{% for i in range(16) %} + squares[THREADS + {{ i }}]{% endfor %};
    return inverseSqrt(total / f32(COLUMNS) + {{ norm.eps }});
}
{% endif %}
