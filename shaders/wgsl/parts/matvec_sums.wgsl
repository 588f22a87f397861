{# The reduction at the end of `matvec.wgsl`, which uses that kernel's constants. #}
{% macro declare_team_sums(lanes, subgroups) %}
{% from "parts/unroll" import unroll %}
// Adds up the partial sums of each team of LANES threads. All threads call `join_team` and `contribute` together,
// and after a barrier any thread may call `total`. Sum `index` belongs to team `index % OUTPUTS / TEAM_OUTPUTS`.

// Each sum's lanes are padded, so that the threads that add them up read from different banks.
var<workgroup> partial_sums: array<f32, TOKENS * MATRICES * OUTPUTS * (LANES + 1)>;

{% if subgroups %}
// For each thread, the number of threads that its partial sums stand for.
var<workgroup> pooled: array<u32, THREADS>;

// Returns whether the thread's subgroup can pool its sums with `subgroupAdd`. WGSL does not say how large a subgroup
// is or which threads are in it, so this function checks that they are consecutive and of one team. If they are
// not, each thread contributes its own sums.
fn join_team(t: u32) -> bool {
    let lowest = subgroupMin(t);
    let highest = subgroupMax(t);
    let count = subgroupAdd(1u);
    let pools = (highest - lowest + 1 == count) & (lowest / LANES == highest / LANES);
    pooled[t] = select(1, count, pools);
    return pools;
}

fn contribute(index: u32, lane: u32, pools: bool, sum: f32) {
    partial_sums[index * (LANES + 1) + lane] = select(sum, subgroupAdd(sum), pools);
}

fn total(index: u32) -> f32 {
    var sum = 0.0;
    for (var lane = 0u; lane < LANES; lane += pooled[index % OUTPUTS / TEAM_OUTPUTS * LANES + lane]) {
        sum += partial_sums[index * (LANES + 1) + lane];
    }
    return sum;
}
{% else %}
fn join_team(t: u32) -> bool {
    return false;
}

fn contribute(index: u32, lane: u32, pools: bool, sum: f32) {
    partial_sums[index * (LANES + 1) + lane] = sum;
}

fn total(index: u32) -> f32 {
    // Four independent chains of additions hide each other's latency.
    var chains = vec4<f32>();
    {% call unroll("lane", lanes) %}
    chains[lane % 4] += partial_sums[index * (LANES + 1) + lane];
    {% endcall %}
    return chains.x + chains.y + chains.z + chains.w;
}
{% endif %}
{% endmacro %}
