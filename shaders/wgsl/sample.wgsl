// The second half of a draw: finds the k best tokens exactly, draws one, and leaves it in the lane.
//
// The k best tokens lie in the k groups with the best peaks, and none is worse than the last of those peaks.
// Few tokens reach that floor. If more do than fit, the k-th best of those that fit is a higher floor for
// another pass.

const THREADS = TOP_K;
const ROOM = 1024u;
const REPEATS = {{ repeats }}u;

{% include "shared" %}
{% include "parts/logits" %}
{{ bound.keys }}: array<vec4<u32>>;
{{ bound.peaks }}: array<Candidate>;
{{ bound.draws }}: array<Draw>;
{{ bound.samplers }}: array<Sampler>;
{{ bound.adjustments }}: array<Adjustment>;
{{ bound.lanes }}: array<Lane>;
// For each sequence, the number of passes ever made, then a ring of the latest results.
{{ bound.drawn }}: array<u32>;

var<workgroup> found: array<Candidate, ROOM>;
var<workgroup> found_count: atomic<u32>;
var<workgroup> shared_count: u32;
var<workgroup> ranked: array<Candidate, TOP_K>;
var<workgroup> best_groups: array<u32, TOP_K>;
var<workgroup> weights: array<f32, TOP_K>;
var<workgroup> running_totals: array<f32, TOP_K>;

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

// The sampling crate's `uniform`, on its first stream.
fn random(settings: Sampler) -> f32 {
    var hash = 0u;
    {% for word in ["settings.seed_low", "settings.seed_high", "0u", "settings.position"] %}
    hash = mix_bits((hash + 0x9e3779b9u) ^ {{ word }});
    {% endfor %}
    return f32(mix_bits(hash) >> 8) / 16777216.0;
}

fn mix_bits(input: u32) -> u32 {
    var x = (input ^ (input >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
}

// The first of `count` running totals that is above `bound`, or at least `bound` if `inclusive`; else the last.
fn search(count: u32, bound: f32, inclusive: bool) -> u32 {
    var low = 0u;
    var high = count - 1;
    while low < high {
        let middle = (low + high) / 2;
        if running_totals[middle] > bound || (inclusive && running_totals[middle] == bound) {
            high = middle;
        } else {
            low = middle + 1;
        }
    }
    return low;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let peak = peaks[group.x * TOP_K + t];
    let lane = draws[group.x].lane;
    if lane == NONE {
        return;
    }
    let settings = samplers[lane];
    let finished = lanes[lane].finished != 0;
    let passes = drawn[group.x * (REPEATS + 1)];
    let count = rank_tokens(t, group.x, peak, broadcast(t, settings.candidates));

    let gap = from_key(ranked[t].x) - from_key(ranked[0].x);
    let temperature = max(settings.temperature, 1e-30);
    weights[t] = select(0.0, exp(gap / temperature), t < count && gap > -100.0 * temperature);
    workgroupBarrier();
    if t < count {
        // A token under min-p keeps its place in the total for top-p.
        var total = 0.0;
        for (var i = 0u; i <= t; i++) { total += weights[i]; }
        running_totals[t] = total;
        if weights[t] >= settings.min_p { atomicMax(&found_count, t); }
    }
    workgroupBarrier();
    if t != 0 {
        return;
    }

    var result = NONE;
    if !finished {
        result = select(NON_FINITE, NO_CANDIDATE, count == 0);
        var ends = true;
        if count > 0 && ranked[0].x != NONE {
            let last = min(search(count, settings.top_p * running_totals[count - 1], true), atomicLoad(&found_count));
            result = ranked[search(last + 1, random(settings) * running_totals[last], false)].y;
            ends = false{% for i in range(16) %} | (result == settings.stop[{{ i }}]){% endfor %};
            lanes[lane].token = result;
            samplers[lane].position = settings.position + 1;
            if settings.adjusts != 0 {
                adjustments[lane * VOCABULARY + result].count++;
                adjustments[lane * VOCABULARY + result].seen_until = settings.position + 1;
            }
        }
        lanes[lane].finished = u32(ends);
    }
    drawn[group.x * (REPEATS + 1) + 1 + passes % REPEATS] = result;
    drawn[group.x * (REPEATS + 1)] = passes % REPEATS + 1;
}
