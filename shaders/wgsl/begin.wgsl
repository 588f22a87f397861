// Starts a forward pass, with a thread for each token. It completes the host's rows with what only the device knows,
// and advances each sequence slot. That is what lets multi-step decoding and draft verification run without a round
// trip to the host.
//
// The host pads the rows to whole workgroups.

{% include "shared" %}

{{ bound.host_rows }}: array<TokenRow>;
{{ bound.samplers }}: array<Sampler>;
{{ bound.rows }}: array<TokenRow>;
{{ bound.slots }}: array<Slot>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    var row = host_rows[id.x];
    // A draft token comes from the sampler of the slot that proposed it.
    if row.draft_slot != 0 {
        row.token = samplers[row.draft_slot - 1].drafts[row.token];
    }
    // A decoding sequence continues with its last sampled token. The row of a finished sequence has no effect.
    var decode_step = 0u;
    if row.position == NONE {
        let slot = slots[row.slot];
        row.position = 0;
        if slot.finished == 0 {
            row.token = slot.token;
            row.position = slot.length;
            row.sequence_length = slot.length + 1;
            row.buffer_row += slot.decode_step;
            decode_step = (slot.decode_step + 1) % row.decode_steps;
        }
    }
    // The thread of a sequence's last token updates the slot.
    if row.position + 1 == row.sequence_length {
        slots[row.slot] = Slot(row.sequence_length, row.token, 0, decode_step);
    }
    rows[id.x] = row;
}
