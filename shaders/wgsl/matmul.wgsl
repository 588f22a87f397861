// The product of many rows with one or more matrices, on plain arithmetic. A workgroup computes a tile of
// 32 rows by 64 results, 4 by 4 in each thread's registers, from STEP chunks at a time in workgroup memory.

const THREADS = 128u;
const TILE_ROWS = 32u;
const TILE_OUTPUTS = 64u;
const STEP = {{ 2 if encoding == "int8" else 1 }}u;

{% if bound.constants %}
{{ bound.constants }}: array<vec4<f32>>;
{% endif %}
{% include "parts/weights" %}
{% include "parts/staged" %}
{% include "parts/output" %}

{% if encoding == "int8" %}
var<workgroup> w_tile: array<Levels, STEP * TILE_OUTPUTS>;
var<workgroup> x_tile: array<Inputs, STEP * TILE_ROWS>;
{% else %}
// The first quad of every row, then the second, and so on.
var<workgroup> w_tile: array<vec4<f32>, 8 * TILE_OUTPUTS>;
var<workgroup> x_tile: array<vec4<f32>, 8 * TILE_ROWS>;
{% endif %}

{% for segment in segments %}
{% set format = segment.format %}
{% set index = loop.index0 %}
fn segment{{ index }}(t: u32, first: u32, first_row: u32) {
    // A thread has results `output + 16 * i` of rows `row + 8 * j`.
    let output = t % 16;
    let row = t / 16;
    {% for j in range(4) %}
    var sums{{ j }} = vec4<f32>();
    {% endfor %}
    let start = {{ segment.offsets[0] }} + min(first + t % TILE_OUTPUTS, {{ segment.count - 1 }}u) * {{ segment.stride }};

    for (var base = 0u; base < CHUNKS; base += STEP) {
        {% if encoding == "int8" %}
        let chunk = min(base + t / TILE_OUTPUTS, CHUNKS - 1);
        w_tile[t] = levels_{{ format }}(load_{{ format }}(start, chunk), chunk);
        if t < STEP * TILE_ROWS {
            x_tile[t] = inputs(first_row + t % TILE_ROWS, min(base + t / TILE_ROWS, CHUNKS - 1));
        }
        workgroupBarrier();
        for (var step = 0u; step < min(STEP, CHUNKS - base); step++) {
            {% for i in range(4) %}
            let w{{ i }} = w_tile[step * TILE_OUTPUTS + output + {{ 16 * i }}];
            {% endfor %}
            {% for j in range(4) %}
            let x{{ j }} = x_tile[step * TILE_ROWS + row + {{ 8 * j }}];
            sums{{ j }} += vec4({% for i in range(4) %}dot_{{ format }}(w{{ i }}, x{{ j }}), {% endfor %});
            {% endfor %}
        }
        {% else %}
        if t < TILE_OUTPUTS {
            let w = values_{{ format }}(load_{{ format }}(start, base), base);
            {% for quad in range(8) %}
            w_tile[{{ quad }} * TILE_OUTPUTS + t] = w[{{ quad }}];
            {% endfor %}
        } else if t < TILE_OUTPUTS + TILE_ROWS {
            let x = inputs(first_row + t - TILE_OUTPUTS, base);
            {% for quad in range(8) %}
            x_tile[{{ quad }} * TILE_ROWS + t - TILE_OUTPUTS] = x[{{ quad }}];
            {% endfor %}
        }
        workgroupBarrier();
        for (var quad = 0u; quad < 8; quad++) {
            let w = mat4x4({% for i in range(4) %}w_tile[quad * TILE_OUTPUTS + output + {{ 16 * i }}], {% endfor %});
            {% for j in range(4) %}
            sums{{ j }} += x_tile[quad * TILE_ROWS + row + {{ 8 * j }}] * w;
            {% endfor %}
        }
        {% endif %}
        workgroupBarrier();
    }

    {% for j in range(4) %}
    for (var i = 0u; i < 4; i++) {
        let at = vec2(first_row + row + {{ 8 * j }}, first + output + 16 * i);
        store{{ index }}(at.x, at.y, sums{{ j }}[i] + addend{{ index }}(at.x, at.y));
    }
    {% endfor %}
}

{% endfor %}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    {% for segment in segments %}
    if group.y - {{ segment.first_group }} < {{ segment.groups }} {
        segment{{ loop.index0 }}(t, (group.y - {{ segment.first_group }}) * TILE_OUTPUTS, group.x * TILE_ROWS);
    }
    {% endfor %}
}
