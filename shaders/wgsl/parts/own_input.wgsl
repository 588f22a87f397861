// Prepares the workgroup's rows of a product's input in workgroup memory, which saves a dispatch.

{% include "parts/input" %}
{% set span = threads // rows %}
{% set passes = (chunks * 8 + span - 1) // span %}

// The threads that prepare one row.
const SPAN = {{ span }}u;
// Quad q of chunk c of row r is at q * PITCH + r * CHUNKS + c, which spreads both writes and reads over the banks.
const PITCH = {{ pitch }}u;
{% if encoding == "int8" %}
var<workgroup> quads: array<u32, 8 * PITCH>;
var<workgroup> peaks: array<u32, {{ passes }} * THREADS>;
var<workgroup> scales: array<f32, ROWS * CHUNKS>;
{% else %}
var<workgroup> quads: array<vec4<f32>, 8 * PITCH>;
{% endif %}
{% if norm %}
// A norm's factor is applied to the results, so nothing waits for it.
var<workgroup> squares: array<f32, THREADS + 16 * ROWS>;
{% endif %}

fn prepare(t: u32, first_row: u32) {
    let row = t / SPAN;
    {% for p in range(passes) %}
    let quad{{ p }} = {{ p }} * SPAN + t % SPAN;
    let raw{{ p }} = input(first_row + row, quad{{ p }});
    let values{{ p }} = raw{{ p }} * norm_weight(quad{{ p }});
    {% endfor %}
    {% if norm %}
    squares[t] = 0.0{% for p in range(passes) %} + dot(raw{{ p }}, raw{{ p }}){% endfor %};
    {% endif %}
    {% if encoding == "int8" %}
    {% for p in range(passes) %}
    peaks[{{ p }} * THREADS + t] = peak_bits(values{{ p }});
    {% endfor %}
    workgroupBarrier();
    {% endif %}
    {% for p in range(passes) %}
    if quad{{ p }} < QUADS {
        let chunk = row * CHUNKS + quad{{ p }} / 8;
        {% if encoding == "int8" %}
        var peak = 0u;
        {% for i in range(8) %}
        peak = max(peak, peaks[{{ p }} * THREADS + t / 8 * 8 + {{ i }}]);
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
    if t < 16 * ROWS {
        let own = t / 16 * SPAN + t % 16;
        squares[THREADS + t] = 0.0{% for i in range(span // 16) %} + squares[own + {{ 16 * i }}]{% endfor %};
    }
    {% endif %}
}

// `row` counts from the workgroup's first.
fn inputs(row: u32, chunk: u32) -> Inputs {
    let at = row * CHUNKS + chunk;
    {% for i in range(8) %}
    let q{{ i }} = quads[{{ i }} * PITCH + at];
    {% endfor %}
    {% if encoding == "int8" %}
    return Inputs(vec4(q0, q1, q2, q3), vec4(q4, q5, q6, q7), scales[at]);
    {% else %}
    return Inputs(q0, q1, q2, q3, q4, q5, q6, q7);
    {% endif %}
}
{% if norm %}

// It can be called after one more barrier.
fn norm_factor(row: u32) -> f32 {
    let total = 0.0{% for i in range(16) %} + squares[THREADS + 16 * row + {{ i }}]{% endfor %};
    return inverseSqrt(total / f32(COLUMNS) + {{ norm.eps }});
}
{% endif %}
