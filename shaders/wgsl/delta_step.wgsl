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

{% from "parts/unroll" import unroll %}
{% from "parts/delta_net" import declare_delta_shape, declare_delta_inputs %}
{% include "shared" %}

{% include "parts/activation" %}

{{ declare_delta_shape(shape) }}
{{ declare_delta_inputs(inputs) }}

const COLUMNS = {{ columns }}u;
const TOKENS = {{ tokens }}u;
// Whether every sequence has exactly one token.
const DECODES = {{ decodes | lower }};
// The threads that share a column, and the quads of the column that each of them holds.
const LANES = 8u;
{% set held = (shape.head_size + 31) // 32 %}
const HELD = {{ held }}u;
const THREADS = COLUMNS * LANES;
// Where the key and the workgroup's values follow the query in `vectors`.
const KEY = QUADS;
const VALUES = 2 * QUADS;
const VECTOR_QUADS = VALUES + COLUMNS / 4;

{{ bound.rows }}: array<TokenRow>;
{{ bound.state }}: array<vec4<f32>>;
{{ bound.out }}: array<f32>;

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
        {% set taps = inputs.conv.taps if inputs.conv else 1 %}
        {% call unroll("j", taps) %}
        window[j] = load_input(row, token, quad, index + j);
        {% endcall %}
        var sum = vec4<f32>();
        {% call unroll("j", taps) %}
        sum += taps[j] * window[j];
        {% endcall %}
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
    {% call unroll("n", held) %}
    if QUADS % LANES == 0 || n * LANES + lane < QUADS {
        let query = vectors[start + n * LANES + lane];
        let key = vectors[start + KEY + n * LANES + lane];
        own_products += vec2(dot((*s)[n], key), dot((*s)[n], query));
        own_dots += vec3(dot(key, key), dot(query, query), dot(key, query));
        keys[n] = key;
    }
    {% endcall %}
    products[half * THREADS + t] = own_products;
    if t % COLUMNS == 0 { dots[half * LANES + lane] = own_dots; }
    workgroupBarrier();

    var product_sums = vec2<f32>();
    var dot_sums = vec3<f32>();
    {% call unroll("other", 8) %}
    product_sums += products[half * THREADS + other * COLUMNS + t % COLUMNS];
    dot_sums += dots[half * LANES + other];
    {% endcall %}
    let factors = norm_factors(dot_sums.xy);
    let gate = gates[index];
    // `x` is g Sᵀk and `y` is g Sᵀq, before the key and the query are normalised.
    let old = gate.decay * product_sums;
    let value = vectors[start + VALUES + t % COLUMNS / 4][t % 4];
    let delta = gate.strength * (value - old.x * factors.x) * factors.x;
    {% call unroll("n", held) %}
    (*s)[n] = (*s)[n] * gate.decay + keys[n] * delta;
    {% endcall %}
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
        {% call unroll("n", held) %}
        s[n] = state[state_index(token, head, min(n * LANES + lane, QUADS - 1), column)];
        {% endcall %}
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
    {% call unroll("n", held) %}
    if has_column && (QUADS % LANES == 0 || n * LANES + lane < QUADS) {
        state[state_index(token, head, n * LANES + lane, column)] = s[n];
    }
    {% endcall %}
}
