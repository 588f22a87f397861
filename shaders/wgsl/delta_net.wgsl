// The gated delta rule (Gated DeltaNet, a linear attention) in its recurrent form. A workgroup takes 32 columns of one
// head's state in one sequence, and goes through the sequence's tokens in order.
//
// A column is spread over the registers of eight threads for the whole step. Since
//   S' = g S + k δᵀ   gives   S'ᵀq = g Sᵀq + (k·q) δ,
// both products use the old state, and a token costs one exchange between the threads.

{% from "parts/unroll" import unroll %}
{% include "shared" %}

{% include "parts/activation" %}

const HEAD_SIZE = {{ head_size }}u;
const QUADS = HEAD_SIZE / 4;
const HEADS = {{ heads }}u;
const KEY_HEADS = {{ key_heads }}u;
const ROW_QUADS = (2 * KEY_HEADS + HEADS) * QUADS;
const COLUMNS = 32u;
// The threads that share a column, and the quads of the column that each of them holds.
const LANES = 8u;
{% set held = (head_size + 31) // 32 %}
const HELD = {{ held }}u;
const THREADS = COLUMNS * LANES;
// The tokens that are loaded into workgroup memory at a time; at most 8.
const BATCH = {{ batch }}u;
const EPS = {{ eps }};
// Where the vectors with a value for each head start in `constants`.
const DECAY = {{ decay }}u;
const ALPHA_BIAS = {{ alpha_bias }}u;

{{ bound.spans }}: array<Span>;
{{ bound.rows }}: array<TokenRow>;
{{ bound.qkv }}: array<vec4<f32>>;
{{ bound.alpha }}: array<f32>;
{{ bound.beta }}: array<f32>;
{{ bound.constants }}: array<f32>;
{{ bound.state }}: array<vec4<f32>>;
{{ bound.out }}: array<f32>;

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
        {% call unroll("lane", 8) %}
            sums += dots[t * LANES + lane];
        {% endcall %}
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
    {% call unroll("n", held) %}
        quad[n] = min(n * LANES + lane, QUADS - 1);
        is_held[n] = (n + 1) * LANES <= QUADS || n * LANES + lane < QUADS;
        s[n] = select(state[start + quad[n] * HEAD_SIZE], vec4(0.0), row.position == 0);
    {% endcall %}

    for (var done = 0u; done < span.count; done += BATCH) {
        let count = min(BATCH, span.count - done);
        load_batch(t, head, column, span.first + done, count);
        for (var r = 0u; r < count; r++) {
            var key: array<vec4<f32>, HELD>;
            var own = vec2<f32>();
            {% call unroll("n", held) %}
                key[n] = keys[r * QUADS + quad[n]];
                if is_held[n] { own += vec2(dot(s[n], key[n]), dot(s[n], queries[r * QUADS + quad[n]])); }
            {% endcall %}
            let gate = gates[r];
            let value = values[r * COLUMNS + t % COLUMNS];
            let half = r % 2 * THREADS;
            products[half + t] = own;
            workgroupBarrier();

            var sum = vec2<f32>();
            {% call unroll("other", 8) %}
                sum += products[half + other * COLUMNS + t % COLUMNS];
            {% endcall %}
            // `x` is g Sᵀk and `y` is g Sᵀq, before the key and the query are normalised.
            let old = gate.decay * sum;
            let delta = gate.strength * (value - old.x * gate.key_factor) * gate.key_factor;
            {% call unroll("n", held) %}
                s[n] = s[n] * gate.decay + key[n] * delta;
            {% endcall %}
            if lane == 0 && has_column {
                let result = (old.y + gate.key_dot_query * delta) * gate.query_factor;
                out[((span.first + done + r) * HEADS + head) * HEAD_SIZE + column] = result;
            }
        }
    }
    {% call unroll("n", held) %}
        if is_held[n] && has_column { state[start + quad[n] * HEAD_SIZE] = s[n]; }
    {% endcall %}
}
