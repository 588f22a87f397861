// Adds up the sums of each team of LANES threads. All threads call `join_team` and `contribute` together, and
// after a barrier any may call `total`. Sum `index` belongs to team `index % OUTPUTS / PER`.

// Padded, so that the threads that add them up read from different banks.
var<workgroup> sums: array<f32, ROWS * MATRICES * OUTPUTS * (LANES + 1)>;

{% if subgroups %}
// For each thread, the number of threads that its sums stand for.
var<workgroup> pooled: array<u32, THREADS>;

// Whether the thread's subgroup can pool its sums. WGSL does not say how large a subgroup is or which threads are
// in it, so this looks: they must be consecutive, and of one team. If not, each speaks for itself.
fn join_team(t: u32) -> bool {
    let lowest = subgroupMin(t);
    let highest = subgroupMax(t);
    let count = subgroupAdd(1u);
    let pools = (highest - lowest + 1 == count) & (lowest / LANES == highest / LANES);
    pooled[t] = select(1, count, pools);
    return pools;
}

fn contribute(index: u32, lane: u32, pools: bool, sum: f32) {
    sums[index * (LANES + 1) + lane] = select(sum, subgroupAdd(sum), pools);
}

fn total(index: u32) -> f32 {
    var sum = 0.0;
    for (var lane = 0u; lane < LANES; lane += pooled[index % OUTPUTS / PER * LANES + lane]) {
        sum += sums[index * (LANES + 1) + lane];
    }
    return sum;
}
{% else %}
fn join_team(t: u32) -> bool {
    return false;
}

fn contribute(index: u32, lane: u32, pools: bool, sum: f32) {
    sums[index * (LANES + 1) + lane] = sum;
}

fn total(index: u32) -> f32 {
    var parts = vec4<f32>();
    {% for lane in range(lanes) %}
    parts[{{ lane % 4 }}] += sums[index * (LANES + 1) + {{ lane }}];
    {% endfor %}
    return parts.x + parts.y + parts.z + parts.w;
}
{% endif %}
