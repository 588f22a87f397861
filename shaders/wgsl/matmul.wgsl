// GEMM without cooperative matrices: multiplies many tokens with one or more weight matrices.
//
// This is a tiled GEMM with register blocking. A workgroup computes a tile of 32 tokens by 64 outputs. In each step
// it dequantizes STEP chunks of the tile's weights, and copies as many of its activations, into workgroup memory.
// Each thread then accumulates 4 tokens by 4 outputs in registers. The tiles hold int8 (for packed dot products),
// f16 or f32. Tiles of f16 halve the traffic to workgroup memory, but the arithmetic stays f32.
{% from "parts/unroll" import unroll %}
{% from "parts/dequantize" import declare_weights %}
{% from "parts/dot" import declare_dots %}
{% from "parts/activations_buffer" import declare_activations %}
{% from "parts/segments" import declare_segments %}
{% from "parts/experts" import declare_tile_map %}
{% set encoding = operands.activations.encoding %}

{% if encoding == "f16" %}
enable f16;
{% endif %}

const THREADS = 128u;
const TILE_TOKENS = 32u;
const TILE_OUTPUTS = 64u;
const STEP = {{ 1 if encoding == "f32" else 2 }}u;

{{ declare_weights(operands.formats, operands.chunks) }}
{{ declare_dots(operands.formats, encoding) }}
{{ declare_activations(operands.activations) }}
{{ declare_segments(operands) }}
{{ declare_tile_map(operands.experts) }}

// Each encoding declares the tiles, and two functions for each weight format F:
//   fill_tiles_F   loads the step at chunk `base`, from the weight row at quad `start` and from input row `row`
//   accumulate_F   adds that step to `sums`, where sums[j][i] is output `output + 16 * i` of token `token + 8 * j`
{% if encoding == "int8" %}
var<workgroup> w_tile: array<Int8Weights, STEP * TILE_OUTPUTS>;
var<workgroup> x_tile: array<Inputs, STEP * TILE_TOKENS>;
{% else %}
// The tiles hold the first quad of every row, then the second quad, and so on.
var<workgroup> w_tile: array<vec4<{{ encoding }}>, 8 * STEP * TILE_OUTPUTS>;
var<workgroup> x_tile: array<vec4<{{ encoding }}>, 8 * STEP * TILE_TOKENS>;
{% endif %}

{% for format in operands.formats %}
{% set F = format.name %}
fn fill_tiles_{{ F }}(t: u32, start: u32, row: u32, base: u32) {
    {% if encoding == "int8" %}
    let chunk = min(base + t / TILE_OUTPUTS, CHUNKS - 1);
    w_tile[t] = unpack_{{ F }}(load_{{ F }}(start, chunk), chunk);
    if t < STEP * TILE_TOKENS {
        x_tile[t] = load_inputs(row, min(base + t / TILE_TOKENS, CHUNKS - 1));
    }
    {% elif encoding == "f16" %}
    let chunk = min(base + t / TILE_OUTPUTS, CHUNKS - 1);
    let w = dequantize_{{ F }}(load_{{ F }}(start, chunk), chunk);
    {% call unroll("quad", 8) %}
    w_tile[(t / TILE_OUTPUTS * 8 + quad) * TILE_OUTPUTS + t % TILE_OUTPUTS] = vec4<f16>(w[quad]);
    {% endcall %}
    for (var index = t / TILE_TOKENS; index < 4 * STEP; index += THREADS / TILE_TOKENS) {
        let x = load_halves(row, min(4 * base + index, 4 * CHUNKS - 1));
        x_tile[2 * index * TILE_TOKENS + t % TILE_TOKENS] = vec4<f16>(vec4(unpack2x16float(x.x), unpack2x16float(x.y)));
        x_tile[(2 * index + 1) * TILE_TOKENS + t % TILE_TOKENS] = vec4<f16>(vec4(unpack2x16float(x.z), unpack2x16float(x.w)));
    }
    {% else %}
    if t < TILE_OUTPUTS {
        let w = dequantize_{{ F }}(load_{{ F }}(start, base), base);
        {% call unroll("quad", 8) %}
        w_tile[quad * TILE_OUTPUTS + t] = w[quad];
        {% endcall %}
    } else if t < TILE_OUTPUTS + TILE_TOKENS {
        let x = load_inputs(row, base);
        {% call unroll("quad", 8) %}
        x_tile[quad * TILE_TOKENS + t - TILE_OUTPUTS] = x[quad];
        {% endcall %}
    }
    {% endif %}
}

