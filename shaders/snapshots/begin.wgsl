// Generated from wgsl/begin.wgsl for the dispatch `begin`.

// Starts a forward pass, with a thread for each token. It completes the host's rows with what only the device knows,
// and advances each sequence slot. That is what lets multi-step decoding and draft verification run without a round
// trip to the host.
//
// The host pads the rows to whole workgroups.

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

@group(0) @binding(0) var<storage, read> host_rows: array<TokenRow>;
@group(0) @binding(1) var<storage, read> samplers: array<Sampler>;
@group(0) @binding(2) var<storage, read_write> rows: array<TokenRow>;
@group(0) @binding(3) var<storage, read_write> slots: array<Slot>;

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
