// Generated from wgsl/log_probs.wgsl for the dispatch `log_probs`.

// Log-softmax for a token that has just been sampled, and for the TOP likeliest tokens. A workgroup takes one request,
// whose unprocessed logits sample_peaks.wgsl has turned into keys and peaks.
//
// Each request has a ring of records. A token's record has the place in that ring that the token has in the ring of
// its sequence's results, so the passes of a multi-step decode do not overwrite each other.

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

// Tokens are ranked as the host's sampler ranks them. The vocabulary is dealt out to MAX_TOP_K groups in runs of RUN
// tokens, so that the likely tokens, whose ids tend to be close, land in different groups.

const VOCABULARY = 1000u;
const RUN = 8u;
const GROUP_SIZE = (VOCABULARY + RUN * MAX_TOP_K - 1) / (RUN * MAX_TOP_K) * RUN;

// `x` is a key that sorts as the adjusted logit does, and `y` is the token. An excluded token has the key 0.
alias Candidate = vec2<u32>;

// Returns token `index` of `group`.
fn group_member(group: u32, index: u32) -> u32 {
    return (index / RUN * MAX_TOP_K + group) * RUN + index % RUN;
}

// Tells whether `a` ranks above `b`. A tie goes to the lower token.
fn beats(a: Candidate, b: Candidate) -> bool {
    return (a.x > b.x) | ((a.x == b.x) & (a.y < b.y));
}

fn to_key(logit: f32) -> u32 {
    let magnitude = bitcast<u32>(logit) & 0x7fffffffu;
    return select(0x80000000u + magnitude, 0x80000000u - magnitude, logit < 0.0);
}

fn from_key(key: u32) -> f32 {
    return select(-bitcast<f32>(0x80000000u - key), bitcast<f32>(key - 0x80000000u), key >= 0x80000000u);
}

// The k best tokens lie in the k groups with the best peaks, and none is worse than the last of those peaks. Few tokens
// reach that threshold. If more do than fit in workgroup memory, the k-th best of those that fit is a higher threshold
// for another pass.

const THREADS = 256u;
// Each thread takes this many of the vocabulary's groups, and later as many of the best candidates.
const SHARE = MAX_TOP_K / THREADS;
// The candidates that fit in `found`.
const ROOM = 1024u;
// The quads of keys that a thread loads at once.
const LOADS = 8u;

@group(0) @binding(1) var<storage, read> keys: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read> peaks: array<Candidate>;

// The candidates that reach the threshold, in no order.
var<workgroup> found: array<Candidate, ROOM>;
var<workgroup> found_count: atomic<u32>;
var<workgroup> broadcast_value: u32;
// The best candidates so far, in order.
var<workgroup> ranked: array<Candidate, MAX_TOP_K>;
// The groups, in the order of their peaks.
var<workgroup> best_groups: array<u32, MAX_TOP_K>;

// Returns the peaks of request `index` that thread `t` ranks.
fn load_peaks(t: u32, index: u32) -> array<Candidate, SHARE> {
    var own_peaks: array<Candidate, SHARE>;
    for (var n = 0u; n < SHARE; n++) { own_peaks[n] = peaks[index * MAX_TOP_K + n * THREADS + t]; }
    return own_peaks;
}

// Returns thread 0's `value` to every thread, as a uniform value that barriers may depend on.
fn broadcast(t: u32, value: u32) -> u32 {
    if t == 0 { broadcast_value = value; }
    return workgroupUniformLoad(&broadcast_value);
}

// Returns the rank of `own` among the first `count` candidates in `found`. `count` is a multiple of 4.
fn rank_of(own: Candidate, count: u32) -> u32 {
    var rank = 0u;
    for (var other = 0u; other < count; other += 4) {
        rank += u32(beats(found[other], own)) + u32(beats(found[other + 1], own))
        + u32(beats(found[other + 2], own)) + u32(beats(found[other + 3], own));
    }
    return rank;
}

// Adds token `index` of `group` to `found`, if the token reaches the threshold.
fn collect(key: u32, group: u32, index: u32, threshold: Candidate) {
    let candidate = Candidate(key, group_member(group, index));
    if key != 0 && !beats(threshold, candidate) {
        let at = atomicAdd(&found_count, 1u);
        if at < ROOM { found[at] = candidate; }
    }
}

