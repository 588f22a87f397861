// Rounds ROWS short rows of a product's input to int8 in workgroup memory, which saves a dispatch. A thread takes
// eight values of every row, so four threads share a chunk.

{% include "parts/input" %}

// Pair p of chunk c is at p * PITCH + c in its row, which spreads both writes and reads over the banks.
const PITCH = {{ pitch }}u;
var<workgroup> pairs: array<vec2<u32>, ROWS * 4 * PITCH>;
var<workgroup> peaks: array<u32, ROWS * THREADS>;
var<workgroup> scales: array<f32, ROWS * CHUNKS>;
{% if norm %}
// A norm's factor is applied to the results, so nothing waits for it. Each row has THREADS / ROWS partial sums.
var<workgroup> squares: array<f32, THREADS>;
{% endif %}

fn prepare(t: u32, first_row: u32) {
    {% for half in range(2) %}
    let weight{{ half }} = norm_weight(2 * t + {{ half }});
    {% for r in range(rows) %}
    let raw{{ r }}_{{ half }} = input(first_row + {{ r }}, 2 * t + {{ half }});
    {% endfor %}
    {% endfor %}
    {% for r in range(rows) %}
    let low{{ r }} = raw{{ r }}_0 * weight0;
    let high{{ r }} = raw{{ r }}_1 * weight1;
    peaks[{{ r }} * THREADS + t] = max(peak_bits(low{{ r }}), peak_bits(high{{ r }}));
    {% if norm %}
    // The teams do not need `sums` until after both barriers.
    sums[{{ r }} * THREADS + t] = dot(raw{{ r }}_0, raw{{ r }}_0) + dot(raw{{ r }}_1, raw{{ r }}_1);
    {% endif %}
    {% endfor %}
    workgroupBarrier();

    let chunk = t / 4;
    if chunk < CHUNKS {
        {% for r in range(rows) %}
        let peak{{ r }} = chunk_peak({{ r }} * THREADS + 4 * chunk);
        pairs[({{ 4 * r }} + t % 4) * PITCH + chunk] = vec2(round_to_bytes(low{{ r }}, peak{{ r }}), round_to_bytes(high{{ r }}, peak{{ r }}));
        if t % 4 == 0 { scales[{{ r }} * CHUNKS + chunk] = peak{{ r }} * (1.0 / 127.0); }
        {% endfor %}
    }
    {% if norm %}
    const SHARE = THREADS / ROWS;
    squares[t] = 0.0{% for i in range(rows) %} + sums[t / SHARE * THREADS + {{ i }} * SHARE + t % SHARE]{% endfor %};
    {% endif %}
    workgroupBarrier();
}

fn chunk_peak(at: u32) -> f32 {
    return bitcast<f32>(max(max(peaks[at], peaks[at + 1]), max(peaks[at + 2], peaks[at + 3])));
}

fn inputs(row: u32, chunk: u32) -> Inputs {
    {% for p in range(4) %}
    let pair{{ p }} = pairs[(row % ROWS * 4 + {{ p }}) * PITCH + chunk];
    {% endfor %}
    return Inputs(vec4(pair0, pair1), vec4(pair2, pair3), scales[row % ROWS * CHUNKS + chunk]);
}
{% if norm %}

fn norm_factor(row: u32) -> f32 {
    let total = 0.0{% for i in range(threads // rows) %} + squares[row * (THREADS / ROWS) + {{ i }}]{% endfor %};
    return inverseSqrt(total / f32(COLUMNS) + {{ norm.eps }});
}
{% endif %}
