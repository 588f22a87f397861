// The second half of a draw: finds the k best tokens exactly, draws one, and leaves it in the slot. In a step
// that verifies, it leaves it for `sample_accept` instead.
//
// The k best tokens lie in the k groups with the best peaks, and none is worse than the last of those peaks.
// Few tokens reach that floor. If more do than fit, the k-th best of those that fit is a higher floor for
// another pass.

const THREADS = TOP_K;
const ROOM = 1024u;

{% include "shared" %}
{% include "parts/logits" %}
{% include "parts/noise" %}
{{ bound.keys }}: array<vec4<u32>>;
{{ bound.peaks }}: array<Candidate>;
{{ bound.draws }}: array<Draw>;
{{ bound.samplers }}: array<Sampler>;
{% if bound.results %}
{{ bound.results }}: array<u32>;
{% else %}
{% include "parts/observe" %}
{% endif %}

var<workgroup> found: array<Candidate, ROOM>;
var<workgroup> found_count: atomic<u32>;
var<workgroup> shared_count: u32;
var<workgroup> ranked: array<Candidate, TOP_K>;
var<workgroup> best_groups: array<u32, TOP_K>;
var<workgroup> weights: array<f32, TOP_K>;
var<workgroup> best_score: atomic<u32>;
var<workgroup> winner: atomic<u32>;

// Hands thread 0's `value` to all, as a value that barriers may depend on.
fn broadcast(t: u32, value: u32) -> u32 {
    if t == 0 { shared_count = value; }
    return workgroupUniformLoad(&shared_count);
}

// The rank of `own` among the first `count` found, a multiple of 4.
fn rank_of(own: Candidate, count: u32) -> u32 {
    var rank = 0u;
    for (var other = 0u; other < count; other += 4) {
        rank += {% for i in range(4) %}u32(beats(found[other + {{ i }}], own)){{ ";" if loop.last else " + " }}{% endfor +%}
    }
    return rank;
}

fn collect(key: u32, group: u32, index: u32, floor: Candidate) {
    let candidate = Candidate(key, member(group, index));
    if key != 0 && !beats(floor, candidate) {
        let at = atomicAdd(&found_count, 1u);
        if at < ROOM { found[at] = candidate; }
    }
}

// Leaves the best tokens of draw `index` in `ranked`, and returns how many there are, up to `k`.
fn rank_tokens(t: u32, index: u32, peak: Candidate, k: u32) -> u32 {
    const QUADS = GROUP_SIZE / 4;
    found[t] = peak;
    workgroupBarrier();
    let group_rank = rank_of(peak, TOP_K);
    ranked[group_rank] = peak;
    best_groups[group_rank] = t;
    if t == 0 { atomicStore(&found_count, 0u); }
    workgroupBarrier();
    if k == 1 {
        return u32(ranked[0].x != 0);
    }
    var count = ROOM + 1;
    while count > ROOM {
        let floor = ranked[k - 1];
        for (var first = t; first < k * QUADS; first += 8 * THREADS) {
            {% for u in range(8) %}
            let at{{ u }} = first + {{ u }} * THREADS;
            let group{{ u }} = best_groups[min(at{{ u }} / QUADS, k - 1)];
            let keys{{ u }} = keys[(index * TOP_K + group{{ u }}) * QUADS + at{{ u }} % QUADS];
            {% endfor %}
            {% for u in range(8) %}
            if at{{ u }} < k * QUADS && any(keys{{ u }} >= vec4(floor.x)) {
                for (var i = 0u; i < 4; i++) { collect(keys{{ u }}[i], group{{ u }}, at{{ u }} % QUADS * 4 + i, floor); }
            }
            {% endfor %}
        }
        workgroupBarrier();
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

// Of the `count` ranked tokens that top-p and min-p keep, the one with the best score after its noise.
fn choose(t: u32, count: u32, settings: Sampler, position: u32) -> u32 {
    let token = ranked[t].y;
    let gap = from_key(ranked[t].x) - from_key(ranked[0].x);
    let temperature = max(settings.temperature, 1e-30);
    let has_weight = t < count && gap > -100.0 * temperature;
    let weight = select(0.0, exp(gap / temperature), has_weight);
    weights[t] = weight;
    if t == 0 {
        atomicStore(&best_score, 0u);
        atomicStore(&winner, NONE);
    }
    workgroupBarrier();
    var score = 0u;
    if has_weight {
        // A token under min-p keeps its place in the total for top-p.
        var total = 0.0;
        var before = 0.0;
        for (var i = 0u; i < count; i++) {
            before = select(before, total, i == t);
            total += weights[i];
        }
        if t == 0 || (before < settings.top_p * total && weight >= settings.min_p) {
            score = to_key(gap / temperature + gumbel(settings.seed_low, settings.seed_high, position, token));
            atomicMax(&best_score, score);
        }
    }
    workgroupBarrier();
    if score != 0 && score == atomicLoad(&best_score) { atomicMin(&winner, token); }
    workgroupBarrier();
    // Even a best logit that its penalties made infinite must give a real token.
    return select(atomicLoad(&winner), ranked[0].y, atomicLoad(&best_score) == 0);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let peak = peaks[group.x * TOP_K + t];
    let draw = draws[group.x];
    if draw.slot == NONE {
        return;
    }
    let settings = samplers[draw.slot];
    {% if not bound.results %}
    let finished = slots[draw.slot].finished != 0;
    let filled = ring_filled(draw.sequence);
    {% endif %}
    let count = rank_tokens(t, group.x, peak, broadcast(t, settings.candidates));
    let token = choose(t, count, settings, settings.position + draw.ahead);
    if t != 0 {
        return;
    }
    let result = select(select(token, NON_FINITE, ranked[0].x == NONE), NO_CANDIDATE, count == 0);
    {% if bound.results %}
    results[group.x] = result;
    {% else %}
    if !finished { observe(draw.slot, settings, 0, result); }
    record(draw.sequence, filled, select(result, NONE, finished));
    {% endif %}
}
