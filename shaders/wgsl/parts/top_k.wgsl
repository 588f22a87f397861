{% from "parts/unroll" import unroll %}

{# Declares the second stage of a top-k selection by a workgroup of `threads`, over the keys and peaks that
   sample_peaks.wgsl wrote. The kernel must declare its candidates too. #}
{% macro declare_top_k(threads) %}
// The k best tokens lie in the k groups with the best peaks, and none is worse than the last of those peaks. Few tokens
// reach that threshold. If more do than fit in workgroup memory, the k-th best of those that fit is a higher threshold
// for another pass.

const THREADS = {{ threads }}u;
// Each thread takes this many of the vocabulary's groups, and later as many of the best candidates.
const SHARE = MAX_TOP_K / THREADS;
// The candidates that fit in `found`.
const ROOM = 1024u;
// The quads of keys that a thread loads at once.
const LOADS = 8u;

{{ bound.keys }}: array<vec4<u32>>;
{{ bound.peaks }}: array<Candidate>;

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
            {% call unroll("n", 8) %}
                let at = first + n * THREADS;
                groups[n] = best_groups[min(at / QUADS, k - 1)];
                quads[n] = keys[(index * MAX_TOP_K + groups[n]) * QUADS + at % QUADS];
            {% endcall %}
            {% call unroll("n", 8) %}
                let at = first + n * THREADS;
                let quad = quads[n];
                if at < k * QUADS && any(quad >= vec4(threshold.x)) {
                    for (var i = 0u; i < 4; i++) { collect(quad[i], groups[n], at % QUADS * 4 + i, threshold); }
                }
            {% endcall %}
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
{% endmacro %}
