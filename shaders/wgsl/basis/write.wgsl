// Writes keys and values to a basis KV cache. A workgroup takes one KV head of one token.
//
// The kernel runs twice, because a token may need the basis that another token of the step brings. The first run
// stores the new bases in the table, and the second run stores each token's difference from its basis.

{% from "basis/table" import declare_basis_table %}
{% from "parts/kv_cache" import declare_kv_cache %}
{% from "parts/kv_store" import declare_kv_store %}
{% include "shared" %}

{{ declare_kv_cache(basis.cache) }}
{{ declare_basis_table(basis.table_rows) }}
const THREADS = 64u;

{{ bound.rows }}: array<TokenRow>;
{{ bound.keys }}: array<f32>;
{{ bound.values }}: array<f32>;
// For each token, its table row, and 1 if the token has just taken that row.
{{ bound.index }}: array<vec2<f32>>;

{% if stage == "differences" %}
// `heads` holds the differences of the key and then of the value.
var<workgroup> heads: array<f32, 2 * HEAD_SIZE>;

{{ declare_kv_store(basis.cache.encoding, "heads", "THREADS") }}
{% endif %}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let row = rows[group.y];
    if row.sequence_length == 0 {
        return;
    }
    let table_row = u32(index[group.y].x);
    let basis = find_basis(row.state_slot, table_row, group.x);
    let start = (group.y * KV_HEADS + group.x) * HEAD_SIZE;
    {% if stage == "bases" %}
    if index[group.y].y > 0 {
        for (var i = t; i < HEAD_SIZE; i += THREADS) {
            table[basis + i] = pack2x16float(vec2(keys[start + i], values[start + i]));
        }
    }
    {% elif stage == "differences" %}
    for (var i = t; i < HEAD_SIZE; i += THREADS) {
        let difference = vec2(keys[start + i], values[start + i]) - read_basis(basis, i);
        heads[i] = difference.x;
        heads[HEAD_SIZE + i] = difference.y;
    }
    workgroupBarrier();
    store_position(t, find_head(row.block_table, row.position, group.x), row.position);
    if t == 0 && group.x == 0 { cache[header_index(row.block_table, row.position)] = table_row; }
    {% endif %}
}
