// Writes to a basis cache; a workgroup takes one head of one row. It runs twice, as a row may need the basis that
// another row of the step brings: with `fills` it stores the new bases, and then each row's difference from its own.

{% include "shared" %}
{% include "parts/cache" %}
{% include "parts/basis" %}

const THREADS = 64u;

{{ bound.keys }}: array<f32>;
{{ bound.values }}: array<f32>;
// Each row's table row, and whether it took it.
{{ bound.index }}: array<vec2<f32>>;
{% if not fills %}

var<workgroup> heads: array<f32, 2 * HEAD_SIZE>;

{% include "parts/cache_store" %}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let row = rows[group.y];
    if row.end == 0 {
        return;
    }
    let table_row = u32(index[group.y].x);
    let basis = find_basis(row.state_slot, table_row, group.x);
    let start = (group.y * CACHE_HEADS + group.x) * HEAD_SIZE;
    {% if fills %}
    if index[group.y].y > 0 {
        for (var i = t; i < HEAD_SIZE; i += THREADS) {
            table[basis + i] = pack2x16float(vec2(keys[start + i], values[start + i]));
        }
    }
    {% else %}
    for (var i = t; i < HEAD_SIZE; i += THREADS) {
        let difference = vec2(keys[start + i], values[start + i]) - read_basis(basis, i);
        heads[i] = difference.x;
        heads[HEAD_SIZE + i] = difference.y;
    }
    workgroupBarrier();
    store(t, cache_page(row.table, row.position, group.x), row.position);
    if t == 0 && group.x == 0 { cache[tag_index(row.table, row.position)] = table_row; }
    {% endif %}
}
