// Generated from wgsl/matmul_coop.wgsl for the dispatch `matmul_coop 1024x8192 Q4_K norm+`.

// GEMM on cooperative matrices (tensor cores): multiplies many tokens with one or more weight matrices. The factors
// are f16 and the sums are f32.
//
// A workgroup computes a tile of TILE_TOKENS by TILE_OUTPUTS. In each step it dequantizes STEP chunks of the tile's
// weights, and copies as many of its activations, into workgroup memory, while the next step's are prefetched into
// registers. Each subgroup multiplies one block of the tile, which is a few fragments of SIDE by SIDE. Where the tile
// is small, K_SPLITS subgroups share a block and each takes a part of every step's columns (split-K). Their sums
// meet in the epilogue.

enable f16;
enable wgpu_cooperative_matrix;
// naga takes every branch on a variable for a divergent one.
diagnostic(off, derivative_uniformity);

const SIDE = 16u;
// The elements in a quad.
const HALVES = 2u;
const FLOATS = 1u;

alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sums = coop_mat16x16<f32, C>;

fn to_halves(a: vec4<f32>, b: vec4<f32>) -> vec4<u32> {
    return vec4(pack2x16float(a.xy), pack2x16float(a.zw), pack2x16float(b.xy), pack2x16float(b.zw));
}

const THREADS = 128u;
const STEP = 2u;
const TOKEN_BLOCKS = 1u;
const OUTPUT_BLOCKS = 2u;
const K_SPLITS = 2u;
const BLOCK_TOKENS = 4 * SIDE;
const BLOCK_OUTPUTS = 2 * SIDE;
// What each thread does: the chunks of weights and the quads of activations that it loads in a step, and the
// outputs that it stores for each fragment of a block.
const WEIGHT_LOADS = 1u;
const INPUT_LOADS = 4u;
const STORES = 4u;

const BLOCKS = TOKEN_BLOCKS * OUTPUT_BLOCKS;
const TILE_TOKENS = TOKEN_BLOCKS * BLOCK_TOKENS;
const TILE_OUTPUTS = OUTPUT_BLOCKS * BLOCK_OUTPUTS;
const FRAGMENT = SIDE * SIDE;
// A step's columns of one row, in quads of eight f16.
const STEP_QUADS = STEP * 4;
// One quad of padding keeps a fragment's rows in different banks.
const PITCH = STEP_QUADS + 1;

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
    let scale_and_min = bytes_to_floats(scale);
    w.scales = vec2(super_block.x * scale_and_min.x);
    w.mins = vec2(super_block.y * scale_and_min.y);

    return w;
}

