// Generated from wgsl/delta_net.wgsl for the dispatch `delta_net 256`.

// The gated delta rule (Gated DeltaNet, a linear attention) in its recurrent form. A workgroup takes 32 columns of one
// head's state in one sequence, and goes through the sequence's tokens in order.
//
// A column is spread over the registers of eight threads for the whole step. Since
//   S' = g S + k δᵀ   gives   S'ᵀq = g Sᵀq + (k·q) δ,
// both products use the old state, and a token costs one exchange between the threads.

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
const ROW_QUADS = (2 * KEY_HEADS + HEADS) * QUADS;
const COLUMNS = 32u;
// The threads that share a column, and the quads of the column that each of them holds.
const LANES = 8u;
const HELD = 4u;
const THREADS = COLUMNS * LANES;
// The tokens that are loaded into workgroup memory at a time; at most 8.
const BATCH = 8u;
const EPS = 1e-6f;
// Where the vectors with a value for each head start in `constants`.
const DECAY = 0u;
const ALPHA_BIAS = 32u;

@group(0) @binding(0) var<storage, read> spans: array<Span>;
@group(0) @binding(1) var<storage, read> rows: array<TokenRow>;
@group(0) @binding(2) var<storage, read> qkv: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> alpha: array<f32>;
@group(0) @binding(4) var<storage, read> beta: array<f32>;
@group(0) @binding(5) var<storage, read> constants: array<f32>;
@group(0) @binding(6) var<storage, read_write> state: array<vec4<f32>>;
@group(0) @binding(7) var<storage, read_write> out: array<f32>;

// What every column needs to know about a token.
struct Gates {
    decay: f32,
    strength: f32,
    // These factors normalise the key and the query.
    key_factor: f32,
    query_factor: f32,
    key_dot_query: f32,
}

var<workgroup> queries: array<vec4<f32>, BATCH * QUADS>;
var<workgroup> keys: array<vec4<f32>, BATCH * QUADS>;
var<workgroup> values: array<f32, BATCH * COLUMNS>;
var<workgroup> dots: array<vec3<f32>, BATCH * LANES>;
var<workgroup> gates: array<Gates, BATCH>;
// Each thread's part of Sᵀk and Sᵀq. Tokens alternate between two halves, so that one barrier a token is enough.
var<workgroup> products: array<vec2<f32>, 2 * THREADS>;

