// Generated from wgsl/delta_step.wgsl for the dispatch `delta_step 512 conv+`.

// The gated delta rule (Gated DeltaNet, a linear attention) for a few tokens of each sequence, with the causal
// convolution before it. A workgroup takes COLUMNS columns of one head's state in one sequence. It loads TOKENS tokens at
// a time, and takes the state through them one by one.
//
// A column is spread over the registers of eight threads. Since
//   S' = g S + k δᵀ   gives   S'ᵀq = g Sᵀq + (k·q) δ,
// both products use the old state, and the threads exchange their sums only once.
//
// Every workgroup of a key head convolves that head's query and key. None of them may therefore change the
// convolution's history, which a later dispatch advances.

const NONE = 4294967295u;
const NON_FINITE = 4294967294u;
const NO_CANDIDATE = 4294967293u;
const PAGE_TOKENS = 32u;
const MAX_TOP_K = 256u;
const MAX_DRAFTS = 15u;
struct TokenRow { token: u32, position: u32, sequence_length: u32, block_table: u32, slot: u32, state_slot: u32, sequence_tokens: u32, draft_slot: u32, buffer_row: u32, decode_steps: u32 }
struct Span { first: u32, count: u32 }
struct Slot { length: u32, token: u32, finished: u32, decode_step: u32 }
struct SampleRequest { slot: u32, logits_row: u32, mask: u32, sequence: u32, count: u32, index: u32, first_draft: u32 }
struct Sampler { position: u32, start: u32, seed_low: u32, seed_high: u32, candidates: u32, soft_cap: f32, adjustments: u32, repeat_penalty: f32, repeat_last_n: u32, presence_penalty: f32, frequency_penalty: f32, temperature: f32, top_p: f32, min_p: f32, stop: array<u32, 16>, drafts: array<u32, 15> }
struct Adjustment { bias: u32, count: u32, seen_until: u32 }
struct TokenAdjustment { token: u32, adjustment: Adjustment }
struct SamplerStart { adjustments: u32, first: u32, end: u32 }

// The activation functions, for scalars.

fn identity(x: f32) -> f32 { return x; }

// The clamp keeps `exp` finite, which WGSL requires.
fn sigmoid(x: f32) -> f32 { return 1.0 / (1.0 + exp(min(-x, 80.0))); }

fn silu(x: f32) -> f32 { return x * sigmoid(x); }

fn relu(x: f32) -> f32 { return max(x, 0.0); }

fn gelu(x: f32) -> f32 {
    let bounded = clamp(x, -20.0, 20.0);
    return x * sigmoid(1.5957691 * (bounded + 0.044715 * bounded * bounded * bounded));
}

// Some drivers' `tanh` overflows for large arguments, and is coarse near zero.
fn soft_cap(x: f32, cap: f32) -> f32 {
    let z = x / cap;
    if abs(z) < 0.1 {
        return x * (1.0 + z * z * (z * z * (2.0 / 15.0) - 1.0 / 3.0));
    }
    // `min` may drop a NaN, so an input that is not finite is passed on by hand.
    if (bitcast<u32>(x) & 0x7fffffffu) > 0x7f800000u {
        return x;
    }
    return cap * (2.0 * sigmoid(2.0 * z) - 1.0);
}

const HEAD_SIZE = 128u;
const QUADS = HEAD_SIZE / 4;
const HEADS = 2u;
const KEY_HEADS = 1u;
// Value head `h` reads key head `h / KEY_HEAD_REPEATS % KEY_HEADS`.
const KEY_HEAD_REPEATS = 1u;
// A token's row holds the heads of the queries, of the keys and of the values.
const QKV_QUADS = (2 * KEY_HEADS + HEADS) * QUADS;

// Where a quad of key dimensions is in one column of a head's state. The state is ordered by quads, and then by columns.
fn state_index(token: TokenRow, head: u32, quad: u32, column: u32) -> u32 {
    return ((token.state_slot * HEADS + head) * QUADS + quad) * HEAD_SIZE + column;
}

@group(0) @binding(1) var<storage, read> qkv: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> alpha: array<f32>;
@group(0) @binding(3) var<storage, read> beta: array<f32>;
@group(0) @binding(4) var<storage, read> constants: array<vec4<f32>>;

