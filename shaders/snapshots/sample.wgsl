// Generated from wgsl/sample.wgsl for the dispatch `sample`.

// The second half of sampling: finds the top k tokens exactly, applies the temperature, top-p and min-p, and samples one
// token by the Gumbel-max trick. The token goes to the sequence's slot, or to sample_accept.wgsl in a step that
// verifies drafts. A workgroup takes one sample request.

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

// The noise for Gumbel-max sampling, as `gumbel` in the sampling crate defines it. The noise is a hash of the seed, the
// position and the token, so it depends on neither batching nor speculation.

fn mix_bits(input: u32) -> u32 {
    var x = (input ^ (input >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

fn absorb(hash: u32, word: u32) -> u32 {
    return mix_bits((hash + 0x9e3779b9u) ^ word);
}

// Maps a hash to a uniform number between 0 and 1.
fn to_unit(hash: u32) -> f32 {
    return (f32(hash) + 0.5) / 4294967296.0;
}

fn gumbel(seed_low: u32, seed_high: u32, position: u32, token: u32) -> f32 {
    var hash = absorb(0, seed_low);
    hash = absorb(hash, seed_high);
    hash = absorb(hash, position);
    hash = absorb(hash, token);
    hash = mix_bits(hash);
    if hash < 0x80000000u {
        return -log(-log(to_unit(hash)));
    }
    // The winners' uniform numbers are near 1, where f32 and `log` are too coarse. For such a number 1 - v,
    // -log(1 - v) is 2 atanh(s) with s = v / (2 - v), and atanh has a fast series.
    let v = to_unit(~hash);
    let s = v / (2.0 - v);
    var series = 2.0 / 13.0;
    series = series * (s * s) + 2.0 / 11.0;
    series = series * (s * s) + 2.0 / 9.0;
    series = series * (s * s) + 2.0 / 7.0;
    series = series * (s * s) + 2.0 / 5.0;
    series = series * (s * s) + 2.0 / 3.0;
    series = series * (s * s) + 2.0;
    return -log(s * series);
}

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

@group(0) @binding(0) var<storage, read> requests: array<SampleRequest>;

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

var<workgroup> weights: array<f32, MAX_TOP_K>;
var<workgroup> best_score: atomic<u32>;
var<workgroup> winner: atomic<u32>;

// Returns the logit of the candidate at `rank`, minus the best logit.
fn gap_to_best(rank: u32) -> f32 {
    return from_key(ranked[rank].x) - from_key(ranked[0].x);
}

// Samples from the `count` ranked tokens. Of the tokens that top-p and min-p keep, the winner is the one whose logit
// is highest after the temperature and the Gumbel noise.
fn gumbel_max(t: u32, count: u32, settings: Sampler, position: u32) -> u32 {
    let temperature = max(settings.temperature, 1e-30);
    for (var rank = t; rank < count; rank += THREADS) {
        let gap = gap_to_best(rank);
        weights[rank] = select(0.0, exp(gap / temperature), gap > -100.0 * temperature);
    }
    if t == 0 {
        atomicStore(&best_score, 0u);
        atomicStore(&winner, NONE);
    }
    workgroupBarrier();
    var scores = array<u32, SHARE>();
    for (var n = 0u; n < SHARE; n++) {
        let rank = n * THREADS + t;
        let gap = gap_to_best(rank);
        if !(rank < count && gap > -100.0 * temperature) { continue; }
        // A token under min-p keeps its place in the total for top-p.
        var total = 0.0;
        var before = 0.0;
        for (var i = 0u; i < count; i++) {
            before = select(before, total, i == rank);
            total += weights[i];
        }
        if rank == 0 || (before < settings.top_p * total && weights[rank] >= settings.min_p) {
            let noise = gumbel(settings.seed_low, settings.seed_high, position, ranked[rank].y);
            scores[n] = to_key(gap / temperature + noise);
            atomicMax(&best_score, scores[n]);
        }
    }
    workgroupBarrier();
    for (var n = 0u; n < SHARE; n++) {
        if scores[n] != 0 && scores[n] == atomicLoad(&best_score) { atomicMin(&winner, ranked[n * THREADS + t].y); }
    }
    workgroupBarrier();
    // Even a best logit that its penalties made infinite must give a real token.
    return select(atomicLoad(&winner), ranked[0].y, atomicLoad(&best_score) == 0);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let own_peaks = load_peaks(t, group.x);
    let request = requests[group.x];
    if request.slot == NONE {
        return;
    }
    let settings = samplers[request.slot];
    let finished = slots[request.slot].finished != 0;
    let filled = ring_filled(request.sequence);
    let count = find_top_k(t, group.x, own_peaks, broadcast(t, settings.candidates));
    let token = gumbel_max(t, count, settings, settings.position + request.index);
    if t != 0 {
        return;
    }
    let result = select(select(token, NON_FINITE, ranked[0].x == NONE), NO_CANDIDATE, count == 0);
    if !finished { commit_token(request.slot, settings, 0, result); }
    report(request.sequence, filled, select(result, NONE, finished));
}
