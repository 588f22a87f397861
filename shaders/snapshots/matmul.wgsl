// Generated from wgsl/matmul.wgsl for the dispatch `matmul_int8 1024x8192 Q4_K norm+`.

// GEMM without cooperative matrices: multiplies many tokens with one or more weight matrices.
//
// This is a tiled GEMM with register blocking. A workgroup computes TILE_TOKENS tokens by TILE_OUTPUTS outputs. In each
// step it dequantizes STEP chunks of the tile's weights, and copies as many of its activations, into workgroup memory.
// It then starts to load the next step, while each thread accumulates THREAD_TOKENS tokens by THREAD_OUTPUTS outputs in
// registers. The tiles hold int8 (for packed dot products), f16 or f32. Tiles of f16 halve the traffic to workgroup
// memory, but the arithmetic stays f32.

// A thread's outputs are OUTPUT_THREADS apart, and its tokens are TOKEN_THREADS apart.
const OUTPUT_THREADS = 16u;
const TOKEN_THREADS = 8u;
const THREAD_OUTPUTS = 4u;
const THREAD_TOKENS = 4u;
const STEP = 2u;
// The chunks of weights, and of activations, that a thread loads in a step.
const WEIGHT_LOADS = 1u;
const INPUT_LOADS = 1u;

const THREADS = OUTPUT_THREADS * TOKEN_THREADS;
const TILE_OUTPUTS = OUTPUT_THREADS * THREAD_OUTPUTS;
const TILE_TOKENS = TOKEN_THREADS * THREAD_TOKENS;
// A tile has a slot for each chunk of each row, at `chunk * PITCH + row`. The padding puts a row's chunks in different banks.
const W_PITCH = TILE_OUTPUTS + 4;
const X_PITCH = TILE_TOKENS + 4;
const W_SLOTS = STEP * W_PITCH;
const X_SLOTS = STEP * X_PITCH;

alias Sums = array<array<f32, THREAD_OUTPUTS>, THREAD_TOKENS>;

// Dequantization. Weights are read in chunks of 32. A repacked row is a run of planes, each with an entry for
// every chunk, so that neighbouring threads read neighbouring words. The planes are, in order:
//   - the codes, in planes of four words (a quad) and then in planes of one word;
//   - a scale of two or four bytes;
//   - in formats with super-blocks of 256, a word for every eight chunks with the super-block's scale and minimum.
//
// A row is stored multiplied by a power of two, so that none of its f16 values is subnormal. Whatever is computed
// from a row must be multiplied by the row factor, which undoes that.

const CHUNKS = 32u;

@group(0) @binding(0) var<storage, read> weights: array<vec4<u32>>;

// A chunk of quantized weights as 32 signed bytes. A weight is `scale * byte - min`, and each half of the chunk
// has its own scale and min.
struct Int8Weights {
    low: vec4<u32>,
    high: vec4<u32>,
    scales: vec2<f32>,
    mins: vec2<f32>,
}

// Word `word` of the row that starts at quad `row`.
fn weight_word(row: u32, word: u32) -> u32 {
    return weights[row + word / 4][word % 4];
}

// The row factor in word `word` of the buffer.
fn load_row_factor(word: u32) -> f32 {
    return bitcast<f32>(weight_word(0, word));
}