fn accumulate_{{ F }}(output: u32, token: u32, base: u32, sums: ptr<function, array<vec4<f32>, 4>>) {
    {% if encoding == "int8" %}
    for (var step = 0u; step < min(STEP, CHUNKS - base); step++) {
        let at = step * TILE_OUTPUTS + output;
        let w0 = w_tile[at];
        let w1 = w_tile[at + 16];
        let w2 = w_tile[at + 32];
        let w3 = w_tile[at + 48];
        {% call unroll("j", 4) %}
        let x = x_tile[step * TILE_TOKENS + token + 8 * j];
        (*sums)[j] += vec4(dot_{{ F }}(w0, x), dot_{{ F }}(w1, x), dot_{{ F }}(w2, x), dot_{{ F }}(w3, x));
        {% endcall %}
    }
    {% else %}
    // Where every step is whole, a constant bound lets the driver unroll the loop.
    for (var quad = 0u; quad < 8 * {{ "min(STEP, CHUNKS - base)" if encoding == "f16" and operands.chunks is odd else "STEP" }}; quad++) {
        let at = quad * TILE_OUTPUTS + output;
        let w = mat4x4(vec4<f32>(w_tile[at]), vec4<f32>(w_tile[at + 16]), vec4<f32>(w_tile[at + 32]), vec4<f32>(w_tile[at + 48]));
        {% call unroll("j", 4) %}
        (*sums)[j] += vec4<f32>(x_tile[quad * TILE_TOKENS + token + 8 * j]) * w;
        {% endcall %}
    }
    {% endif %}
}

{% endfor %}
{% for segment in operands.segments %}
{% set N = loop.index0 %}
// Computes the outputs from `first` of the tokens in `tile`.
fn multiply_{{ N }}(t: u32, first: u32, tile: u32) {
    const segment = SEGMENT_{{ N }};
    let output = t % 16;
    let token = t / 16;
    let start = weight_row(segment, 0, expert_row(tile), first + t % TILE_OUTPUTS);
    let row = input_row(tile * TILE_TOKENS + t % TILE_TOKENS);
    var sums = array<vec4<f32>, 4>();
    for (var base = 0u; base < CHUNKS; base += STEP) {
        fill_tiles_{{ segment.format }}(t, start, row, base);
        workgroupBarrier();
        accumulate_{{ segment.format }}(output, token, base, &sums);
        workgroupBarrier();
    }

    var row_factors: vec4<f32>;
    {% call unroll("i", 4) %}
    row_factors[i] = row_factor(segment, 0, expert_row(tile), first + output + 16 * i);
    {% endcall %}
    {% call unroll("j", 4) %}
    finish_{{ N }}(tile * TILE_TOKENS + token + 8 * j, first + output, sums[j] * row_factors);
    {% endcall %}
}

// The epilogue of one token's four outputs.
fn finish_{{ N }}(position: u32, first_output: u32, sums: vec4<f32>) {
    let results = sums{{ " * input_factor(input_row(position))" if encoding == "f16" else "" }};
    for (var i = 0u; i < 4 && is_filled(position); i++) {
        let row = output_row(position);
        let output = first_output + 16 * i;
        store_{{ N }}(row, output, results[i] + addend_{{ N }}(row, output));
    }
}

{% endfor %}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    {% for N in range(operands.segments | length) %}
    if group.y - SEGMENT_{{ N }}.first_workgroup < SEGMENT_{{ N }}.workgroups && has_tile(group.x) {
        multiply_{{ N }}(t, (group.y - SEGMENT_{{ N }}.first_workgroup) * TILE_OUTPUTS, group.x);
    }
    {% endfor %}
}
