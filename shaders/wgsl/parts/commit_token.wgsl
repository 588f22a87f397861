{% from "parts/unroll" import unroll %}

{# Declares the buffers that a sampled token changes, and the functions that change them. Each sequence reports its
   tokens to the host in a ring of `ring_length` results. #}
{% macro declare_commit_token(ring_length) %}
const RING_LENGTH = {{ ring_length }}u;

{{ bound.samplers }}: array<Sampler>;
{{ bound.adjustments }}: array<Adjustment>;
{{ bound.slots }}: array<Slot>;
// For each sequence of the step, how far its ring is filled, and then the ring of its latest results.
{{ bound.sampled }}: array<u32>;

// Appends `result` to the sequence in `slot`: it becomes the next input, a draft, and a count for the penalties.
// `settings` is the slot's sampler as it was `index` results ago. Returns whether the sequence has finished, because
// of a stop token (EOS) or an error.
fn commit_token(slot: u32, settings: Sampler, index: u32, result: u32) -> bool {
    var finishes = true;
    if result < NO_CANDIDATE {
        let position = settings.position + index;
        finishes = false;
        {% call unroll("i", 16) %}
            finishes |= result == settings.stop[i];
        {% endcall %}
        slots[slot].token = result;
        samplers[slot].position = position + 1;
        if position - settings.start < MAX_DRAFTS {
            samplers[slot].drafts[position - settings.start] = result;
        }
        if settings.adjustments != NONE {
            adjustments[settings.adjustments + result].count++;
            adjustments[settings.adjustments + result].seen_until = position + 1;
        }
    }
    slots[slot].finished = u32(finishes);
    return finishes;
}

fn ring_filled(sequence: u32) -> u32 {
    return sampled[sequence * (RING_LENGTH + 1)];
}

// Reports `result` to the host, after the `filled` results that the sequence's ring already has.
fn report(sequence: u32, filled: u32, result: u32) {
    sampled[sequence * (RING_LENGTH + 1) + 1 + filled % RING_LENGTH] = result;
    sampled[sequence * (RING_LENGTH + 1)] = filled % RING_LENGTH + 1;
}
{% endmacro %}