// Converts four signed bytes by setting each in the mantissa of 2^23, which is several times faster than a cast.
fn bytes_to_floats(word: u32) -> vec4<f32> {
    let bytes = (vec4(word ^ 0x80808080u) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    return bitcast<vec4<f32>>(bytes | vec4(0x4b000000u)) - 8388736.0;
}

// The two lowest bytes of `word`, which are signed.
fn scale_bytes(word: u32) -> vec2<f32> {
    return vec2<f32>(bitcast<vec2<i32>>(vec2(word << 24, word << 16)) >> vec2(24u));
}

struct Q4_K {
    quad0: vec4<u32>,
    scale: u32,
    super_block: u32,
}

fn load_Q4_K(row: u32, chunk: u32) -> Q4_K {
    const SCALE_PLANE = 4 * CHUNKS;
    const SCALES_PER_WORD = 2u;
    const HAS_SUPER_BLOCKS = true;
    var packed: Q4_K;
    packed.quad0 = weights[row + 0 * CHUNKS + chunk];
    packed.scale = weight_word(row, SCALE_PLANE + chunk / SCALES_PER_WORD);
    if HAS_SUPER_BLOCKS {
        packed.super_block = weight_word(row, SCALE_PLANE + CHUNKS / 2 + chunk / 8);
    }
    return packed;
}

fn unpack_Q4_K(packed: Q4_K, chunk: u32) -> Int8Weights {
    var w: Int8Weights;
    w.low[0] = ((packed.quad0.x >> 0) & 0x0f0f0f0fu);
    w.low[1] = ((packed.quad0.y >> 0) & 0x0f0f0f0fu);
    w.low[2] = ((packed.quad0.z >> 0) & 0x0f0f0f0fu);
    w.low[3] = ((packed.quad0.w >> 0) & 0x0f0f0f0fu);
    w.high[0] = ((packed.quad0.x >> 4) & 0x0f0f0f0fu);
    w.high[1] = ((packed.quad0.y >> 4) & 0x0f0f0f0fu);
    w.high[2] = ((packed.quad0.z >> 4) & 0x0f0f0f0fu);
    w.high[3] = ((packed.quad0.w >> 4) & 0x0f0f0f0fu);

    let scale = packed.scale >> (chunk % 2 * 16);
    let super_block = unpack2x16float(packed.super_block);
    let scale_and_min = scale_bytes(scale);
    w.scales = vec2(super_block.x * scale_and_min.x);
    w.mins = vec2(super_block.y * scale_and_min.y);

    return w;
}

fn dequantize_Q4_K(packed: Q4_K, chunk: u32) -> array<vec4<f32>, 8> {
    const HEADROOM = 1.0;
    let w = unpack_Q4_K(packed, chunk);
    let scales = w.scales * (1.0 / HEADROOM);
    let mins = w.mins * (1.0 / HEADROOM);
    return array(
        bytes_to_floats(w.low.x) * scales[0] - mins[0],
        bytes_to_floats(w.low.y) * scales[0] - mins[0],
        bytes_to_floats(w.low.z) * scales[0] - mins[0],
        bytes_to_floats(w.low.w) * scales[0] - mins[0],
        bytes_to_floats(w.high.x) * scales[1] - mins[1],
        bytes_to_floats(w.high.y) * scales[1] - mins[1],
        bytes_to_floats(w.high.z) * scales[1] - mins[1],
        bytes_to_floats(w.high.w) * scales[1] - mins[1],
    );
}

// A chunk of activations, quantized to 32 signed bytes with one scale.
struct Inputs {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: f32,
    // The sum of the bytes, which a weight's minimum multiplies.
    sum: f32,
}

// Adds the dot product of 16 signed bytes to `sum`, with packed dot instructions (DP4A).
fn dot16(a: vec4<u32>, b: vec4<u32>, sum: i32) -> i32 {
    return sum + dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

// A dot product with these bytes sums the activations.
const ONES = vec4(0x01010101u);

fn dot_Q4_K(w: Int8Weights, x: Inputs) -> f32 {
    const HAS_MIN = true;
    var sum = w.scales.x * f32(dot16(w.high, x.high, dot16(w.low, x.low, 0)));
    if HAS_MIN {
        sum -= w.mins.x * x.sum;
    }
    return sum * x.scale;
}

@group(0) @binding(1) var<storage, read> activations: array<vec4<u32>>;

const ROW_QUADS = 80u;

fn load_inputs(row: u32, chunk: u32) -> Inputs {
    let start = row * ROW_QUADS;
    let at = start + 2 * CHUNKS + chunk / 2;
    let scale = bitcast<f32>(activations[at][chunk % 2 * 2]);
    let sum = bitcast<f32>(activations[at][chunk % 2 * 2 + 1]);
    return Inputs(activations[start + chunk], activations[start + CHUNKS + chunk], scale, sum);
}

// A segment is a run of weight rows in one format, from one or more matrices. Each row makes one output.
struct Segment {
    outputs: u32,
    // The segment's workgroups along the second axis of the grid.
    first_workgroup: u32,
    workgroups: u32,
    // The length of a weight row in quads.
    row_quads: u32,
    // The first quad of the weights, and the first word of their row factors. With a fused gate, x is for the gate
    // matrix and y for the up matrix.
    first_quad: vec2<u32>,
    first_factor: vec2<u32>,
    headroom: f32,
}

// The first quad of the weights of `output`. `matrix` is 1 for the up matrix of a fused gate, and otherwise 0.
// `expert_row` is the first weight row of an MoE matmul's expert, and otherwise 0.
fn weight_row(segment: Segment, matrix: u32, expert_row: u32, output: u32) -> u32 {
    let first = select(segment.first_quad.x, segment.first_quad.y, matrix == 1);
    return first + (expert_row + min(output, segment.outputs - 1)) * segment.row_quads;
}

// The factor by which the dot product with that weight row must be multiplied.
fn row_factor(segment: Segment, matrix: u32, expert_row: u32, output: u32) -> f32 {
    let first = select(segment.first_factor.x, segment.first_factor.y, matrix == 1);
    return load_row_factor(first + expert_row + min(output, segment.outputs - 1)) * segment.headroom;
}

const SEGMENT_0 = Segment(
    8192, 0, 128, 37,
    vec2(0u, 0u),
    vec2(1212416u, 1212416u),
    1.0,
);

@group(0) @binding(2) var<storage, read_write> out0: array<f32>;
@group(0) @binding(3) var<storage, read_write> out1: array<f32>;

// The epilogue adds the bias and the residual to an output.
fn addend_0(row: u32, output: u32) -> f32 {
    var sum = 0.0;
    return sum;
}

// Stores an output in the buffer of its matrix, and drops one that is past the end of the segment.
fn store_0(row: u32, output: u32, value: f32) {
    if output - 0 < 4096 {
        out0[row * 4096 + output - 0 + 0] = value;
    }
    if output - 4096 < 4096 {
        out1[row * 4096 + output - 4096 + 0] = value;
    }
}

// Without MoE, a position in the tiles is simply a token.
fn output_row(position: u32) -> u32 { return position; }
fn is_filled(position: u32) -> bool { return true; }
fn input_row(position: u32) -> u32 { return position; }

fn has_tile(tile: u32) -> bool { return true; }
fn expert_row(tile: u32) -> u32 { return 0u; }

var<workgroup> w_bytes: array<vec4<u32>, 2 * W_SLOTS>;
var<workgroup> w_scales: array<vec2<f32>, W_SLOTS>;
var<workgroup> w_mins: array<vec2<f32>, W_SLOTS>;
var<workgroup> x_bytes: array<vec4<u32>, 2 * X_SLOTS>;
var<workgroup> x_scales_and_sums: array<vec2<f32>, X_SLOTS>;

fn put_inputs(slot: u32, x: Inputs) {
    x_bytes[slot] = x.low;
    x_bytes[X_SLOTS + slot] = x.high;
    x_scales_and_sums[slot] = vec2(x.scale, x.sum);
}

fn put_weights_Q4_K(slot: u32, packed: Q4_K, chunk: u32) {
    let w = unpack_Q4_K(packed, chunk);
    w_bytes[slot] = w.low;
    w_bytes[W_SLOTS + slot] = w.high;
    w_scales[slot] = w.scales;
    w_mins[slot] = w.mins;
}

fn accumulate_Q4_K(w_slot: u32, x_slot: u32, sums: ptr<function, Sums>) {
    var w: array<Int8Weights, THREAD_OUTPUTS>;
    {
        const i = 0u;
        let slot = w_slot + i * OUTPUT_THREADS;
        w[i] = Int8Weights(w_bytes[slot], w_bytes[W_SLOTS + slot], w_scales[slot], w_mins[slot]);
    }
    {
        const i = 1u;
        let slot = w_slot + i * OUTPUT_THREADS;
        w[i] = Int8Weights(w_bytes[slot], w_bytes[W_SLOTS + slot], w_scales[slot], w_mins[slot]);
    }
    {
        const i = 2u;
        let slot = w_slot + i * OUTPUT_THREADS;
        w[i] = Int8Weights(w_bytes[slot], w_bytes[W_SLOTS + slot], w_scales[slot], w_mins[slot]);
    }
    {
        const i = 3u;
        let slot = w_slot + i * OUTPUT_THREADS;
        w[i] = Int8Weights(w_bytes[slot], w_bytes[W_SLOTS + slot], w_scales[slot], w_mins[slot]);
    }
    {
        const j = 0u;
        let slot = x_slot + j * TOKEN_THREADS;
        let scale_and_sum = x_scales_and_sums[slot];
        let x = Inputs(x_bytes[slot], x_bytes[X_SLOTS + slot], scale_and_sum.x, scale_and_sum.y);
        { const i = 0u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 1u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 2u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 3u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
    }
    {
        const j = 1u;
        let slot = x_slot + j * TOKEN_THREADS;
        let scale_and_sum = x_scales_and_sums[slot];
        let x = Inputs(x_bytes[slot], x_bytes[X_SLOTS + slot], scale_and_sum.x, scale_and_sum.y);
        { const i = 0u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 1u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 2u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 3u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
    }
    {
        const j = 2u;
        let slot = x_slot + j * TOKEN_THREADS;
        let scale_and_sum = x_scales_and_sums[slot];
        let x = Inputs(x_bytes[slot], x_bytes[X_SLOTS + slot], scale_and_sum.x, scale_and_sum.y);
        { const i = 0u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 1u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 2u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 3u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
    }
    {
        const j = 3u;
        let slot = x_slot + j * TOKEN_THREADS;
        let scale_and_sum = x_scales_and_sums[slot];
        let x = Inputs(x_bytes[slot], x_bytes[X_SLOTS + slot], scale_and_sum.x, scale_and_sum.y);
        { const i = 0u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 1u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 2u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
        { const i = 3u; (*sums)[j][i] += dot_Q4_K(w[i], x); }
    }
}

// The tile's weight row, and its token, of which thread t loads a chunk as its `n`th. The activations start at the last
// thread, because the first threads may have more weights to load.
fn loaded_output(t: u32, n: u32) -> u32 {
    return (n * THREADS + t) / STEP;
}

fn loaded_token(t: u32, n: u32) -> u32 {
    return (n * THREADS + THREADS - 1 - t) / STEP;
}

// Computes the outputs from `first` of the tokens in `tile`.
fn multiply_0(t: u32, first: u32, tile: u32) {
    const segment = SEGMENT_0;
    // Each 32 threads take 8 outputs of 4 tokens, and neighbours share an output. Their loads from the tiles then merge best.
    let output = t / 2 % 8 + t / 32 % (OUTPUT_THREADS / 8) * 8;
    let token = t % 2 + t / 16 % 2 * 2 + t / (4 * OUTPUT_THREADS) % (TOKEN_THREADS / 4) * 4;

    var starts: array<u32, WEIGHT_LOADS>;
    var packed: array<Q4_K, WEIGHT_LOADS>;
    { const n = 0u; starts[n] = weight_row(segment, 0, expert_row(tile), first + loaded_output(t, n)); }
    var rows: array<u32, INPUT_LOADS>;
    var inputs: array<Inputs, INPUT_LOADS>;
    { const n = 0u; rows[n] = input_row(tile * TILE_TOKENS + loaded_token(t, n) % TILE_TOKENS); }
    let chunk = min(0 + t % STEP, CHUNKS - 1);
    { const n = 0u; if loaded_output(t, n) < TILE_OUTPUTS { packed[n] = load_Q4_K(starts[n], chunk); } }
    { const n = 0u; if loaded_token(t, n) < TILE_TOKENS { inputs[n] = load_inputs(rows[n], chunk); } }

    var sums = Sums();
    for (var base = 0u; base < CHUNKS; base += STEP) {
        {
            const n = 0u;
            if loaded_output(t, n) < TILE_OUTPUTS {
                put_weights_Q4_K(t % STEP * W_PITCH + loaded_output(t, n), packed[n], min(base + t % STEP, CHUNKS - 1));
            }
        }
        { const n = 0u; if loaded_token(t, n) < TILE_TOKENS { put_inputs(t % STEP * X_PITCH + loaded_token(t, n), inputs[n]); } }
        workgroupBarrier();

        if base + STEP < CHUNKS {
            let chunk = min(base + STEP + t % STEP, CHUNKS - 1);
            { const n = 0u; if loaded_output(t, n) < TILE_OUTPUTS { packed[n] = load_Q4_K(starts[n], chunk); } }
            { const n = 0u; if loaded_token(t, n) < TILE_TOKENS { inputs[n] = load_inputs(rows[n], chunk); } }
        }
        // A constant bound lets a browser's compiler drop its checks of the loop and of the indices.
        for (var chunk = 0u; chunk < STEP; chunk++) {
            if CHUNKS % STEP == 0 || base + chunk < CHUNKS {
                accumulate_Q4_K(chunk * W_PITCH + output, chunk * X_PITCH + token, &sums);
            }
        }
        workgroupBarrier();
    }

    var row_factors: array<f32, THREAD_OUTPUTS>;
    { const i = 0u; row_factors[i] = row_factor(segment, 0, expert_row(tile), first + output + i * OUTPUT_THREADS); }
    { const i = 1u; row_factors[i] = row_factor(segment, 0, expert_row(tile), first + output + i * OUTPUT_THREADS); }
    { const i = 2u; row_factors[i] = row_factor(segment, 0, expert_row(tile), first + output + i * OUTPUT_THREADS); }
    { const i = 3u; row_factors[i] = row_factor(segment, 0, expert_row(tile), first + output + i * OUTPUT_THREADS); }
    { const j = 0u; finish_0(tile * TILE_TOKENS + token + j * TOKEN_THREADS, first + output, sums[j], row_factors); }
    { const j = 1u; finish_0(tile * TILE_TOKENS + token + j * TOKEN_THREADS, first + output, sums[j], row_factors); }
    { const j = 2u; finish_0(tile * TILE_TOKENS + token + j * TOKEN_THREADS, first + output, sums[j], row_factors); }
    { const j = 3u; finish_0(tile * TILE_TOKENS + token + j * TOKEN_THREADS, first + output, sums[j], row_factors); }
}

// The epilogue of a thread's outputs of one token.
fn finish_0(position: u32, first: u32, sums: array<f32, THREAD_OUTPUTS>, row_factors: array<f32, THREAD_OUTPUTS>) {
    if !is_filled(position) { return; }
    let row = output_row(position);
    let factor = 1.0;
    // All loads come before the first store, so that they are in flight together.
    var results: array<f32, THREAD_OUTPUTS>;
    { const i = 0u; results[i] = sums[i] * row_factors[i] * factor + addend_0(row, first + i * OUTPUT_THREADS); }
    { const i = 1u; results[i] = sums[i] * row_factors[i] * factor + addend_0(row, first + i * OUTPUT_THREADS); }
    { const i = 2u; results[i] = sums[i] * row_factors[i] * factor + addend_0(row, first + i * OUTPUT_THREADS); }
    { const i = 3u; results[i] = sums[i] * row_factors[i] * factor + addend_0(row, first + i * OUTPUT_THREADS); }
    { const i = 0u; store_0(row, first + i * OUTPUT_THREADS, results[i]); }
    { const i = 1u; store_0(row, first + i * OUTPUT_THREADS, results[i]); }
    { const i = 2u; store_0(row, first + i * OUTPUT_THREADS, results[i]); }
    { const i = 3u; store_0(row, first + i * OUTPUT_THREADS, results[i]); }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    if group.y - SEGMENT_0.first_workgroup < SEGMENT_0.workgroups && has_tile(group.x) {
        multiply_0(t, (group.y - SEGMENT_0.first_workgroup) * TILE_OUTPUTS, group.x);
    }
}
