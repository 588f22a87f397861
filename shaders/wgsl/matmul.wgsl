// The product of many rows with one or more matrices, on plain arithmetic. A workgroup computes a tile of
// 32 rows by 64 results, 4 by 4 in each thread's registers, from STEP chunks at a time in workgroup memory.
// Tiles of f16 halve the traffic to that memory; the arithmetic stays f32.

{% if encoding == "f16" %}
enable f16;
{% endif %}
const THREADS = 128u;
const TILE_ROWS = 32u;
const TILE_OUTPUTS = 64u;
const STEP = {{ 1 if encoding == "f32" else 2 }}u;

{% if bound.constants %}
{{ bound.constants }}: array<vec4<f32>>;
{% endif %}
{% include "parts/weights" %}
{% include "parts/staged" %}
{% include "parts/output" %}
{% include "parts/tile_rows" %}

{% if encoding == "int8" %}
var<workgroup> w_tile: array<Levels, STEP * TILE_OUTPUTS>;
var<workgroup> x_tile: array<Inputs, STEP * TILE_ROWS>;
{% else %}
// The first quad of every row, then the second, and so on.
var<workgroup> w_tile: array<vec4<{{ encoding }}>, 8 * STEP * TILE_OUTPUTS>;
var<workgroup> x_tile: array<vec4<{{ encoding }}>, 8 * STEP * TILE_ROWS>;
{% endif %}

{% for segment in segments %}
{% set format = segment.format %}
{% set index = loop.index0 %}
fn segment{{ index }}(t: u32, first: u32, tile: u32) {
    // A thread has results `output + 16 * i` of rows `row + 8 * j`.
    let output = t % 16;
    let row = t / 16;
    {% for j in range(4) %}
    var sums{{ j }} = vec4<f32>();
    {% endfor %}
    let start = {{ segment.offsets[0] }} + (skipped(tile) + min(first + t % TILE_OUTPUTS, {{ segment.count - 1 }}u)) * {{ segment.stride }};
    let loaded_row = input_row(tile * TILE_ROWS + t % TILE_ROWS);

    for (var base = 0u; base < CHUNKS; base += STEP) {
        {% if encoding == "int8" %}
        let chunk = min(base + t / TILE_OUTPUTS, CHUNKS - 1);
        w_tile[t] = levels_{{ format }}(load_{{ format }}(start, chunk), chunk);
        if t < STEP * TILE_ROWS {
            x_tile[t] = inputs(loaded_row, min(base + t / TILE_ROWS, CHUNKS - 1));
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
        {% if encoding == "f16" %}
        let chunk = min(base + t / TILE_OUTPUTS, CHUNKS - 1);
        let w = values_{{ format }}(load_{{ format }}(start, chunk), chunk);
        {% for quad in range(8) %}
        w_tile[(t / TILE_OUTPUTS * 8 + {{ quad }}) * TILE_OUTPUTS + t % TILE_OUTPUTS] = vec4<f16>(w[{{ quad }}]);
        {% endfor %}
        for (var index = t / TILE_ROWS; index < 4 * STEP; index += THREADS / TILE_ROWS) {
            let x = input_halves(loaded_row, min(4 * base + index, 4 * CHUNKS - 1));
            {% for pair in ["xy", "zw"] %}
            x_tile[(2 * index + {{ loop.index0 }}) * TILE_ROWS + t % TILE_ROWS] = vec4<f16>(vec4(unpack2x16float(x.{{ pair }}.x), unpack2x16float(x.{{ pair }}.y)));
            {% endfor %}
        }
        {% else %}
        if t < TILE_OUTPUTS {
            let w = values_{{ format }}(load_{{ format }}(start, base), base);
            {% for quad in range(8) %}
            w_tile[{{ quad }} * TILE_OUTPUTS + t] = w[{{ quad }}];
            {% endfor %}
        } else if t < TILE_OUTPUTS + TILE_ROWS {
            let x = inputs(loaded_row, base);
            {% for quad in range(8) %}
            x_tile[{{ quad }} * TILE_ROWS + t - TILE_OUTPUTS] = x[{{ quad }}];
            {% endfor %}
        }
        {% endif %}
        workgroupBarrier();
        for (var quad = 0u; quad < 8 * {{ "min(STEP, CHUNKS - base)" if encoding == "f16" and chunks % 2 else "STEP" }}; quad++) {
            let w = mat4x4({% for i in range(4) %}vec4<f32>(w_tile[quad * TILE_OUTPUTS + output + {{ 16 * i }}]), {% endfor %});
            {% for j in range(4) %}
            sums{{ j }} += vec4<f32>(x_tile[quad * TILE_ROWS + row + {{ 8 * j }}]) * w;
            {% endfor %}
        }
        {% endif %}
        workgroupBarrier();
    }

    let row_factors = vec4({% for i in range(4) %}row_factor{{ index }}(0, skipped(tile), first + output + {{ 16 * i }}), {% endfor %});
    {% for j in range(4) %}
    let place{{ j }} = tile * TILE_ROWS + row + {{ 8 * j }};
    sums{{ j }} *= row_factors;
    {% if encoding == "f16" %}
    sums{{ j }} *= input_factor(input_row(place{{ j }}));
    {% endif %}
    for (var i = 0u; i < 4 && is_taken(place{{ j }}); i++) {
        let at = vec2(output_row(place{{ j }}), first + output + 16 * i);
        store{{ index }}(at.x, at.y, sums{{ j }}[i] + addend{{ index }}(at.x, at.y));
    }
    {% endfor %}
}

{% endfor %}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    {% for segment in segments %}
    if group.y - {{ segment.first_group }} < {{ segment.groups }} && has_tile(group.x) {
        segment{{ loop.index0 }}(t, (group.y - {{ segment.first_group }}) * TILE_OUTPUTS, group.x);
    }
    {% endfor %}
}
