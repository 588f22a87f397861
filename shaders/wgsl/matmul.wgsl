// GEMM without cooperative matrices: multiplies many tokens with one or more weight matrices.
//
// This is a tiled GEMM with register blocking. A workgroup computes TILE_TOKENS tokens by TILE_OUTPUTS outputs. In each
// step it dequantizes STEP chunks of the tile's weights, and copies as many of its activations, into workgroup memory.
// It then starts to load the next step, while each thread accumulates THREAD_TOKENS tokens by THREAD_OUTPUTS outputs in
// registers. The tiles hold int8 (for packed dot products), f16 or f32. Tiles of f16 halve the traffic to workgroup
// memory, but the arithmetic stays f32.
{% from "parts/unroll" import unroll %}
{% from "parts/dequantize" import declare_weights %}
{% from "parts/dot" import declare_dots %}
{% from "parts/activations_buffer" import declare_activations %}
{% from "parts/segments" import declare_segments %}
{% from "parts/experts" import declare_tile_map %}
{% from "parts/gemm_tiles" import declare_float_tiles, declare_int8_tiles %}
{% set encoding = operands.activations.encoding %}

{% if encoding == "f16" %}
enable f16;
{% endif %}

// A thread's outputs are OUTPUT_THREADS apart, and its tokens are TOKEN_THREADS apart.
const OUTPUT_THREADS = {{ tile.output_threads }}u;
const TOKEN_THREADS = {{ tile.token_threads }}u;
const THREAD_OUTPUTS = {{ tile.thread_outputs }}u;
const THREAD_TOKENS = {{ tile.thread_tokens }}u;
const STEP = {{ tile.step }}u;
// The chunks of weights, and of activations, that a thread loads in a step.
const WEIGHT_LOADS = {{ weight_loads }}u;
const INPUT_LOADS = {{ input_loads }}u;

const THREADS = OUTPUT_THREADS * TOKEN_THREADS;
const TILE_OUTPUTS = OUTPUT_THREADS * THREAD_OUTPUTS;
const TILE_TOKENS = TOKEN_THREADS * THREAD_TOKENS;
// A tile has a slot for each chunk of each row, at `chunk * PITCH + row`. The padding puts a row's chunks in different banks.
const W_PITCH = TILE_OUTPUTS + {{ padding }};
const X_PITCH = TILE_TOKENS + {{ padding }};
const W_SLOTS = STEP * W_PITCH;
const X_SLOTS = STEP * X_PITCH;

alias Sums = array<array<f32, THREAD_OUTPUTS>, THREAD_TOKENS>;

{{ declare_weights(operands.formats, operands.chunks) }}
{{ declare_dots(operands.formats, encoding) }}
{{ declare_activations(operands.activations) }}
{{ declare_segments(operands) }}
{{ declare_tile_map(operands.experts) }}
{% if encoding == "int8" %}
{{ declare_int8_tiles(operands.formats, tile) }}
{% else %}
{{ declare_float_tiles(operands.formats, tile, encoding) }}
{% endif %}

// The tile's weight row, and its token, of which thread t loads a chunk as its `n`th. The activations start at the last
// thread, because the first threads may have more weights to load.
fn loaded_output(t: u32, n: u32) -> u32 {
    return (n * THREADS + t) / STEP;
}

fn loaded_token(t: u32, n: u32) -> u32 {
    return (n * THREADS + THREADS - 1 - t) / STEP;
}

