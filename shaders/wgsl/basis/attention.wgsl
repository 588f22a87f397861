// Attention over a basis KV cache, with an online softmax. A workgroup takes one token, one query head, and one split
// of the positions (split-K). If there are several splits, attention_merge.wgsl joins their results.
//
// A tile has a position for each thread. Each thread first rebuilds the key of its position, applies RoPE and scores
// the key. Then each thread sums a few columns of all the tile's values.

{% from "basis/table" import declare_basis_table %}
{% from "parts/cache_policy" import declare_query_layout, declare_visible_positions %}
{% from "parts/head_transform" import rope_constant %}
{% from "parts/kv_cache" import declare_kv_cache %}
{% from "parts/unroll" import unroll %}
{% include "shared" %}

{{ declare_kv_cache(basis.cache) }}
{{ declare_basis_table(basis.table_rows) }}
{{ declare_visible_positions(visible) }}
{{ declare_query_layout(queries) }}
const THREADS = 64u;
// The columns that each thread sums.
const COLUMNS = (HEAD_SIZE + THREADS - 1) / THREADS;
const LOWEST = -1e30;
// A partial result has the weighted sums, and then the softmax's maximum and total.
const IS_PARTIAL = {{ partial | lower }};

{{ bound.rows }}: array<TokenRow>;
{{ bound.queries }}: array<f32>;
{{ bound.out }}: array<f32>;
{% if rope %}
{{ bound.constants }}: array<u32>;

{% include "parts/rope" %}

const KEY_ROPE = {{ rope_constant(rope) }};
{% endif %}

// Where a position's difference is in `cache`, and where its basis is in `table`.
struct Entry {
    position: u32,
    head_start: u32,
    basis: u32,
}

var<workgroup> entries: array<Entry, THREADS>;
var<workgroup> scores: array<f32, THREADS>;

// Returns value `i` of the key before RoPE, or of the value.
fn rebuild(entry: Entry, i: u32, part: u32) -> f32 {
    let piece = load_piece(entry.head_start, entry.position, i / 8, part);
    let code = f32(bitcast<i32>(piece.y << (28 - 4 * (i % 8))) >> 28);
    let pair = read_basis(entry.basis, i);
    return select(pair.x, pair.y, part == VALUE) + code * exact_f16_to_f32(piece.x >> (16 * part));
}

fn score(entry: Entry, query: u32) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < HEAD_SIZE; i++) {
        var key = rebuild(entry, i, KEY);
        {% if rope %}
        key = rope_rotate(KEY_ROPE, i, entry.position, key, rebuild(entry, rope_partner(KEY_ROPE, i), KEY));
        {% endif %}
        sum += queries[query * HEAD_SIZE + i] * key;
    }
    return sum * SOFTMAX_SCALE;
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let row = rows[group.z];
    if row.sequence_length == 0 {
        return;
    }
    let query = query_index(group.z, group.x, false);
    let kv_head = group.x / (QUERY_HEADS / KV_HEADS);
    let range = visible_range(row.position, row.sequence_length, false);
    var maximum = LOWEST;
    var total = 0.0;
    var sums = array<f32, COLUMNS>();
    for (var base = range.first + group.y * THREADS; base < range.end; base += grid.y * THREADS) {
        let count = min(THREADS, range.end - base);
        if t < count {
            let position = base + t;
            let basis = find_basis(row.state_slot, cache[header_index(row.block_table, position)], kv_head);
            let entry = Entry(position, find_head(row.block_table, position, kv_head), basis);
            entries[t] = entry;
            scores[t] = score(entry, query);
        }
        workgroupBarrier();
        for (var at = 0u; at < count; at++) {
            let highest = max(maximum, scores[at]);
            let rescale = exp(maximum - highest);
            let weight = exp(scores[at] - highest);
            maximum = highest;
            total = total * rescale + weight;
            {% call unroll("n", (basis.cache.head_size + 63) // 64) %}
                sums[n] = sums[n] * rescale + weight * rebuild(entries[at], min(n * THREADS + t, HEAD_SIZE - 1), VALUE);
            {% endcall %}
        }
        workgroupBarrier();
    }

    var start = query * HEAD_SIZE;
    if IS_PARTIAL {
        start = (query * grid.y + group.y) * (HEAD_SIZE + 2);
        if t < 2 { out[start + HEAD_SIZE + t] = select(maximum, total, t == 1); }
    }
    for (var i = t; i < HEAD_SIZE; i += THREADS) {
        var value = sums[i / THREADS];
        if !IS_PARTIAL { value /= total; }
        out[start + i] = value;
    }
}
