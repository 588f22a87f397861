// Spreads the few adjustments of a new sampler over its row of the table, a thread for each token.
// A row is megabytes, too much for the host to write in every round of speculation.

const VOCABULARY = {{ vocabulary }}u;

{% include "shared" %}
{{ bound.starts }}: array<Start>;
{{ bound.listed }}: array<Listed>;
{{ bound.adjustments }}: array<Adjustment>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let token = id.x;
    let start = starts[id.y];
    if start.adjustments == NONE || token >= VOCABULARY {
        return;
    }
    var own = Adjustment();
    var low = start.first;
    var high = start.end;
    while low < high {
        let middle = (low + high) / 2;
        let entry = listed[middle];
        if entry.token == token { own = entry.adjustment; }
        if entry.token < token { low = middle + 1; } else { high = middle; }
    }
    adjustments[start.adjustments + token] = own;
}
