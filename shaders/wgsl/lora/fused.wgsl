{# LoRA within `matvec.wgsl`, whose constants and input functions this uses. `lora` is a `parts::FusedLora`. #}
{% macro declare_lora(lora, encoding, threads, tokens, streams) %}
{% from "parts/unroll" import unroll %}
// LoRA adds B (A x) to the outputs. Every output needs the whole low-rank vector A x, and a dispatch of its own for
// that vector would cost a large part of the GEMV's time. So the first LORA_RANKS workgroups each make one value of
// it, while their first weights load, and post the value in a *mailbox*: an atomic word that is 0 until then. All
// workgroups read the mailboxes just before their reduction.
//
// No GPU promises that one workgroup runs while another waits. A thread whose mailbox stays empty therefore computes
// the value itself, adding in the same order (the decoupled fallback of single-pass prefix sums).
const LORA_RANKS = {{ lora.ranks }}u;
const MAILBOXES = {{ lora.mailboxes }}u;
const OWN_MAILBOXES = {{ lora.half }}u * MAILBOXES;
const NEXT_MAILBOXES = MAILBOXES - OWN_MAILBOXES;
const MAX_POLLS = 256u;

{{ bound.lora_weights }}: array<vec4<f32>>;
{{ bound.lora_adapters }}: array<u32>;
{{ bound.lora_mailboxes }}: array<atomic<u32>>;

// Each thread's part of a low-rank value, and then 16 partial sums.
var<workgroup> shrink_sums: array<f32, THREADS + 16>;
// The low-rank vector of each token, without the factor of the last norm.
var<workgroup> low_rank: array<f32, TOKENS * LORA_RANKS>;

// The first quad of the row of A that makes value `index` of the low-rank vector of input row `row`. A token without an
// adapter reads the last adapter's, and `expand` ignores the result.
fn a_row(row: u32, index: u32) -> u32 {
    var first = 0u;
    {% for layer in lora.layers %}
    {% set m = layer.matrices %}
    if index - {{ layer.first_rank }}u < {{ m.rank }}u {
        let adapter = {{ "min(lora_adapters[row], " ~ (m.adapters - 1) ~ "u)" if m.adapters > 1 else "0u" }};
        first = {{ m.a }}u / 4 + (adapter * {{ m.rank }} + index - {{ layer.first_rank }}) * CHUNKS * 8;
    }
    {% endfor %}
    return first;
}

{% if encoding == "int8" %}
fn signed_bytes(word: u32) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<i32>>(vec4(word) << vec4(24u, 16u, 8u, 0u)) >> vec4(24u));
}

{% endif %}
// Quads `q` and `4 + q` of a chunk of the row of A that begins at `first`, times those of `x`.
fn products(first: u32, chunk: u32, q: u32, x: Inputs) -> vec4<f32> {
    let low = lora_weights[first + q * CHUNKS + chunk];
    let high = lora_weights[first + (4 + q) * CHUNKS + chunk];
    {% if encoding == "int8" %}
    return (low * signed_bytes(x.low[q]) + high * signed_bytes(x.high[q])) * x.scale;
    {% else %}
    return low * x[q] + high * x[4 + q];
    {% endif %}
}

// Thread t's part of a low-rank value, whose row of A begins at `first`. A thread takes a quarter of a chunk at a time,
// which leaves the registers to the GEMV.
fn shrink_part(t: u32, x_row: u32, token: u32, first: u32) -> f32 {
    var sums = vec4<f32>();
    for (var start = 0u; start < 4 * CHUNKS; start += THREADS) {
        let quarter = min(start + t, 4 * CHUNKS - 1);
        let chunk = quarter % CHUNKS;
        let part = products(first, chunk, quarter / CHUNKS, tile_inputs(x_row, token, chunk));
        sums += select(vec4(0.0), part, start + t == quarter);
    }
    return dot(sums, vec4(1.0));
}

