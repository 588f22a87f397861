// Stores each row's keys and values, a thread for each piece.

{% include "shared" %}
{% include "parts/cache" %}
{{ bound.keys }}: array<Eight>;
{{ bound.values }}: array<Eight>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = rows[id.y];
    if id.x < CACHE_HEADS * PIECES && row.end > 0 {
        let page = find_page(row.table, row.position, id.x / PIECES);
        let at = id.y * CACHE_HEADS * PIECES + id.x;
        cache[key_index(page, row.position, id.x % PIECES)] = encode(keys[at]);
        cache[value_index(page, row.position, id.x % PIECES)] = encode(values[at]);
    }
}
