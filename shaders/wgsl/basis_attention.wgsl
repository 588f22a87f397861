// Attention over a basis cache for one row and one head, over one split of the positions. For each tile, a thread
// first rebuilds, turns and scores the key of one position, and then sums a few columns of all the tile's values.

{% include "shared" %}
{% include "parts/cache" %}
{% include "parts/reach" %}
{% include "parts/basis" %}
{% from "parts/rope" import declare_rope %}

const THREADS = 64u;
const COLUMNS = (HEAD_SIZE + THREADS - 1) / THREADS;
const LOWEST = -1e30;

{{ bound.queries }}: array<f32>;
{{ bound.out }}: array<f32>;
{% if rope %}
{{ bound.constants }}: array<u32>;
{{ declare_rope("key", rope) }}
{% endif %}

// Where the two parts of a position are.
struct Entry {
    position: u32,
    page: u32,
    basis: u32,
}

var<workgroup> entries: array<Entry, THREADS>;
var<workgroup> scores: array<f32, THREADS>;

// Value `i` of the key, not yet turned, or of the value.
fn rebuild(entry: Entry, i: u32, part: u32) -> f32 {
    let piece = cache_load(entry.page, entry.position, i / 8, part);
    let code = f32(bitcast<i32>(piece.y << (28 - 4 * (i % 8))) >> 28);
    let pair = read_basis(entry.basis, i);
    return select(pair.x, pair.y, part == VALUE) + code * exact_f16_to_f32(piece.x >> (16 * part));
}

fn score(entry: Entry, query: u32) -> f32 {
    var sum = 0.0;
    for (var i = 0u; i < HEAD_SIZE; i++) {
        var key = rebuild(entry, i, KEY);
        {% if rope %}
        key = turn_key(i, entry.position, key, rebuild(entry, partner_key(i), KEY));
        {% endif %}
        sum += queries[query * HEAD_SIZE + i] * key;
    }
    return sum * {{ scale }};
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let row = rows[group.z];
    if row.end == 0 {
        return;
    }
    let query = query_head(group.z, group.x, false);
    let cache_head = group.x / (QUERY_HEADS / CACHE_HEADS);
    let seen = reach(row.position, row.end, false);
    var maximum = LOWEST;
    var total = 0.0;
    var sums = array<f32, COLUMNS>();
    for (var base = seen.first + group.y * THREADS; base < seen.end; base += grid.y * THREADS) {
        let count = min(THREADS, seen.end - base);
        if t < count {
            let basis = find_basis(row.state_slot, cache[tag_index(row.table, base + t)], cache_head);
            let entry = Entry(base + t, cache_page(row.table, base + t, cache_head), basis);
            entries[t] = entry;
            scores[t] = score(entry, query);
        }
        workgroupBarrier();
        for (var at = 0u; at < count; at++) {
            let highest = max(maximum, scores[at]);
            let kept = exp(maximum - highest);
            let weight = exp(scores[at] - highest);
            maximum = highest;
            total = total * kept + weight;
            {% for n in range((head_size + 63) // 64) %}
            sums[{{ n }}] = sums[{{ n }}] * kept + weight * rebuild(entries[at], min({{ n }} * THREADS + t, HEAD_SIZE - 1), VALUE);
            {% endfor %}
        }
        workgroupBarrier();
    }

    {% if partial %}
    // For `attention_merge`: the sums, then their maximum and total.
    let start = (query * grid.y + group.y) * (HEAD_SIZE + 2);
    if t < 2 { out[start + HEAD_SIZE + t] = select(maximum, total, t == 1); }
    {% else %}
    let start = query * HEAD_SIZE;
    {% endif %}
    for (var i = t; i < HEAD_SIZE; i += THREADS) {
        out[start + i] = sums[i / THREADS]{{ "" if partial else " / total" }};
    }
}