// The factor by which a token decays a head's state, and the strength of the token's update.
struct Gates {
    decay: f32,
    strength: f32,
}

fn constant(word: u32) -> f32 {
    return constants[word / 4][word % 4];
}

fn softplus(x: f32) -> f32 {
    // `log(1 + small)` loses a very small argument, so a series takes its place.
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

fn load_gates(row: u32, head: u32) -> Gates {
    let rate = constant(0 + head);
    let time_step = softplus(alpha[row * HEADS + head] + constant(32 + head));
    return Gates(exp(rate * time_step), sigmoid(beta[row * HEADS + head]));
}

// The factors that normalise a key (x) and a query (y), from their sums of squares.
fn norm_factors(squares: vec2<f32>) -> vec2<f32> {
    return inverseSqrt(squares + 1e-6f) * vec2(1.0, inverseSqrt(f32(HEAD_SIZE)));
}

const TAPS = 4u;
// The convolution's state holds a sequence's latest HISTORY inputs.
const HISTORY = TAPS - 1;

@group(0) @binding(5) var<storage, read> history: array<vec4<f32>>;

fn history_index(token: TokenRow, quad: u32, index: u32) -> u32 {
    return (token.state_slot * HISTORY + index) * QKV_QUADS + quad;
}

// A quad of a sequence's input at `index`, counted from the oldest input in the history. The sequence's rows in this
// step begin at `first_row`, with `token`.
fn load_input(first_row: u32, token: TokenRow, quad: u32, index: u32) -> vec4<f32> {
    var input = vec4<f32>();
    if index >= HISTORY {
        input = qkv[(first_row + index - HISTORY) * QKV_QUADS + quad];
    } else if token.position != 0 {
        input = history[history_index(token, quad, index)];
    }
    return input;
}

// For each tap, the weights of the four channels of `quad`.
fn load_taps(quad: u32) -> array<vec4<f32>, TAPS> {
    var taps: array<vec4<f32>, TAPS>;
    {
        const n = 0u;
        let words = constants[64 / 4 + quad * TAPS + n];
        { const i = 0u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 1u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 2u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 3u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
    }
    {
        const n = 1u;
        let words = constants[64 / 4 + quad * TAPS + n];
        { const i = 0u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 1u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 2u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 3u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
    }
    {
        const n = 2u;
        let words = constants[64 / 4 + quad * TAPS + n];
        { const i = 0u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 1u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 2u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 3u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
    }
    {
        const n = 3u;
        let words = constants[64 / 4 + quad * TAPS + n];
        { const i = 0u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 1u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 2u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
        { const i = 3u; taps[(4 * n + i) % TAPS][(4 * n + i) / TAPS] = words[i]; }
    }
    return taps;
}

fn activate(sum: vec4<f32>) -> vec4<f32> {
    return vec4(silu(sum.x), silu(sum.y), silu(sum.z), silu(sum.w));
}

const COLUMNS = 32u;
const TOKENS = 1u;
// Whether every sequence has exactly one token.
const DECODES = true;
// The threads that share a column, and the quads of the column that each of them holds.
const LANES = 8u;
const HELD = 4u;
const THREADS = COLUMNS * LANES;
// Where the key and the workgroup's values follow the query in `vectors`.
const KEY = QUADS;
const VALUES = 2 * QUADS;
const VECTOR_QUADS = VALUES + COLUMNS / 4;

@group(0) @binding(0) var<storage, read> rows: array<TokenRow>;
@group(0) @binding(6) var<storage, read_write> state: array<vec4<f32>>;
@group(0) @binding(7) var<storage, read_write> out: array<f32>;

var<workgroup> vectors: array<vec4<f32>, TOKENS * VECTOR_QUADS>;
var<workgroup> gates: array<Gates, TOKENS>;
// Successive tokens take turns in the two halves of the next two arrays, which saves a barrier.
const HALVES = min(TOKENS, 2);
// Each thread's part of Sᵀk and Sᵀq.
var<workgroup> products: array<vec2<f32>, HALVES * THREADS>;
// Each lane's part of k·k, q·q and k·q.
var<workgroup> dots: array<vec3<f32>, HALVES * LANES>;

// Fills `vectors` and `gates` with the tokens from `first` on, of the sequence of `count` tokens that begins in `row`.
fn load_tokens(t: u32, row: u32, token: TokenRow, first: u32, count: u32, head: u32, first_column: u32) {
    for (var slot = t; slot < TOKENS * VECTOR_QUADS; slot += THREADS) {
        let index = min(first + slot / VECTOR_QUADS, count - 1);
        let at = slot % VECTOR_QUADS;
        var quad = (at / QUADS * KEY_HEADS + head / KEY_HEAD_REPEATS % KEY_HEADS) * QUADS + at % QUADS;
        if at >= VALUES {
            quad = (2 * KEY_HEADS + head) * QUADS + min(first_column / 4 + at - VALUES, QUADS - 1);
        }
        let taps = load_taps(quad);
        var window: array<vec4<f32>, TAPS>;
        { const j = 0u; window[j] = load_input(row, token, quad, index + j); }
        { const j = 1u; window[j] = load_input(row, token, quad, index + j); }
        { const j = 2u; window[j] = load_input(row, token, quad, index + j); }
        { const j = 3u; window[j] = load_input(row, token, quad, index + j); }
        var sum = vec4<f32>();
        { const j = 0u; sum += taps[j] * window[j]; }
        { const j = 1u; sum += taps[j] * window[j]; }
        { const j = 2u; sum += taps[j] * window[j]; }
        { const j = 3u; sum += taps[j] * window[j]; }
        vectors[slot] = activate(sum);
    }
    // The last threads have the least to load above, so their loads overlap the others'.
    let last = THREADS - 1 - t;
    if last < TOKENS {
        gates[last] = load_gates(row + min(first + last, count - 1), head);
    }
}

// Takes thread t's part `s` of a column through the loaded token `index`, and returns the column's output.
fn advance(t: u32, index: u32, s: ptr<function, array<vec4<f32>, HELD>>) -> f32 {
    let lane = t / COLUMNS;
    let start = index * VECTOR_QUADS;
    let half = index % HALVES;
    var keys = array<vec4<f32>, HELD>();
    var own_products = vec2<f32>();
    var own_dots = vec3<f32>();
    {
        const n = 0u;
        if QUADS % LANES == 0 || n * LANES + lane < QUADS {
            let query = vectors[start + n * LANES + lane];
            let key = vectors[start + KEY + n * LANES + lane];
            own_products += vec2(dot((*s)[n], key), dot((*s)[n], query));
            own_dots += vec3(dot(key, key), dot(query, query), dot(key, query));
            keys[n] = key;
        }
    }
    {
        const n = 1u;
        if QUADS % LANES == 0 || n * LANES + lane < QUADS {
            let query = vectors[start + n * LANES + lane];
            let key = vectors[start + KEY + n * LANES + lane];
            own_products += vec2(dot((*s)[n], key), dot((*s)[n], query));
            own_dots += vec3(dot(key, key), dot(query, query), dot(key, query));
            keys[n] = key;
        }
    }
    {
        const n = 2u;
        if QUADS % LANES == 0 || n * LANES + lane < QUADS {
            let query = vectors[start + n * LANES + lane];
            let key = vectors[start + KEY + n * LANES + lane];
            own_products += vec2(dot((*s)[n], key), dot((*s)[n], query));
            own_dots += vec3(dot(key, key), dot(query, query), dot(key, query));
            keys[n] = key;
        }
    }
    {
        const n = 3u;
        if QUADS % LANES == 0 || n * LANES + lane < QUADS {
            let query = vectors[start + n * LANES + lane];
            let key = vectors[start + KEY + n * LANES + lane];
            own_products += vec2(dot((*s)[n], key), dot((*s)[n], query));
            own_dots += vec3(dot(key, key), dot(query, query), dot(key, query));
            keys[n] = key;
        }
    }
    products[half * THREADS + t] = own_products;
    if t % COLUMNS == 0 { dots[half * LANES + lane] = own_dots; }
    workgroupBarrier();

    var product_sums = vec2<f32>();
    var dot_sums = vec3<f32>();
    {
        const other = 0u;
        product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
        dot_sums += dots[half * LANES + other];
    }
    {
        const other = 1u;
        product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
        dot_sums += dots[half * LANES + other];
    }
    {
        const other = 2u;
        product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
        dot_sums += dots[half * LANES + other];
    }
    {
        const other = 3u;
        product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
        dot_sums += dots[half * LANES + other];
    }
    {
        const other = 4u;
        product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
        dot_sums += dots[half * LANES + other];
    }
    {
        const other = 5u;
        product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
        dot_sums += dots[half * LANES + other];
    }
    {
        const other = 6u;
        product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
        dot_sums += dots[half * LANES + other];
    }
    {
        const other = 7u;
        product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
        dot_sums += dots[half * LANES + other];
    }
    let factors = norm_factors(dot_sums.xy);
    let gate = gates[index];
    // `x` is g Sᵀk and `y` is g Sᵀq, before the key and the query are normalised.
    let old = gate.decay * product_sums;
    let value = vectors[start + VALUES + t % COLUMNS / 4][t % 4];
    let delta = gate.strength * (value - old.x * factors.x) * factors.x;
    { const n = 0u; (*s)[n] = (*s)[n] * gate.decay + keys[n] * delta; }
    { const n = 1u; (*s)[n] = (*s)[n] * gate.decay + keys[n] * delta; }
    { const n = 2u; (*s)[n] = (*s)[n] * gate.decay + keys[n] * delta; }
    { const n = 3u; (*s)[n] = (*s)[n] * gate.decay + keys[n] * delta; }
    return (old.y + dot_sums.z * delta) * factors.y;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let head = group.y;
    let row = group.z;
    let token = rows[row];
    let count = select(token.sequence_tokens, 1, DECODES);
    // The workgroups of a sequence's first row take all of its tokens.
    if token.sequence_length == 0 || token.position + count != token.sequence_length {
        return;
    }
    let lane = t / COLUMNS;
    let has_column = group.x * COLUMNS + t % COLUMNS < HEAD_SIZE;
    let column = min(group.x * COLUMNS + t % COLUMNS, HEAD_SIZE - 1);
    var s = array<vec4<f32>, HELD>();
    if token.position != 0 {
        { const n = 0u; s[n] = state[state_index(token, head, min(n * LANES + lane, QUADS - 1), column)]; }
        { const n = 1u; s[n] = state[state_index(token, head, min(n * LANES + lane, QUADS - 1), column)]; }
        { const n = 2u; s[n] = state[state_index(token, head, min(n * LANES + lane, QUADS - 1), column)]; }
        { const n = 3u; s[n] = state[state_index(token, head, min(n * LANES + lane, QUADS - 1), column)]; }
    }

    for (var first = 0u; first < count; first += TOKENS) {
        if first > 0 { workgroupBarrier(); }
        load_tokens(t, row, token, first, count, head, group.x * COLUMNS);
        workgroupBarrier();
        for (var index = 0u; index < min(TOKENS, count - first); index++) {
            let output = advance(t, index, &s);
            if has_column && lane == 0 {
                out[((row + first + index) * HEADS + head) * HEAD_SIZE + column] = output;
            }
        }
    }
    {
        const n = 0u;
        if has_column && (QUADS % LANES == 0 || n * LANES + lane < QUADS) {
            state[state_index(token, head, n * LANES + lane, column)] = s[n];
        }
    }
    {
        const n = 1u;
        if has_column && (QUADS % LANES == 0 || n * LANES + lane < QUADS) {
            state[state_index(token, head, n * LANES + lane, column)] = s[n];
        }
    }
    {
        const n = 2u;
        if has_column && (QUADS % LANES == 0 || n * LANES + lane < QUADS) {
            state[state_index(token, head, n * LANES + lane, column)] = s[n];
        }
    }
    {
        const n = 3u;
        if has_column && (QUADS % LANES == 0 || n * LANES + lane < QUADS) {
            state[state_index(token, head, n * LANES + lane, column)] = s[n];
        }
    }
}
