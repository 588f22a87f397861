// Ends the draws of a step that verifies. Each row has been drawn from as if all drafts before it were accepted;
// the thread of a sequence's first draw keeps the results for as long as that is true.

{% include "shared" %}
{{ bound.results }}: array<u32>;
{{ bound.draws }}: array<Draw>;
{{ bound.rows }}: array<Row>;
{{ bound.samplers }}: array<Sampler>;
{% include "parts/observe" %}

@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) group: vec3<u32>) {
    let draw = draws[group.x];
    if draw.slot == NONE || draw.ahead != 0 {
        return;
    }
    let settings = samplers[draw.slot];
    let slot = slots[draw.slot];
    let filled = ring_filled(draw.sequence);
    var goes_on = slot.finished == 0;
    for (var ahead = 0u; ahead < draw.count; ahead++) {
        var result = NONE;
        if goes_on {
            result = results[group.x + ahead];
            let left = draw.count - 1 - ahead;
            let ends = observe(draw.slot, settings, ahead, result);
            slots[draw.slot].length = slot.length - left;
            goes_on = !ends && left > 0 && result == rows[draw.drafts + ahead].token;
        }
        record(draw.sequence, filled + ahead, result);
    }
}
