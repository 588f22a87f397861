// Finds each row's token in its sequence's basis table, or gives it the next free row. A workgroup takes one
// sequence, row by row. Entry `i` belongs to thread `i % THREADS`, so no thread reads another's write.

{% include "shared" %}

const THREADS = 256u;
const TABLE_ROWS = {{ table_rows }}u;

{{ bound.spans }}: array<Span>;
{{ bound.rows }}: array<Row>;
// For each state slot: the tokens, then their count.
{{ bound.state }}: array<u32>;
{{ bound.out }}: array<vec2<f32>>;

// The latest row whose token was found, and where.
var<workgroup> found: vec2<u32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let span = spans[group.x];
    if span.count == 0 || rows[span.first].end == 0 {
        return;
    }
    let start = rows[span.first].state_slot * (TABLE_ROWS + 1);
    var count = select(min(state[start + TABLE_ROWS], TABLE_ROWS), 0u, rows[span.first].position == 0);
    if t == 0 { found = vec2(NONE); }
    workgroupBarrier();
    for (var row = span.first; row < span.first + span.count; row++) {
        let token = rows[row].token;
        for (var at = t; at < count; at += THREADS) {
            if state[start + at] == token { found = vec2(row, at); }
        }
        let latest = workgroupUniformLoad(&found);
        let takes = latest.x != row && count < TABLE_ROWS;
        if takes && count % THREADS == t { state[start + count] = token; }
        if t == 0 { out[row] = vec2(f32(select(count, latest.y, latest.x == row)), f32(takes)); }
        count += u32(takes);
    }
    storageBarrier();
    if t == 0 { state[start + TABLE_ROWS] = count; }
}
