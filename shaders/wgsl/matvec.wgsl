// The product of a few rows with one or more matrices, reading each weight once.
//
// A team of LANES threads shares PER weight rows, a chunk of 32 columns for each thread at a time. A thread
// starts its weight loads before anything else, so they are in flight while the workgroup prepares the input.
// Sums meet in workgroup memory, which is as fast as subgroup operations and needs no subgroup size.

const THREADS = {{ threads }}u;
const LANES = {{ lanes }}u;
const PER = {{ per }}u;
const ROWS = {{ rows }}u;
const OUTPUTS = THREADS / LANES * PER;
// A gated product has two matrices, and one result for a row of each.
const MATRICES = {{ matrices }}u;

{% if bound.constants %}
{{ bound.constants }}: array<vec4<f32>>;
{% endif %}
{% if experts %}
{{ bound.route }}: array<f32>;
{% endif %}
{% include "parts/activation" %}
{% include "parts/weights" %}
{% include "parts/staged" %}
{% include "parts/output" %}

// Padded, so that the threads that add them up read from different banks.
var<workgroup> sums: array<f32, ROWS * MATRICES * OUTPUTS * (LANES + 1)>;

{% if not bound.staged %}
// With one row, each workgroup prepares the input itself, which saves a dispatch.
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
{% endif %}

// The total of one weight row's sums.
fn total(index: u32) -> f32 {
    var parts = vec4<f32>();
    {% for lane in range(lanes) %}
    parts[{{ lane % 4 }}] += sums[index * (LANES + 1) + {{ lane }}];
    {% endfor %}
    let sum = parts.x + parts.y + parts.z + parts.w;
    {% if norm and not bound.staged %}
    let all_squares = 0.0{% for i in range(16) %} + squares[THREADS + {{ i }}]{% endfor %};
    return sum * inverseSqrt(all_squares / f32(COLUMNS) + {{ norm.eps }});
    {% else %}
    return sum;
    {% endif %}
}

{% set streams = range(matrices * per) %}
{% for segment in segments %}
{% set format = segment.format %}
// Results from `first` on, of the matrix `skip` weight rows in, for the rows from `x_row` and `y_row`.
fn segment{{ loop.index0 }}(t: u32, first: u32, skip: u32, x_row: u32, y_row: u32) {
    let lane = t % LANES;
    let own = t / LANES * PER;
    {% for s in streams %}
    let start{{ s }} = {{ segment.offsets[s // per] }} + (skip + min(first + own + {{ s % per }}, {{ segment.count - 1 }}u)) * {{ segment.stride }};
    {% for u in range(unroll) %}
    var raw{{ s }}_{{ u }} = load_{{ format }}(start{{ s }}, min(lane + {{ u }} * LANES, CHUNKS - 1));
    {% endfor %}
    {% for r in range(rows) %}
    var sum{{ s }}_{{ r }} = 0.0;
    {% endfor %}
    {% endfor %}
    // Thread t finishes result t % OUTPUTS of row t / OUTPUTS.
    let finishes = t < ROWS * OUTPUTS;
    var addend = 0.0;
    if finishes { addend = addend{{ loop.index0 }}(y_row + t / OUTPUTS, first + t % OUTPUTS); }
    {% if not bound.staged %}
    prepare(t, x_row);
    {% endif %}

    for (var base = 0u; base < CHUNKS; base += {{ unroll }} * LANES) {
        {% for u in range(unroll) %}
        if {{ "true" if chunks % (unroll * lanes) == 0 else "base + lane + " ~ u ~ " * LANES < CHUNKS" }} {
            let chunk = base + lane + {{ u }} * LANES;
            {% for s in streams %}
            let w{{ s }} = {{ "levels" if encoding == "int8" else "values" }}_{{ format }}(raw{{ s }}_{{ u }}, chunk);
            {% endfor %}
            {% if chunks > unroll * lanes %}
            if chunk + {{ unroll }} * LANES < CHUNKS {
                {% for s in streams %}
                raw{{ s }}_{{ u }} = load_{{ format }}(start{{ s }}, chunk + {{ unroll }} * LANES);
                {% endfor %}
            }
            {% endif %}
            {% for r in range(rows) %}
            let x{{ r }} = inputs(x_row + {{ r }}, chunk);
            {% for s in streams %}
            sum{{ s }}_{{ r }} += dot_{{ format }}(w{{ s }}, x{{ r }});
            {% endfor %}
            {% endfor %}
        }
        {% endfor %}
    }

    {% for s in streams %}
    {% for r in range(rows) %}
    sums[(({{ s // per }} * ROWS + {{ r }}) * OUTPUTS + own + {{ s % per }}) * (LANES + 1) + lane] = sum{{ s }}_{{ r }};
    {% endfor %}
    {% endfor %}
    workgroupBarrier();
    if finishes {
        let result = {{ activation ~ "(total(t)) * total(ROWS * OUTPUTS + t)" if matrices == 2 else "total(t)" }};
        store{{ loop.index0 }}(y_row + t / OUTPUTS, first + t % OUTPUTS, result + addend);
    }
}

{% endfor %}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    {% if experts %}
    // A workgroup for each choice of each row. Other dispatches have the experts of other shards.
    let row = group.y / {{ experts.chosen }};
    let expert = u32(route[2 * row * {{ experts.chosen }} + group.y % {{ experts.chosen }}]) - {{ experts.first }};
    if expert < {{ experts.count }} {
        segment0(t, group.x * OUTPUTS, expert * {{ segments[0].count }}, {{ "row" if experts.shared_input else "group.y" }}, group.y);
    }
    {% else %}
    {% for segment in segments %}
    if group.x - {{ segment.first_group }} < {{ segment.groups }} {
        segment{{ loop.index0 }}(t, (group.x - {{ segment.first_group }}) * OUTPUTS, 0, group.y * ROWS, group.y * ROWS);
    }
    {% endfor %}
    {% endif %}
}