// Makes value `index` of the low-rank vectors of the tokens from `x_row` on, and posts it.
fn shrink(t: u32, x_row: u32, index: u32) {
    for (var token = 0u; token < TOKENS; token++) {
        shrink_sums[t] = shrink_part(t, x_row, token, a_row(x_row + token, index));
        workgroupBarrier();
        if t < 16 {
            var partial = 0.0;
            {% call unroll("i", threads // 16) %}
            partial += shrink_sums[16 * i + t];
            {% endcall %}
            shrink_sums[THREADS + t] = partial;
        }
        workgroupBarrier();
        if t == 0 {
            var sum = 0.0;
            {% call unroll("i", 16) %}
            sum += shrink_sums[THREADS + i];
            {% endcall %}
            // A zero is posted as minus zero.
            let bits = bitcast<u32>(sum);
            let mailbox = OWN_MAILBOXES + (x_row + token) * LORA_RANKS + index;
            atomicStore(&lora_mailboxes[mailbox], select(bits, 0x80000000u, bits == 0));
        }
    }
    if x_row == 0 {
        for (var mailbox = index * THREADS + t; mailbox < MAILBOXES; mailbox += LORA_RANKS * THREADS) {
            atomicStore(&lora_mailboxes[NEXT_MAILBOXES + mailbox], 0u);
        }
    }
}

// What `shrink` posts, computed by one thread.
fn shrink_alone(x_row: u32, token: u32, index: u32) -> f32 {
    let first = a_row(x_row + token, index);
    var sum = 0.0;
    for (var lane = 0u; lane < 16; lane++) {
        var partial = 0.0;
        for (var t = lane; t < THREADS; t += 16) {
            partial += shrink_part(t, x_row, token, first);
        }
        sum += partial;
    }
    return sum;
}

// Fills `low_rank`, which may be read after a barrier.
fn receive_low_rank(t: u32, x_row: u32) {
    for (var at = t; at < TOKENS * LORA_RANKS; at += THREADS) {
        var bits = 0u;
        for (var polls = 0u; bits == 0 && polls < MAX_POLLS; polls++) {
            bits = atomicLoad(&lora_mailboxes[OWN_MAILBOXES + x_row * LORA_RANKS + at]);
        }
        var value = bitcast<f32>(bits);
        if bits == 0 { value = shrink_alone(x_row, at / LORA_RANKS, at % LORA_RANKS); }
        low_rank[at] = value;
    }
}

// The row of B for one output of one token.
struct BRow {
    first_word: u32,
    // 0 if the output's layer has no adapters.
    rank: u32,
    // Whether the token has an adapter. That is kept apart from the rank, so that loads of B need not wait for it.
    applies: bool,
    // The value of the token's low-rank vector that the row's first word multiplies.
    first_rank: u32,
}

fn b_row(segment: u32, matrix: u32, output: u32, adapter: u32) -> BRow {
    var row = BRow();
    {% for layer in lora.layers %}
    {% set m = layer.matrices %}
    if segment == {{ layer.segment }} && matrix == {{ layer.matrix }} && output - {{ layer.first_output }}u < {{ layer.outputs }}u {
        let b_index = (output - {{ layer.first_output }}) * {{ m.adapters }} + {{ "min(adapter, " ~ (m.adapters - 1) ~ "u)" if m.adapters > 1 else "0" }};
        row = BRow({{ m.b }} + b_index * {{ m.rank }}, {{ m.rank }}, adapter < {{ m.adapters }}, {{ layer.first_rank }});
    }
    {% endfor %}
    return row;
}

fn load_b(row: BRow, index: u32) -> f32 {
    let word = row.first_word + index;
    return lora_weights[word / 4][word % 4];
}

// What a thread loads ahead for one batch. The threads of a team share each row of B, a word each in turn.
struct Expansion {
    first_b: array<array<f32, TOKENS>, STREAMS>,
    row_factors: array<f32, STREAMS>,
}

// `output` is the team's first output in the segment with index `N`.
fn load_expansion(segment: Segment, N: u32, lane: u32, output: u32, adapters: array<u32, TOKENS>) -> Expansion {
    var expansion: Expansion;
    {% call unroll("s", streams) %}
    expansion.row_factors[s] = row_factor(segment, s / TEAM_OUTPUTS, 0, output + s % TEAM_OUTPUTS);
    {% call unroll("token", tokens) %}
    let row = b_row(N, s / TEAM_OUTPUTS, output + s % TEAM_OUTPUTS, adapters[token]);
    expansion.first_b[s][token] = load_b(row, select(0u, lane, lane < row.rank));
    {% endcall %}
    {% endcall %}
    return expansion;
}

// A thread's part of one output's update, divided by the row factor that the output will be multiplied by.
fn expand(row: BRow, lane: u32, token: u32, first_b: f32, factor: f32) -> f32 {
    let first = token * LORA_RANKS + row.first_rank;
    var sum = 0.0;
    if lane < row.rank { sum = first_b * low_rank[first + lane]; }
    for (var index = lane + LANES; index < row.rank; index += LANES) {
        sum += load_b(row, index) * low_rank[first + index];
    }
    return select(0.0, sum / factor, row.applies);
}
{% endmacro %}
