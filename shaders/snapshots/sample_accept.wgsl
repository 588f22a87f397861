// Generated from wgsl/sample_accept.wgsl for the dispatch `sample_accept`.

// Draft verification, the last dispatch of a step of speculative decoding. A token has been sampled at each of a
// sequence's positions, as if all the drafts before that position were accepted. This kernel keeps the sampled tokens
// up to the first one that differs from its draft, and cuts the sequence's length back to there.
//
// The thread of a sequence's first sample request does all the work for that sequence.

const NONE = 4294967295u;
const NON_FINITE = 4294967294u;
const NO_CANDIDATE = 4294967293u;
const PAGE_TOKENS = 32u;
const MAX_TOP_K = 256u;
const MAX_DRAFTS = 15u;
struct TokenRow { token: u32, position: u32, sequence_length: u32, block_table: u32, slot: u32, state_slot: u32, sequence_tokens: u32, draft_slot: u32, buffer_row: u32, decode_steps: u32 }
struct Span { first: u32, count: u32 }
struct Slot { length: u32, token: u32, finished: u32, decode_step: u32 }
struct SampleRequest { slot: u32, logits_row: u32, mask: u32, sequence: u32, count: u32, index: u32, first_draft: u32 }
struct Sampler { position: u32, start: u32, seed_low: u32, seed_high: u32, candidates: u32, soft_cap: f32, adjustments: u32, repeat_penalty: f32, repeat_last_n: u32, presence_penalty: f32, frequency_penalty: f32, temperature: f32, top_p: f32, min_p: f32, stop: array<u32, 16>, drafts: array<u32, 15> }
struct Adjustment { bias: u32, count: u32, seen_until: u32 }
struct TokenAdjustment { token: u32, adjustment: Adjustment }
struct SamplerStart { adjustments: u32, first: u32, end: u32 }

@group(0) @binding(1) var<storage, read> results: array<u32>;
@group(0) @binding(0) var<storage, read> requests: array<SampleRequest>;
@group(0) @binding(2) var<storage, read> rows: array<TokenRow>;

const RING_LENGTH = 16u;

@group(0) @binding(3) var<storage, read_write> samplers: array<Sampler>;
@group(0) @binding(4) var<storage, read_write> adjustments: array<Adjustment>;
@group(0) @binding(5) var<storage, read_write> slots: array<Slot>;
// For each sequence of the step, how far its ring is filled, and then the ring of its latest results.
@group(0) @binding(6) var<storage, read_write> sampled: array<u32>;

// Appends `result` to the sequence in `slot`: it becomes the next input, a draft, and a count for the penalties.
// `settings` is the slot's sampler as it was `index` results ago. Returns whether the sequence has finished, because
// of a stop token (EOS) or an error.
fn commit_token(slot: u32, settings: Sampler, index: u32, result: u32) -> bool {
    var finishes = true;
    if result < NO_CANDIDATE {
        let position = settings.position + index;
        finishes = false;
        { const i = 0u; finishes |= result == settings.stop[i]; }
        { const i = 1u; finishes |= result == settings.stop[i]; }
        { const i = 2u; finishes |= result == settings.stop[i]; }
        { const i = 3u; finishes |= result == settings.stop[i]; }
        { const i = 4u; finishes |= result == settings.stop[i]; }
        { const i = 5u; finishes |= result == settings.stop[i]; }
        { const i = 6u; finishes |= result == settings.stop[i]; }
        { const i = 7u; finishes |= result == settings.stop[i]; }
        { const i = 8u; finishes |= result == settings.stop[i]; }
        { const i = 9u; finishes |= result == settings.stop[i]; }
        { const i = 10u; finishes |= result == settings.stop[i]; }
        { const i = 11u; finishes |= result == settings.stop[i]; }
        { const i = 12u; finishes |= result == settings.stop[i]; }
        { const i = 13u; finishes |= result == settings.stop[i]; }
        { const i = 14u; finishes |= result == settings.stop[i]; }
        { const i = 15u; finishes |= result == settings.stop[i]; }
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