{# Starts the loads of the step at `first_chunk`. Chunks past the end of a row repeat the last one. #}
{% macro load_step(F, first_chunk) %}
let chunk = min({{ first_chunk }} + t % STEP, CHUNKS - 1);
{% call unroll("n", weight_loads) %}
if loaded_output(t, n) < TILE_OUTPUTS { packed[n] = load_{{ F }}(starts[n], chunk); }
{% endcall %}
{% call unroll("n", input_loads) %}
if loaded_token(t, n) < TILE_TOKENS { inputs[n] = load_inputs(rows[n], chunk); }
{% endcall %}
{% endmacro %}
{% for segment in operands.segments %}
{% set N = loop.index0 %}
{% set F = segment.format %}
// Computes the outputs from `first` of the tokens in `tile`.
fn multiply_{{ N }}(t: u32, first: u32, tile: u32) {
    const segment = SEGMENT_{{ N }};
    // Each 32 threads take 8 outputs of 4 tokens, and neighbours share an output. Their loads from the tiles then merge best.
    let output = t / 2 % 8 + t / 32 % (OUTPUT_THREADS / 8) * 8;
    let token = t % 2 + t / 16 % 2 * 2 + t / (4 * OUTPUT_THREADS) % (TOKEN_THREADS / 4) * 4;

    var starts: array<u32, WEIGHT_LOADS>;
    var packed: array<{{ F }}, WEIGHT_LOADS>;
    {% call unroll("n", weight_loads) %}
    starts[n] = weight_row(segment, 0, expert_row(tile), first + loaded_output(t, n));
    {% endcall %}
    var rows: array<u32, INPUT_LOADS>;
    var inputs: array<Inputs, INPUT_LOADS>;
    {% call unroll("n", input_loads) %}
    rows[n] = input_row(tile * TILE_TOKENS + loaded_token(t, n) % TILE_TOKENS);
    {% endcall %}
    {{ load_step(F, "0") }}

    var sums = Sums();
    for (var base = 0u; base < CHUNKS; base += STEP) {
        {% call unroll("n", weight_loads) %}
        if loaded_output(t, n) < TILE_OUTPUTS {
            put_weights_{{ F }}(t % STEP * W_PITCH + loaded_output(t, n), packed[n], min(base + t % STEP, CHUNKS - 1));
        }
        {% endcall %}
        {% call unroll("n", input_loads) %}
        if loaded_token(t, n) < TILE_TOKENS { put_inputs(t % STEP * X_PITCH + loaded_token(t, n), inputs[n]); }
        {% endcall %}
        workgroupBarrier();

        if base + STEP < CHUNKS {
            {{ load_step(F, "base + STEP") }}
        }
        // A constant bound lets a browser's compiler drop its checks of the loop and of the indices.
        for (var chunk = 0u; chunk < STEP; chunk++) {
            if CHUNKS % STEP == 0 || base + chunk < CHUNKS {
                accumulate_{{ F }}(chunk * W_PITCH + output, chunk * X_PITCH + token, &sums);
            }
        }
        workgroupBarrier();
    }

    var row_factors: array<f32, THREAD_OUTPUTS>;
    {% call unroll("i", tile.thread_outputs) %}
    row_factors[i] = row_factor(segment, 0, expert_row(tile), first + output + i * OUTPUT_THREADS);
    {% endcall %}
    {% call unroll("j", tile.thread_tokens) %}
    finish_{{ N }}(tile * TILE_TOKENS + token + j * TOKEN_THREADS, first + output, sums[j], row_factors);
    {% endcall %}
}

// The epilogue of a thread's outputs of one token.
fn finish_{{ N }}(position: u32, first: u32, sums: array<f32, THREAD_OUTPUTS>, row_factors: array<f32, THREAD_OUTPUTS>) {
    if !is_filled(position) { return; }
    let row = output_row(position);
    let factor = {{ "input_factor(input_row(position))" if encoding == "f16" else "1.0" }};
    // All loads come before the first store, so that they are in flight together.
    var results: array<f32, THREAD_OUTPUTS>;
    {% call unroll("i", tile.thread_outputs) %}
    results[i] = sums[i] * row_factors[i] * factor + addend_{{ N }}(row, first + i * OUTPUT_THREADS);
    {% endcall %}
    {% call unroll("i", tile.thread_outputs) %}
    store_{{ N }}(row, first + i * OUTPUT_THREADS, results[i]);
    {% endcall %}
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