// Leaves the best tokens of request `index` in `ranked`, and returns how many there are, up to `k`.
fn find_top_k(t: u32, index: u32, own_peaks: array<Candidate, SHARE>, k: u32) -> u32 {
    const QUADS = GROUP_SIZE / 4;
    for (var n = 0u; n < SHARE; n++) { found[n * THREADS + t] = own_peaks[n]; }
    workgroupBarrier();
    for (var n = 0u; n < SHARE; n++) {
        // `k` is at most MAX_TOP_K. A compiler would unroll a constant count into code that is slow to fetch.
        let group_rank = rank_of(own_peaks[n], max(k, MAX_TOP_K));
        ranked[group_rank] = own_peaks[n];
        best_groups[group_rank] = n * THREADS + t;
    }
    if t == 0 { atomicStore(&found_count, 0u); }
    workgroupBarrier();
    // Greedy sampling needs only the best peak.
    if k == 1 {
        return u32(ranked[0].x != 0);
    }
    var count = ROOM + 1;
    while count > ROOM {
        let threshold = ranked[k - 1];
        for (var first = t; first < k * QUADS; first += LOADS * THREADS) {
            var groups: array<u32, LOADS>;
            var quads: array<vec4<u32>, LOADS>;
            {
                const n = 0u;
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            }
            {
                const n = 1u;
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            }
            {
                const n = 2u;
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            }
            {
                const n = 3u;
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            }
            {
                const n = 4u;
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            }
            {
                const n = 5u;
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            }
            {
                const n = 6u;
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            }
            {
                const n = 7u;
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            }
            {
                const n = 0u;
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            }
            {
                const n = 1u;
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            }
            {
                const n = 2u;
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            }
            {
                const n = 3u;
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            }
            {
                const n = 4u;
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            }
            {
                const n = 5u;
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            }
            {
                const n = 6u;
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            }
            {
                const n = 7u;
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            }
        }
        workgroupBarrier();
        // `found` is padded to a multiple of 4 with candidates that beat nothing.
        let so_far = atomicLoad(&found_count);
        if t < 3 && so_far + t < ROOM { found[so_far + t] = Candidate(0, NONE); }
        count = broadcast(t, so_far);
        for (var at = t; at < min(count, ROOM); at += THREADS) {
            let rank = rank_of(found[at], min(count + 3, ROOM) / 4 * 4);
            if rank < k { ranked[rank] = found[at]; }
        }
        if t == 0 { atomicStore(&found_count, 0u); }
        workgroupBarrier();
    }
    return min(count, k);
}

const REDUCE_THREADS = THREADS;

// A pair of a sum and a maximum for each thread, and then 16 partial results.
var<workgroup> reduced: array<vec2<f32>, REDUCE_THREADS + 16>;

// Returns the sum of every thread's `sum`, and the largest `peak`. All threads must call this function together.
fn reduce(t: u32, sum: f32, peak: f32) -> vec2<f32> {
    reduced[t] = vec2(sum, peak);
    workgroupBarrier();
    if t < 16 {
        var total = reduced[t];
        for (var i = 1u; i < REDUCE_THREADS / 16; i++) {
            let next = reduced[i * 16 + t];
            total = vec2(total.x + next.x, max(total.y, next.y));
        }
        reduced[REDUCE_THREADS + t] = total;
    }
    workgroupBarrier();
    var total = reduced[REDUCE_THREADS];
    for (var i = 1u; i < 16; i++) {
        let next = reduced[REDUCE_THREADS + i];
        total = vec2(total.x + next.x, max(total.y, next.y));
    }
    return total;
}

const RING_LENGTH = 16u;
const TOP = 20u;
const RECORD_WORDS = 1 + 2 * TOP;

@group(0) @binding(0) var<storage, read> requests: array<SampleRequest>;
@group(0) @binding(3) var<storage, read> logits: array<f32>;
@group(0) @binding(4) var<storage, read> sampled: array<u32>;
@group(0) @binding(5) var<storage, read_write> records: array<u32>;

// Returns exp(logit - largest) for four keys. A key that pads the vocabulary gives 0.
fn weights_of(quad: vec4<u32>, largest: f32) -> vec4<f32> {
    let gaps = vec4(from_key(quad.x), from_key(quad.y), from_key(quad.z), from_key(quad.w)) - largest;
    return select(vec4(0.0), exp(max(gaps, vec4(-100.0))), quad != vec4(0u));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let request = requests[group.x];
    if request.slot == NONE {
        return;
    }
    let ring = request.sequence * (RING_LENGTH + 1);
    let place = (sampled[ring] + RING_LENGTH - request.count + request.index) % RING_LENGTH;
    let token = sampled[ring + 1 + place];
    // A sequence that has finished or failed has no token, and neither has a row after a rejected draft.
    if token >= NO_CANDIDATE {
        return;
    }
    _ = find_top_k(t, group.x, load_peaks(t, group.x), TOP);
    let largest = from_key(ranked[0].x);

    const QUADS = MAX_TOP_K * GROUP_SIZE / 4;
    var sums = vec4(0.0);
    for (var at = t; at < QUADS; at += THREADS) {
        sums += weights_of(keys[group.x * QUADS + at], largest);
    }
    let log_total = log(reduce(t, sums.x + sums.y + sums.z + sums.w, 0.0).x);

    let record = (group.x * RING_LENGTH + place) * RECORD_WORDS;
    if t == 0 {
        records[record] = bitcast<u32>(logits[request.logits_row * VOCABULARY + token] - largest - log_total);
    }
    if t < TOP {
        records[record + 1 + 2 * t] = ranked[t].y;
        records[record + 2 + 2 * t] = bitcast<u32>(from_key(ranked[t].x) - largest - log_total);
    }
}
