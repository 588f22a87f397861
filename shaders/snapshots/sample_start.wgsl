// Generated from wgsl/sample_start.wgsl for the dispatch `sample_start`.

// Initialises a new sampler's logit biases and penalty counts: it scatters the few adjustments that the host lists over
// the sampler's row of the table. A row is megabytes, too much for the host to write in every round of speculation.
//
// A thread takes one token of one sampler, and looks for the token in the list by binary search.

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

const VOCABULARY = 1000u;

@group(0) @binding(0) var<storage, read> starts: array<SamplerStart>;
@group(0) @binding(1) var<storage, read> listed: array<TokenAdjustment>;
@group(0) @binding(2) var<storage, read_write> adjustments: array<Adjustment>;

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