fn dequantize_Q4_K(packed: Q4_K, chunk: u32) -> array<vec4<f32>, 8> {
    const HEADROOM = 2048.0;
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

@group(0) @binding(1) var<storage, read> activations: array<vec4<u32>>;

const ROW_QUADS = 136u;

// Activations `8 * quad` to `8 * quad + 7` of the row, as f16.
fn load_halves(row: u32, quad: u32) -> vec4<u32> {
    return activations[row * ROW_QUADS + quad];
}

// The factor that undoes the scaling of the row to the range of f16.
fn input_factor(row: u32) -> f32 {
    return bitcast<f32>(activations[row * ROW_QUADS + 4 * CHUNKS].x);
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
    2048.0,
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
fn has_tile(tile: u32) -> bool { return true; }
fn expert_row(tile: u32) -> u32 { return 0u; }
fn output_row(position: u32) -> u32 { return position; }
fn is_filled(position: u32) -> bool { return true; }
fn input_row(position: u32) -> u32 { return position; }

var<workgroup> w_tile: array<vec4<f16>, 2 * (TILE_OUTPUTS * PITCH)>;

fn set_w_tile(at: u32, quad: vec4<u32>) {
    w_tile[2 * at] = vec4<f16>(vec4(unpack2x16float(quad.x), unpack2x16float(quad.y)));
    w_tile[2 * at + 1] = vec4<f16>(vec4(unpack2x16float(quad.z), unpack2x16float(quad.w)));
}

var<workgroup> x_tile: array<vec4<f16>, 2 * (TILE_TOKENS * PITCH)>;

fn set_x_tile(at: u32, quad: vec4<u32>) {
    x_tile[2 * at] = vec4<f16>(vec4(unpack2x16float(quad.x), unpack2x16float(quad.y)));
    x_tile[2 * at + 1] = vec4<f16>(vec4(unpack2x16float(quad.z), unpack2x16float(quad.w)));
}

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

// Computes the outputs from `first` of the tokens in `tile`.
fn multiply_0(t: u32, subgroup: u32, first: u32, tile: u32) {
    const segment = SEGMENT_0;
    let split = subgroup / BLOCKS;
    let x_block = subgroup % TOKEN_BLOCKS * BLOCK_TOKENS * PITCH;
    let w_block = subgroup / TOKEN_BLOCKS % OUTPUT_BLOCKS * BLOCK_OUTPUTS * PITCH;
    var sums0_0 = Sums();
    var sums0_1 = Sums();
    var sums1_0 = Sums();
    var sums1_1 = Sums();
    var sums2_0 = Sums();
    var sums2_1 = Sums();
    var sums3_0 = Sums();
    var sums3_1 = Sums();

    var starts: array<u32, WEIGHT_LOADS>;
    var packed: array<Q4_K, WEIGHT_LOADS>;
    {
        const n = 0u;
        starts[n] = weight_row(segment, 0, expert_row(tile), first + (n * THREADS + t) / STEP % TILE_OUTPUTS);
        packed[n] = load_Q4_K(starts[n], min(t % STEP, CHUNKS - 1));
    }
    var rows: array<u32, INPUT_LOADS>;
    var inputs: array<vec4<u32>, INPUT_LOADS>;
    {
        const n = 0u;
        rows[n] = input_row(tile * TILE_TOKENS + (n * THREADS + t) / STEP_QUADS % TILE_TOKENS);
        inputs[n] = load_input(t, rows[n], 0);
    }
    {
        const n = 1u;
        rows[n] = input_row(tile * TILE_TOKENS + (n * THREADS + t) / STEP_QUADS % TILE_TOKENS);
        inputs[n] = load_input(t, rows[n], 0);
    }
    {
        const n = 2u;
        rows[n] = input_row(tile * TILE_TOKENS + (n * THREADS + t) / STEP_QUADS % TILE_TOKENS);
        inputs[n] = load_input(t, rows[n], 0);
    }
    {
        const n = 3u;
        rows[n] = input_row(tile * TILE_TOKENS + (n * THREADS + t) / STEP_QUADS % TILE_TOKENS);
        inputs[n] = load_input(t, rows[n], 0);
    }
    for (var output = t; output < TILE_OUTPUTS; output += THREADS) {
        row_factors[output] = row_factor(segment, 0, expert_row(tile), first + output);
    }

    for (var base = 0u; base < CHUNKS; base += STEP) {
        // Move this step from registers to workgroup memory. Only a thread's last load can fall outside the tile.
        {
            const n = 0u;
            let output = (n * THREADS + t) / STEP;
            if (n + 1) * THREADS <= TILE_OUTPUTS * STEP || output < TILE_OUTPUTS {
                store_weights(output * PITCH + t % STEP * 4, dequantize_Q4_K(packed[n], min(base + t % STEP, CHUNKS - 1)));
            }
        }
        {
            const n = 0u;
            let quad = n * THREADS + t;
            if (n + 1) * THREADS <= TILE_TOKENS * STEP_QUADS || quad < TILE_TOKENS * STEP_QUADS {
                set_x_tile(quad / STEP_QUADS * PITCH + t % STEP_QUADS, inputs[n]);
            }
        }
        {
            const n = 1u;
            let quad = n * THREADS + t;
            if (n + 1) * THREADS <= TILE_TOKENS * STEP_QUADS || quad < TILE_TOKENS * STEP_QUADS {
                set_x_tile(quad / STEP_QUADS * PITCH + t % STEP_QUADS, inputs[n]);
            }
        }
        {
            const n = 2u;
            let quad = n * THREADS + t;
            if (n + 1) * THREADS <= TILE_TOKENS * STEP_QUADS || quad < TILE_TOKENS * STEP_QUADS {
                set_x_tile(quad / STEP_QUADS * PITCH + t % STEP_QUADS, inputs[n]);
            }
        }
        {
            const n = 3u;
            let quad = n * THREADS + t;
            if (n + 1) * THREADS <= TILE_TOKENS * STEP_QUADS || quad < TILE_TOKENS * STEP_QUADS {
                set_x_tile(quad / STEP_QUADS * PITCH + t % STEP_QUADS, inputs[n]);
            }
        }
        workgroupBarrier();

        // Prefetch the next step.
        if base + STEP < CHUNKS {
            { const n = 0u; packed[n] = load_Q4_K(starts[n], min(base + STEP + t % STEP, CHUNKS - 1)); }
            { const n = 0u; inputs[n] = load_input(t, rows[n], base + STEP); }
            { const n = 1u; inputs[n] = load_input(t, rows[n], base + STEP); }
            { const n = 2u; inputs[n] = load_input(t, rows[n], base + STEP); }
            { const n = 3u; inputs[n] = load_input(t, rows[n], base + STEP); }
        }

        {
            const k = 0u;
            let column = (k * K_SPLITS + split) * (SIDE / 8);
            let w0 = coopLoad<Right>(&w_tile[HALVES * (w_block + 0 * SIDE * PITCH + column)], HALVES * PITCH);
            let w1 = coopLoad<Right>(&w_tile[HALVES * (w_block + 1 * SIDE * PITCH + column)], HALVES * PITCH);
            let x0 = coopLoadT<Left>(&x_tile[HALVES * (x_block + 0 * SIDE * PITCH + column)], HALVES * PITCH);
            sums0_0 = coopMultiplyAdd(x0, w0, sums0_0);
            sums0_1 = coopMultiplyAdd(x0, w1, sums0_1);
            let x1 = coopLoadT<Left>(&x_tile[HALVES * (x_block + 1 * SIDE * PITCH + column)], HALVES * PITCH);
            sums1_0 = coopMultiplyAdd(x1, w0, sums1_0);
            sums1_1 = coopMultiplyAdd(x1, w1, sums1_1);
            let x2 = coopLoadT<Left>(&x_tile[HALVES * (x_block + 2 * SIDE * PITCH + column)], HALVES * PITCH);
            sums2_0 = coopMultiplyAdd(x2, w0, sums2_0);
            sums2_1 = coopMultiplyAdd(x2, w1, sums2_1);
            let x3 = coopLoadT<Left>(&x_tile[HALVES * (x_block + 3 * SIDE * PITCH + column)], HALVES * PITCH);
            sums3_0 = coopMultiplyAdd(x3, w0, sums3_0);
            sums3_1 = coopMultiplyAdd(x3, w1, sums3_1);
        }
        {
            const k = 1u;
            let column = (k * K_SPLITS + split) * (SIDE / 8);
            let w0 = coopLoad<Right>(&w_tile[HALVES * (w_block + 0 * SIDE * PITCH + column)], HALVES * PITCH);
            let w1 = coopLoad<Right>(&w_tile[HALVES * (w_block + 1 * SIDE * PITCH + column)], HALVES * PITCH);
            let x0 = coopLoadT<Left>(&x_tile[HALVES * (x_block + 0 * SIDE * PITCH + column)], HALVES * PITCH);
            sums0_0 = coopMultiplyAdd(x0, w0, sums0_0);
            sums0_1 = coopMultiplyAdd(x0, w1, sums0_1);
            let x1 = coopLoadT<Left>(&x_tile[HALVES * (x_block + 1 * SIDE * PITCH + column)], HALVES * PITCH);
            sums1_0 = coopMultiplyAdd(x1, w0, sums1_0);
            sums1_1 = coopMultiplyAdd(x1, w1, sums1_1);
            let x2 = coopLoadT<Left>(&x_tile[HALVES * (x_block + 2 * SIDE * PITCH + column)], HALVES * PITCH);
            sums2_0 = coopMultiplyAdd(x2, w0, sums2_0);
            sums2_1 = coopMultiplyAdd(x2, w1, sums2_1);
            let x3 = coopLoadT<Left>(&x_tile[HALVES * (x_block + 3 * SIDE * PITCH + column)], HALVES * PITCH);
            sums3_0 = coopMultiplyAdd(x3, w0, sums3_0);
            sums3_1 = coopMultiplyAdd(x3, w1, sums3_1);
        }
        workgroupBarrier();
    }

    coopStoreT(sums0_0, &results[subgroup * FRAGMENT], SIDE);
    finish_0(t, first + 0 * SIDE, tile * TILE_TOKENS + 0 * SIDE);
    coopStoreT(sums0_1, &results[subgroup * FRAGMENT], SIDE);
    finish_0(t, first + 1 * SIDE, tile * TILE_TOKENS + 0 * SIDE);
    coopStoreT(sums1_0, &results[subgroup * FRAGMENT], SIDE);
    finish_0(t, first + 0 * SIDE, tile * TILE_TOKENS + 1 * SIDE);
    coopStoreT(sums1_1, &results[subgroup * FRAGMENT], SIDE);
    finish_0(t, first + 1 * SIDE, tile * TILE_TOKENS + 1 * SIDE);
    coopStoreT(sums2_0, &results[subgroup * FRAGMENT], SIDE);
    finish_0(t, first + 0 * SIDE, tile * TILE_TOKENS + 2 * SIDE);
    coopStoreT(sums2_1, &results[subgroup * FRAGMENT], SIDE);
    finish_0(t, first + 1 * SIDE, tile * TILE_TOKENS + 2 * SIDE);
    coopStoreT(sums3_0, &results[subgroup * FRAGMENT], SIDE);
    finish_0(t, first + 0 * SIDE, tile * TILE_TOKENS + 3 * SIDE);
    coopStoreT(sums3_1, &results[subgroup * FRAGMENT], SIDE);
    finish_0(t, first + 1 * SIDE, tile * TILE_TOKENS + 3 * SIDE);
}

// The epilogue of the fragments in `results`. The first block's fragment begins at `first` and `first_position`.
fn finish_0(t: u32, first: u32, first_position: u32) {
    workgroupBarrier();
    // All loads come before the first store, so that they are in flight together.
    var positions: array<u32, STORES>;
    var outputs: array<u32, STORES>;
    var values: array<f32, STORES>;
    {
        const n = 0u;
        let at = (n * THREADS + t) % (BLOCKS * FRAGMENT);
        positions[n] = first_position + at / FRAGMENT % TOKEN_BLOCKS * BLOCK_TOKENS + at / SIDE % SIDE;
        outputs[n] = first + at / (FRAGMENT * TOKEN_BLOCKS) * BLOCK_OUTPUTS + at % SIDE;
        let factor = input_factor(input_row(positions[n]));
        // An MoE matmul has no addend, so a position that is not filled reads nothing here.
        values[n] = sum_of_splits(at) * row_factors[outputs[n] % TILE_OUTPUTS] * factor + addend_0(output_row(positions[n]), outputs[n]);
    }
    {
        const n = 1u;
        let at = (n * THREADS + t) % (BLOCKS * FRAGMENT);
        positions[n] = first_position + at / FRAGMENT % TOKEN_BLOCKS * BLOCK_TOKENS + at / SIDE % SIDE;
        outputs[n] = first + at / (FRAGMENT * TOKEN_BLOCKS) * BLOCK_OUTPUTS + at % SIDE;
        let factor = input_factor(input_row(positions[n]));
        // An MoE matmul has no addend, so a position that is not filled reads nothing here.
        values[n] = sum_of_splits(at) * row_factors[outputs[n] % TILE_OUTPUTS] * factor + addend_0(output_row(positions[n]), outputs[n]);
    }
    {
        const n = 2u;
        let at = (n * THREADS + t) % (BLOCKS * FRAGMENT);
        positions[n] = first_position + at / FRAGMENT % TOKEN_BLOCKS * BLOCK_TOKENS + at / SIDE % SIDE;
        outputs[n] = first + at / (FRAGMENT * TOKEN_BLOCKS) * BLOCK_OUTPUTS + at % SIDE;
        let factor = input_factor(input_row(positions[n]));
        // An MoE matmul has no addend, so a position that is not filled reads nothing here.
        values[n] = sum_of_splits(at) * row_factors[outputs[n] % TILE_OUTPUTS] * factor + addend_0(output_row(positions[n]), outputs[n]);
    }
    {
        const n = 3u;
        let at = (n * THREADS + t) % (BLOCKS * FRAGMENT);
        positions[n] = first_position + at / FRAGMENT % TOKEN_BLOCKS * BLOCK_TOKENS + at / SIDE % SIDE;
        outputs[n] = first + at / (FRAGMENT * TOKEN_BLOCKS) * BLOCK_OUTPUTS + at % SIDE;
        let factor = input_factor(input_row(positions[n]));
        // An MoE matmul has no addend, so a position that is not filled reads nothing here.
        values[n] = sum_of_splits(at) * row_factors[outputs[n] % TILE_OUTPUTS] * factor + addend_0(output_row(positions[n]), outputs[n]);
    }
    { const n = 0u; if is_filled(positions[n]) { store_0(output_row(positions[n]), outputs[n], values[n]); } }
    { const n = 1u; if is_filled(positions[n]) { store_0(output_row(positions[n]), outputs[n], values[n]); } }
    { const n = 2u; if is_filled(positions[n]) { store_0(output_row(positions[n]), outputs[n], values[n]); } }
    { const n = 3u; if is_filled(positions[n]) { store_0(output_row(positions[n]), outputs[n], values[n]); } }
    workgroupBarrier();
}

fn sum_of_splits(at: u32) -> f32 {
    var sum = 0.0;
    { const split = 0u; sum += results[at + split * BLOCKS * FRAGMENT]; }
    { const split = 1u; sum += results[at + split * BLOCKS * FRAGMENT]; }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(workgroup_id) group: vec3<u32>,
) {
    // THREADS allows for the largest subgroups. With smaller ones, the spare subgroups repeat the others' work.
    if group.y - SEGMENT_0.first_workgroup < SEGMENT_0.workgroups && has_tile(group.x) {
        let first = (group.y - SEGMENT_0.first_workgroup) * TILE_OUTPUTS;
        multiply_0(t, subgroup % (BLOCKS * K_SPLITS), first, group.x);
    }
}
