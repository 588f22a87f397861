// The gated delta rule, for 32 columns of one head's state in one sequence.
//
// A column is spread over the registers of eight threads for the whole step. Since
//   S' = g S + k δᵀ   gives   S'ᵀq = g Sᵀq + (k·q) δ,
// both products use the old state, and a row costs one exchange between the threads.

const SIZE = {{ head_size }}u;
const QUADS = SIZE / 4;
const HEADS = {{ heads }}u;
const KEY_HEADS = {{ key_heads }}u;
const ROW_QUADS = (2 * KEY_HEADS + HEADS) * QUADS;
const COLUMNS = 32u;
const LANES = 8u;
const THREADS = COLUMNS * LANES;
// The rows that are loaded into workgroup memory at a time; at most 8.
const BATCH = {{ batch }}u;
{% set held = range((head_size + 31) // 32) %}

{% include "shared" %}
{% include "parts/activation" %}
{{ bound.spans }}: array<Span>;
{{ bound.rows }}: array<Row>;
{{ bound.qkv }}: array<vec4<f32>>;
{{ bound.state }}: array<vec4<f32>>;
{% for name in ["alpha", "beta", "constants", "out"] %}
{{ bound[name] }}: array<f32>;
{% endfor %}

// What every column needs to know of a row.
struct Gates {
    decay: f32,
    strength: f32,
    // These normalise the key and the query.
    key_factor: f32,
    query_factor: f32,
    key_dot_query: f32,
}

var<workgroup> queries: array<vec4<f32>, BATCH * QUADS>;
var<workgroup> keys: array<vec4<f32>, BATCH * QUADS>;
var<workgroup> values: array<f32, BATCH * COLUMNS>;
var<workgroup> dots: array<vec3<f32>, BATCH * LANES>;
var<workgroup> gates: array<Gates, BATCH>;
// Rows take turns between two halves, so that one barrier a row is enough.
var<workgroup> products: array<vec2<f32>, 2 * THREADS>;

fn softplus(x: f32) -> f32 {
    // `log` loses a small argument beside the 1.
    let small = exp(-abs(x));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

// Loads `count` rows from `first`.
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
    let decay = exp(constants[{{ decay }} + head] * softplus(alpha[gate] + constants[{{ alpha_bias }} + head]));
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
        let sums = vec3<f32>(){% for lane in range(8) %} + dots[t * LANES + {{ lane }}]{% endfor %};
        let factors = inverseSqrt(sums.xy + {{ eps }});
        gates[t] = Gates(decay, strength, factors.x, factors.y * inverseSqrt(f32(SIZE)), sums.z);
    }
    workgroupBarrier();
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let span = spans[group.z];
    let row = rows[span.first];
    if span.count == 0 || row.end == 0 {
        return;
    }
    let head = group.y;
    let lane = t / COLUMNS;
    let inside = group.x * COLUMNS + t % COLUMNS < SIZE;
    let column = min(group.x * COLUMNS + t % COLUMNS, SIZE - 1);
    // A head's state is stored by quads of key dimensions, and then by columns.
    let start = (row.state_slot * HEADS + head) * QUADS * SIZE + column;
    {% for n in held %}
    let quad{{ n }} = min({{ n }} * LANES + lane, QUADS - 1);
    let holds{{ n }} = {{ n + 1 }} * LANES <= QUADS || {{ n }} * LANES + lane < QUADS;
    var s{{ n }} = select(state[start + quad{{ n }} * SIZE], vec4(0.0), row.position == 0);
    {% endfor %}

    for (var done = 0u; done < span.count; done += BATCH) {
        let count = min(BATCH, span.count - done);
        load_batch(t, head, column, span.first + done, count);
        for (var r = 0u; r < count; r++) {
            var own = vec2<f32>();
            {% for n in held %}
            let key{{ n }} = keys[r * QUADS + quad{{ n }}];
            if holds{{ n }} { own += vec2(dot(s{{ n }}, key{{ n }}), dot(s{{ n }}, queries[r * QUADS + quad{{ n }}])); }
            {% endfor %}
            let gate = gates[r];
            let value = values[r * COLUMNS + t % COLUMNS];
            let half = r % 2 * THREADS;
            products[half + t] = own;
            workgroupBarrier();

            let old = gate.decay * (vec2<f32>(){% for lane in range(8) %} + products[half + {{ lane }} * COLUMNS + t % COLUMNS]{% endfor %});
            let delta = gate.strength * (value - old.x * gate.key_factor) * gate.key_factor;
            {% for n in held %}
            s{{ n }} = s{{ n }} * gate.decay + key{{ n }} * delta;
            {% endfor %}
            if lane == 0 && inside {
                out[((span.first + done + r) * HEADS + head) * SIZE + column] = (old.y + gate.key_dot_query * delta) * gate.query_factor;
            }
        }
    }
    {% for n in held %}
    if holds{{ n }} && inside { state[start + quad{{ n }} * SIZE] = s{{ n }}; }
    {% endfor %}
}
