// What a draw leaves behind: in its slot, its sampler, and the record that the host reads.

const RING = {{ ring }}u;

{{ bound.adjustments }}: array<Adjustment>;
{{ bound.slots }}: array<Slot>;
// For each sequence, how far its ring is filled, then a ring of its latest results.
{{ bound.drawn }}: array<u32>;

// Gives `slot` the result of the draw that is `ahead` of `settings`, and tells whether that finishes it.
fn observe(slot: u32, settings: Sampler, ahead: u32, result: u32) -> bool {
    var ends = true;
    if result < NO_CANDIDATE {
        let position = settings.position + ahead;
        ends = false{% for i in range(16) %} | (result == settings.stop[{{ i }}]){% endfor %};
        slots[slot].token = result;
        samplers[slot].position = position + 1;
        if position - settings.start < DRAFTS {
            samplers[slot].drafts[position - settings.start] = result;
        }
        if settings.adjustments != NONE {
            adjustments[settings.adjustments + result].count++;
            adjustments[settings.adjustments + result].seen_until = position + 1;
        }
    }
    slots[slot].finished = u32(ends);
    return ends;
}

fn ring_filled(sequence: u32) -> u32 {
    return drawn[sequence * (RING + 1)];
}

fn record(sequence: u32, filled: u32, result: u32) {
    drawn[sequence * (RING + 1) + 1 + filled % RING] = result;
    drawn[sequence * (RING + 1)] = filled % RING + 1;
}