fn softplus(x: f32) -> f32 {
    // `log(1 + small)` loses a very small argument, so a series takes its place.
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

// Loads `count` tokens, from row `first` on, into workgroup memory, and computes their gates.
fn load_batch(t: u32, head: u32, column: u32, first: u32, count: u32) {
    for (var at = t; at < count * QUADS; at += THREADS) {
        let start = (first + at / QUADS) * ROW_QUADS + head % KEY_HEADS * QUADS + at % QUADS;
        queries[at] = qkv[start];
        keys[at] = qkv[start + KEY_HEADS * QUADS];
    }
    if t < count * COLUMNS {
        values[t] = qkv[(first + t / COLUMNS) * ROW_QUADS + (2 * KEY_HEADS + head) * QUADS + column / 4][column % 4];
    }
    let gate = (first + min(t, count - 1)) * HEADS + head;
    let decay = exp(constants[DECAY + head] * softplus(alpha[gate] + constants[ALPHA_BIAS + head]));
    let strength = sigmoid(beta[gate]);
    workgroupBarrier();
    if t < count * LANES {
        var sums = vec3<f32>();
        for (var quad = t % LANES; quad < QUADS; quad += LANES) {
            let key = keys[t / LANES * QUADS + quad];
            let query = queries[t / LANES * QUADS + quad];
            sums += vec3(dot(key, key), dot(query, query), dot(key, query));
        }
        dots[t] = sums;
    }
    workgroupBarrier();
    if t < count {
        var sums = vec3<f32>();
        { const lane = 0u; sums += dots[t * LANES + lane]; }
        { const lane = 1u; sums += dots[t * LANES + lane]; }
        { const lane = 2u; sums += dots[t * LANES + lane]; }
        { const lane = 3u; sums += dots[t * LANES + lane]; }
        { const lane = 4u; sums += dots[t * LANES + lane]; }
        { const lane = 5u; sums += dots[t * LANES + lane]; }
        { const lane = 6u; sums += dots[t * LANES + lane]; }
        { const lane = 7u; sums += dots[t * LANES + lane]; }
        let factors = inverseSqrt(sums.xy + EPS);
        gates[t] = Gates(decay, strength, factors.x, factors.y * inverseSqrt(f32(HEAD_SIZE)), sums.z);
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let span = spans[group.z];
    let row = rows[span.first];
    if span.count == 0 || row.sequence_length == 0 {
        return;
    }
    let head = group.y;
    let lane = t / COLUMNS;
    let has_column = group.x * COLUMNS + t % COLUMNS < HEAD_SIZE;
    let column = min(group.x * COLUMNS + t % COLUMNS, HEAD_SIZE - 1);
    // A head's state is ordered by quads of key dimensions, and then by columns.
    let start = (row.state_slot * HEADS + head) * QUADS * HEAD_SIZE + column;
    var quad: array<u32, HELD>;
    var is_held: array<bool, HELD>;
    var s: array<vec4<f32>, HELD>;
    {
        const n = 0u;
        quad[n] = min(n * LANES + lane, QUADS - 1);
        is_held[n] = (n + 1) * LANES <= QUADS || n * LANES + lane < QUADS;
        s[n] = select(state[start + quad[n] * HEAD_SIZE], vec4(0.0), row.position == 0);
    }
    {
        const n = 1u;
        quad[n] = min(n * LANES + lane, QUADS - 1);
        is_held[n] = (n + 1) * LANES <= QUADS || n * LANES + lane < QUADS;
        s[n] = select(state[start + quad[n] * HEAD_SIZE], vec4(0.0), row.position == 0);
    }
    {
        const n = 2u;
        quad[n] = min(n * LANES + lane, QUADS - 1);
        is_held[n] = (n + 1) * LANES <= QUADS || n * LANES + lane < QUADS;
        s[n] = select(state[start + quad[n] * HEAD_SIZE], vec4(0.0), row.position == 0);
    }
    {
        const n = 3u;
        quad[n] = min(n * LANES + lane, QUADS - 1);
        is_held[n] = (n + 1) * LANES <= QUADS || n * LANES + lane < QUADS;
        s[n] = select(state[start + quad[n] * HEAD_SIZE], vec4(0.0), row.position == 0);
    }

    for (var done = 0u; done < span.count; done += BATCH) {
        let count = min(BATCH, span.count - done);
        load_batch(t, head, column, span.first + done, count);
        for (var r = 0u; r < count; r++) {
            var key: array<vec4<f32>, HELD>;
            var own = vec2<f32>();
            {
                const n = 0u;
                key[n] = keys[r * QUADS + quad[n]];
                if is_held[n] { own += vec2(dot(s[n], key[n]), dot(s[n], queries[r * QUADS + quad[n]])); }
            }
            {
                const n = 1u;
                key[n] = keys[r * QUADS + quad[n]];
                if is_held[n] { own += vec2(dot(s[n], key[n]), dot(s[n], queries[r * QUADS + quad[n]])); }
            }
            {
                const n = 2u;
                key[n] = keys[r * QUADS + quad[n]];
                if is_held[n] { own += vec2(dot(s[n], key[n]), dot(s[n], queries[r * QUADS + quad[n]])); }
            }
            {
                const n = 3u;
                key[n] = keys[r * QUADS + quad[n]];
                if is_held[n] { own += vec2(dot(s[n], key[n]), dot(s[n], queries[r * QUADS + quad[n]])); }
            }
            let gate = gates[r];
            let value = values[r * COLUMNS + t % COLUMNS];
            let half = r % 2 * THREADS;
            products[half + t] = own;
            workgroupBarrier();

            var sum = vec2<f32>();
            { const other = 0u; sum += products[half + other * COLUMNS + t % COLUMNS]; }
            { const other = 1u; sum += products[half + other * COLUMNS + t % COLUMNS]; }
            { const other = 2u; sum += products[half + other * COLUMNS + t % COLUMNS]; }
            { const other = 3u; sum += products[half + other * COLUMNS + t % COLUMNS]; }
            { const other = 4u; sum += products[half + other * COLUMNS + t % COLUMNS]; }
            { const other = 5u; sum += products[half + other * COLUMNS + t % COLUMNS]; }
            { const other = 6u; sum += products[half + other * COLUMNS + t % COLUMNS]; }
            { const other = 7u; sum += products[half + other * COLUMNS + t % COLUMNS]; }
            // `x` is g Sᵀk and `y` is g Sᵀq, before the key and the query are normalised.
            let old = gate.decay * sum;
            let delta = gate.strength * (value - old.x * gate.key_factor) * gate.key_factor;
            { const n = 0u; s[n] = s[n] * gate.decay + key[n] * delta; }
            { const n = 1u; s[n] = s[n] * gate.decay + key[n] * delta; }
            { const n = 2u; s[n] = s[n] * gate.decay + key[n] * delta; }
            { const n = 3u; s[n] = s[n] * gate.decay + key[n] * delta; }
            if lane == 0 && has_column {
                let result = (old.y + gate.key_dot_query * delta) * gate.query_factor;
                out[((span.first + done + r) * HEADS + head) * HEAD_SIZE + column] = result;
            }
        }
    }
    { const n = 0u; if is_held[n] && has_column { state[start + quad[n] * HEAD_SIZE] = s[n]; } }
    { const n = 1u; if is_held[n] && has_column { state[start + quad[n] * HEAD_SIZE] = s[n]; } }
    { const n = 2u; if is_held[n] && has_column { state[start + quad[n] * HEAD_SIZE] = s[n]; } }
    { const n = 3u; if is_held[n] && has_column { state[start + quad[n] * HEAD_SIZE] = s[n]; } }
}
