// GEMM on cooperative matrices (tensor cores): multiplies many tokens with one or more weight matrices. The factors
// are f16 and the sums are f32.
//
// A workgroup computes a tile of TILE_TOKENS by TILE_OUTPUTS. In each step it dequantizes STEP chunks of the tile's
// weights, and copies as many of its activations, into workgroup memory, while the next step's are prefetched into
// registers. Each subgroup multiplies one block of the tile, which is a few fragments of SIDE by SIDE. Where the tile
// is small, K_SPLITS subgroups share a block and each takes a part of every step's columns (split-K). Their sums
// meet in the epilogue.
{% from "parts/unroll" import unroll %}
{% from "parts/fragments" import declarations, halves %}
{% from "parts/dequantize" import declare_weights %}
{% from "parts/activations_buffer" import declare_activations %}
{% from "parts/segments" import declare_segments %}
{% from "parts/experts" import declare_tile_map %}

enable f16;
enable wgpu_cooperative_matrix;
{{ declarations(side, wide) }}

const THREADS = {{ threads }}u;
const STEP = {{ tile.step }}u;
const TOKEN_BLOCKS = {{ tile.token_blocks }}u;
const OUTPUT_BLOCKS = {{ tile.output_blocks }}u;
const K_SPLITS = {{ tile.k_splits }}u;
const BLOCK_TOKENS = {{ tile.token_fragments }} * SIDE;
const BLOCK_OUTPUTS = {{ tile.output_fragments }} * SIDE;
// What each thread does: the chunks of weights and the quads of activations that it loads in a step, and the
// outputs that it stores for each fragment of a block.
const WEIGHT_LOADS = {{ weight_loads }}u;
const INPUT_LOADS = {{ input_loads }}u;
const STORES = {{ stores }}u;

const BLOCKS = TOKEN_BLOCKS * OUTPUT_BLOCKS;
const TILE_TOKENS = TOKEN_BLOCKS * BLOCK_TOKENS;
const TILE_OUTPUTS = OUTPUT_BLOCKS * BLOCK_OUTPUTS;
const FRAGMENT = SIDE * SIDE;
// A step's columns of one row, in quads of eight f16.
const STEP_QUADS = STEP * 4;
// One quad of padding keeps a fragment's rows in different banks.
const PITCH = STEP_QUADS + 1;

{{ declare_weights(operands.formats, operands.chunks) }}
{{ declare_activations(operands.activations) }}
{{ declare_segments(operands) }}
{{ declare_tile_map(operands.experts) }}

{{ halves("w_tile", "TILE_OUTPUTS * PITCH", wide) }}
{{ halves("x_tile", "TILE_TOKENS * PITCH", wide) }}
// One fragment of each subgroup, on its way to the epilogue.
var<workgroup> results: array<f32, BLOCKS * K_SPLITS * FRAGMENT>;
// The row factor of each of the tile's outputs. They load at the start, so that the epilogue does not wait for them.
var<workgroup> row_factors: array<f32, TILE_OUTPUTS>;

// The thread's quad of input row `row` for the step at chunk `base`. Zeros pad the last step.
fn load_input(t: u32, row: u32, base: u32) -> vec4<u32> {
    let quad = base * 4 + t % STEP_QUADS;
    if CHUNKS % STEP != 0 {
        if quad >= CHUNKS * 4 { return vec4(0u); }
    }
    return load_halves(row, quad);
}

// Writes a chunk of dequantized weights into `w_tile`, from quad `at`.
fn store_weights(at: u32, w: array<vec4<f32>, 8>) {
    set_w_tile(at, to_halves(w[0], w[1]));
    set_w_tile(at + 1, to_halves(w[2], w[3]));
    set_w_tile(at + 2, to_halves(w[4], w[5]));
    set_w_tile(at + 3, to_halves(w[6], w[7]));
}

