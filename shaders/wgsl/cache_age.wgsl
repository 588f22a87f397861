// Quantizes the position that lies LAG behind each row, from `source` into `cache`. A workgroup takes one head.

{% include "shared" %}
{% include "parts/cache" %}
{% include "parts/cache_store" %}

const THREADS = 32u;
const LAG = {{ lag }}u;

var<workgroup> heads: array<f32, 2 * HEAD_SIZE>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let row = rows[group.y];
    if row.end == 0 || row.position < LAG {
        return;
    }
    let old_page = source_page(row.table, row.position - LAG, group.x);
    let page = cache_page(row.table, row.position, group.x);
    for (var at = t; at < 2 * PIECES; at += THREADS) {
        let piece = source_decode(source_load(old_page, row.position - LAG, at % PIECES, at / PIECES), at / PIECES);
        {% for i in range(8) %}
        heads[8 * at + {{ i }}] = piece[{{ i // 4 }}][{{ i % 4 }}];
        {% endfor %}
    }
    workgroupBarrier();
    store(t, page, row.position);
}
