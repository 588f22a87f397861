// Draft verification, the last dispatch of a step of speculative decoding. A token has been sampled at each of a
// sequence's positions, as if all the drafts before that position were accepted. This kernel keeps the sampled tokens
// up to the first one that differs from its draft, and cuts the sequence's length back to there.
//
// The thread of a sequence's first sample request does all the work for that sequence.

{% from "parts/commit_token" import declare_commit_token %}
{% include "shared" %}

{{ bound.results }}: array<u32>;
{{ bound.requests }}: array<SampleRequest>;
{{ bound.rows }}: array<TokenRow>;

{{ declare_commit_token(ring_length) }}
@compute @workgroup_size(1)
fn main(@builtin(workgroup_id) group: vec3<u32>) {
    let request = requests[group.x];
    if request.slot == NONE || request.index != 0 {
        return;
    }
    let settings = samplers[request.slot];
    let slot = slots[request.slot];
    let filled = ring_filled(request.sequence);
    var is_accepted = slot.finished == 0;
    for (var index = 0u; index < request.count; index++) {
        var result = NONE;
        if is_accepted {
            result = results[group.x + index];
            let drafts_left = request.count - 1 - index;
            let finishes = commit_token(request.slot, settings, index, result);
            slots[request.slot].length = slot.length - drafts_left;
            is_accepted = !finishes && drafts_left > 0 && result == rows[request.first_draft + index].token;
        }
        report(request.sequence, filled + index, result);
    }
}