{% for segment in operands.segments %}
{% set N = loop.index0 %}
{% set F = segment.format %}
// Computes the outputs from `first` of the tokens in `tile`.
fn multiply_{{ N }}(t: u32, subgroup: u32, first: u32, tile: u32) {
    const segment = SEGMENT_{{ N }};
    let split = subgroup / BLOCKS;
    let x_block = subgroup % TOKEN_BLOCKS * BLOCK_TOKENS * PITCH;
    let w_block = subgroup / TOKEN_BLOCKS % OUTPUT_BLOCKS * BLOCK_OUTPUTS * PITCH;
    {% for i in range(tile.token_fragments) %}
    {% for j in range(tile.output_fragments) %}
    var sums{{ i }}_{{ j }} = Sums();
    {% endfor %}
    {% endfor %}

    var starts: array<u32, WEIGHT_LOADS>;
    var packed: array<{{ F }}, WEIGHT_LOADS>;
    {% call unroll("n", weight_loads) %}
    starts[n] = weight_row(segment, 0, expert_row(tile), first + (n * THREADS + t) / STEP % TILE_OUTPUTS);
    packed[n] = load_{{ F }}(starts[n], min(t % STEP, CHUNKS - 1));
    {% endcall %}
    var rows: array<u32, INPUT_LOADS>;
    var inputs: array<vec4<u32>, INPUT_LOADS>;
    {% call unroll("n", input_loads) %}
    rows[n] = input_row(tile * TILE_TOKENS + (n * THREADS + t) / STEP_QUADS % TILE_TOKENS);
    inputs[n] = load_input(t, rows[n], 0);
    {% endcall %}
    for (var output = t; output < TILE_OUTPUTS; output += THREADS) {
        row_factors[output] = row_factor(segment, 0, expert_row(tile), first + output);
    }

    for (var base = 0u; base < CHUNKS; base += STEP) {
        // Move this step from registers to workgroup memory. Only a thread's last load can fall outside the tile.
        {% call unroll("n", weight_loads) %}
        let output = (n * THREADS + t) / STEP;
        if (n + 1) * THREADS <= TILE_OUTPUTS * STEP || output < TILE_OUTPUTS {
            store_weights(output * PITCH + t % STEP * 4, dequantize_{{ F }}(packed[n], min(base + t % STEP, CHUNKS - 1)));
        }
        {% endcall %}
        {% call unroll("n", input_loads) %}
        let quad = n * THREADS + t;
        if (n + 1) * THREADS <= TILE_TOKENS * STEP_QUADS || quad < TILE_TOKENS * STEP_QUADS {
            set_x_tile(quad / STEP_QUADS * PITCH + t % STEP_QUADS, inputs[n]);
        }
        {% endcall %}
        workgroupBarrier();

        // Prefetch the next step.
        if base + STEP < CHUNKS {
            {% call unroll("n", weight_loads) %}
            packed[n] = load_{{ F }}(starts[n], min(base + STEP + t % STEP, CHUNKS - 1));
            {% endcall %}
            {% call unroll("n", input_loads) %}
            inputs[n] = load_input(t, rows[n], base + STEP);
            {% endcall %}
        }

        {% call unroll("k", k_fragments) %}
        let column = (k * K_SPLITS + split) * (SIDE / 8);
        {% for j in range(tile.output_fragments) %}
        let w{{ j }} = coopLoad<Right>(&w_tile[HALVES * (w_block + {{ j }} * SIDE * PITCH + column)], HALVES * PITCH);
        {% endfor %}
        {% for i in range(tile.token_fragments) %}
        let x{{ i }} = coopLoadT<Left>(&x_tile[HALVES * (x_block + {{ i }} * SIDE * PITCH + column)], HALVES * PITCH);
        {% for j in range(tile.output_fragments) %}
        sums{{ i }}_{{ j }} = coopMultiplyAdd(x{{ i }}, w{{ j }}, sums{{ i }}_{{ j }});
        {% endfor %}
        {% endfor %}
        {% endcall %}
        workgroupBarrier();
    }

    {% for i in range(tile.token_fragments) %}
    {% for j in range(tile.output_fragments) %}
    coopStoreT(sums{{ i }}_{{ j }}, &results[subgroup * FRAGMENT], SIDE);
    finish_{{ N }}(t, first + {{ j }} * SIDE, tile * TILE_TOKENS + {{ i }} * SIDE);
    {% endfor %}
    {% endfor %}
}

// The epilogue of the fragments in `results`. The first block's fragment begins at `first` and `first_position`.
fn finish_{{ N }}(t: u32, first: u32, first_position: u32) {
    workgroupBarrier();
    // All loads come before the first store, so that they are in flight together.
    var positions: array<u32, STORES>;
    var outputs: array<u32, STORES>;
    var values: array<f32, STORES>;
    {% call unroll("n", stores) %}
    let at = (n * THREADS + t) % (BLOCKS * FRAGMENT);
    positions[n] = first_position + at / FRAGMENT % TOKEN_BLOCKS * BLOCK_TOKENS + at / SIDE % SIDE;
    outputs[n] = first + at / (FRAGMENT * TOKEN_BLOCKS) * BLOCK_OUTPUTS + at % SIDE;
    let factor = input_factor(input_row(positions[n]));
    // An MoE matmul has no addend, so a position that is not filled reads nothing here.
    values[n] = sum_of_splits(at) * row_factors[outputs[n] % TILE_OUTPUTS] * factor + addend_{{ N }}(output_row(positions[n]), outputs[n]);
    {% endcall %}
    {% call unroll("n", stores) %}
    if is_filled(positions[n]) { store_{{ N }}(output_row(positions[n]), outputs[n], values[n]); }
    {% endcall %}
    workgroupBarrier();
}

{% endfor %}
fn sum_of_splits(at: u32) -> f32 {
    var sum = 0.0;
    {% call unroll("split", tile.k_splits) %}
    sum += results[at + split * BLOCKS * FRAGMENT];
    {% endcall %}
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(workgroup_id) group: vec3<u32>,
) {
    // THREADS allows for the largest subgroups. With smaller ones, the spare subgroups repeat the others' work.
    {% for N in range(operands.segments | length) %}
    if group.y - SEGMENT_{{ N }}.first_workgroup < SEGMENT_{{ N }}.workgroups && has_tile(group.x) {
        let first = (group.y - SEGMENT_{{ N }}.first_workgroup) * TILE_OUTPUTS;
        multiply_{{ N }}(t, subgroup % (BLOCKS * K_SPLITS), first, group.x);
    }
    {% endfor %}
}
