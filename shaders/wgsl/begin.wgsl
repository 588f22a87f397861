// Starts a pass: takes the tokens and positions that only the device knows from the slots, and advances every
// slot. The host pads the rows to whole workgroups.

{% include "shared" %}
{{ bound.requests }}: array<Row>;
{{ bound.samplers }}: array<Sampler>;
{{ bound.rows }}: array<Row>;
{{ bound.slots }}: array<Slot>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var row = requests[id.x];
    if row.proposer != 0 {
        row.token = samplers[row.proposer - 1].drafts[row.token];
    }
    var repeat = 0u;
    if row.position == NONE {
        let slot = slots[row.slot];
        row.position = 0;
        if slot.finished == 0 {
            row.token = slot.token;
            row.position = slot.length;
            row.end = slot.length + 1;
            row.source += slot.repeat;
            repeat = (slot.repeat + 1) % row.decode_steps;
        }
    }
    if row.position + 1 == row.end {
        slots[row.slot] = Slot(row.end, row.token, 0, repeat);
    }
    rows[id.x] = row;
}
