// The product of many rows with one or more matrices, on cooperative matrices: f16 in, f32 sums.
//
// A workgroup expands STEP chunks of its tile's weights and inputs into workgroup memory, while the next ones
// load into registers. Each subgroup multiplies a block of fragments. Where the tile is small, several
// subgroups share a block and take a part of each step; their sums meet at the end.

enable f16;
enable wgpu_cooperative_matrix;
{% from "parts/fragments" import declarations, halves %}
{{ declarations(side, wide) }}

const THREADS = {{ threads }}u;
const STEP = {{ step }}u;
// The subgroups along rows, along results and along the columns; then the fragments of a block.
const ROW_BLOCKS = {{ row_blocks }}u;
const OUTPUT_BLOCKS = {{ output_blocks }}u;
const PARTS = {{ parts }}u;
const BLOCKS = ROW_BLOCKS * OUTPUT_BLOCKS;
const BLOCK_ROWS = {{ row_fragments }} * SIDE;
const BLOCK_OUTPUTS = {{ output_fragments }} * SIDE;
const TILE_ROWS = ROW_BLOCKS * BLOCK_ROWS;
const TILE_OUTPUTS = OUTPUT_BLOCKS * BLOCK_OUTPUTS;
// In quads of words, each eight f16. One of padding keeps a fragment's rows in different banks.
const PITCH = STEP * 4 + 1;
{% set weight_loads = (output_blocks * output_fragments * side * step + threads - 1) // threads %}
{% set input_loads = (row_blocks * row_fragments * side * step * 4 + threads - 1) // threads %}

{% if bound.constants %}
{{ bound.constants }}: array<vec4<f32>>;
{% endif %}
{{ bound.staged }}: array<vec4<u32>>;
{% include "parts/weights" %}
{% include "parts/output" %}
{% include "parts/tile_rows" %}

{{ halves("w_tile", "TILE_OUTPUTS * PITCH", wide) }}
{{ halves("x_tile", "TILE_ROWS * PITCH", wide) }}
// One fragment of each subgroup, on its way out.
var<workgroup> results: array<f32, BLOCKS * PARTS * SIDE * SIDE>;
// The row factor of each of the tile's results. They load at the start, so that the end does not wait for them.
var<workgroup> row_factors: array<f32, TILE_OUTPUTS>;

// The thread's quad of `row` for the step at chunk `base`. Zeros pad the last step.
fn load_input(t: u32, row: u32, base: u32) -> vec4<u32> {
    let quad = base * 4 + t % (STEP * 4);
    {% if chunks % step %}
    if quad >= CHUNKS * 4 { return vec4(0u); }
    {% endif %}
    return staged[row * {{ staged_quads }} + quad];
}

{% for segment in segments %}
{% set format = segment.format %}
{% set index = loop.index0 %}
fn segment{{ index }}(t: u32, subgroup: u32, first: u32, tile: u32) {
    let part = subgroup / BLOCKS;
    let x_block = subgroup % ROW_BLOCKS * BLOCK_ROWS * PITCH;
    let w_block = subgroup / ROW_BLOCKS % OUTPUT_BLOCKS * BLOCK_OUTPUTS * PITCH;
    {% for i in range(row_fragments) %}
    {% for j in range(output_fragments) %}
    var sums{{ i }}_{{ j }} = Sums();
    {% endfor %}
    {% endfor %}

    {% for n in range(weight_loads) %}
    let output{{ n }} = ({{ n }} * THREADS + t) / STEP;
    let start{{ n }} = {{ segment.offsets[0] }} + (skipped(tile) + min(first + output{{ n }} % TILE_OUTPUTS, {{ segment.count - 1 }}u)) * {{ segment.stride }};
    var raw{{ n }} = load_{{ format }}(start{{ n }}, min(t % STEP, CHUNKS - 1));
    {% endfor %}
    {% for n in range(input_loads) %}
    let row{{ n }} = input_row(tile * TILE_ROWS + ({{ n }} * THREADS + t) / (STEP * 4) % TILE_ROWS);
    var x{{ n }} = load_input(t, row{{ n }}, 0);
    {% endfor %}
    for (var output = t; output < TILE_OUTPUTS; output += THREADS) {
        row_factors[output] = row_factor{{ index }}(0, skipped(tile), first + output);
    }

    for (var base = 0u; base < CHUNKS; base += STEP) {
        {% for n in range(weight_loads) %}
        if {{ n + 1 }} * THREADS <= TILE_OUTPUTS * STEP || output{{ n }} < TILE_OUTPUTS {
            let w = values_{{ format }}(raw{{ n }}, min(base + t % STEP, CHUNKS - 1));
            {% for quad in range(4) %}
            set_w_tile(output{{ n }} * PITCH + t % STEP * 4 + {{ quad }}, to_halves(w[{{ 2 * quad }}], w[{{ 2 * quad + 1 }}]));
            {% endfor %}
        }
        {% endfor %}
        {% for n in range(input_loads) %}
        if {{ n + 1 }} * THREADS <= TILE_ROWS * STEP * 4 || {{ n }} * THREADS + t < TILE_ROWS * STEP * 4 {
            set_x_tile(({{ n }} * THREADS + t) / (STEP * 4) * PITCH + t % (STEP * 4), x{{ n }});
        }
        {% endfor %}
        workgroupBarrier();

        if base + STEP < CHUNKS {
            {% for n in range(weight_loads) %}
            raw{{ n }} = load_{{ format }}(start{{ n }}, min(base + STEP + t % STEP, CHUNKS - 1));
            {% endfor %}
            {% for n in range(input_loads) %}
            x{{ n }} = load_input(t, row{{ n }}, base + STEP);
            {% endfor %}
        }
        {% for k in range(step * 32 // side // parts) %}
        {
            let column = ({{ k }} * PARTS + part) * (SIDE / 8);
            {% for j in range(output_fragments) %}
            let w{{ j }} = coopLoad<Right>(&w_tile[HALVES * (w_block + {{ j }} * SIDE * PITCH + column)], HALVES * PITCH);
            {% endfor %}
            {% for i in range(row_fragments) %}
            let a{{ i }} = coopLoadT<Left>(&x_tile[HALVES * (x_block + {{ i }} * SIDE * PITCH + column)], HALVES * PITCH);
            {% for j in range(output_fragments) %}
            sums{{ i }}_{{ j }} = coopMultiplyAdd(a{{ i }}, w{{ j }}, sums{{ i }}_{{ j }});
            {% endfor %}
            {% endfor %}
        }
        {% endfor %}
        workgroupBarrier();
    }

    {% for i in range(row_fragments) %}
    {% for j in range(output_fragments) %}
    coopStoreT(sums{{ i }}_{{ j }}, &results[subgroup * SIDE * SIDE], SIDE);
    finish{{ index }}(t, first + {{ j }} * SIDE, tile * TILE_ROWS + {{ i }} * SIDE);
    {% endfor %}
    {% endfor %}
}

// Writes out the fragments in `results`, which begin at `first` and `first_place` within their blocks.
fn finish{{ index }}(t: u32, first: u32, first_place: u32) {
    workgroupBarrier();
    {% set writes = (row_blocks * output_blocks * side * side + threads - 1) // threads %}
    {% for n in range(writes) %}
    let at{{ n }} = ({{ n }} * THREADS + t) % (BLOCKS * SIDE * SIDE);
    let place{{ n }} = first_place + at{{ n }} / (SIDE * SIDE) % ROW_BLOCKS * BLOCK_ROWS + at{{ n }} / SIDE % SIDE;
    let output{{ n }} = first + at{{ n }} / (SIDE * SIDE * ROW_BLOCKS) * BLOCK_OUTPUTS + at{{ n }} % SIDE;
    let factor{{ n }} = bitcast<f32>(staged[input_row(place{{ n }}) * {{ staged_quads }} + 4 * CHUNKS].x);
    let sum{{ n }} = 0.0{% for part in range(parts) %} + results[at{{ n }} + {{ part }} * BLOCKS * SIDE * SIDE]{% endfor %};
    {# Experts have no addend, so a spare place reads nothing. #}
    let value{{ n }} = sum{{ n }} * row_factors[output{{ n }} % TILE_OUTPUTS] * factor{{ n }} + addend{{ index }}(output_row(place{{ n }}), output{{ n }});
    {% endfor %}
    {% for n in range(writes) %}
    if is_taken(place{{ n }}) { store{{ index }}(output_row(place{{ n }}), output{{ n }}, value{{ n }}); }
    {% endfor %}
    workgroupBarrier();
}

{% endfor %}
@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(workgroup_id) group: vec3<u32>,
) {
    // THREADS allows for the largest subgroups. With smaller ones, the spare subgroups repeat the others' work.
    {% for segment in segments %}
    if group.y - {{ segment.first_group }} < {{ segment.groups }} && has_tile(group.x) {
        let first = (group.y - {{ segment.first_group }}) * TILE_OUTPUTS;
        segment{{ loop.index0 }}(t, subgroup % (BLOCKS * PARTS), first, group.x);
    }
    {% endfor %}
}
