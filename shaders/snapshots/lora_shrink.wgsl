// Generated from wgsl/lora/shrink.wgsl for the dispatch `lora_shrink 2048x16`.

// The first half of a LoRA op that no GEMV has fused: multiplies each token by its adapter's A. A team of LANES
// threads makes four values of one token's low-rank vector. Tokens with the same adapter share A through the cache.

const THREADS = 256u;
const TOKENS = 4u;
const LANES = THREADS / TOKENS;
const COLUMNS = 2048u;
// A row of A is padded with zeros to whole chunks. It holds the first quad of every chunk, then the second, and so on.
const QUADS = (COLUMNS + 31) / 32 * 8;
const RANK = 16u;
const ADAPTERS = 1u;

@group(0) @binding(2) var<storage, read> lora_weights: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> lora_adapters: array<u32>;
@group(0) @binding(1) var<storage, read_write> low_rank: array<vec4<f32>>;
@group(0) @binding(0) var<storage, read> x: array<vec4<f32>>;

fn read_x(row: u32, quad: u32) -> vec4<f32> {
    var values = vec4<f32>();
    if quad < COLUMNS / 4 { values = x[row * 512 + 0 + quad]; }
    return values;
}

var<workgroup> sums: array<vec4<f32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let lane = t % LANES;
    let token = group.x * TOKENS + t / LANES;
    // A token without an adapter gets a vector too, which expand.wgsl ignores.
    let adapter = min(lora_adapters[token], ADAPTERS - 1);
    let first = 0u / 4 + (adapter * RANK + 4 * group.y) * QUADS;

    var sum = vec4<f32>();
    for (var start = 0u; start < QUADS; start += 4 * LANES) {
        {
            const u = 0u;
            // Past the end of a row, `read_x` gives zeros.
            let quad = start + u * LANES + lane;
            let values = read_x(token, quad);
            let at = first + quad % 8 * (QUADS / 8) + min(quad, QUADS - 1) / 8;
            { const r = 0u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 1u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 2u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 3u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
        }
        {
            const u = 1u;
            // Past the end of a row, `read_x` gives zeros.
            let quad = start + u * LANES + lane;
            let values = read_x(token, quad);
            let at = first + quad % 8 * (QUADS / 8) + min(quad, QUADS - 1) / 8;
            { const r = 0u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 1u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 2u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 3u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
        }
        {
            const u = 2u;
            // Past the end of a row, `read_x` gives zeros.
            let quad = start + u * LANES + lane;
            let values = read_x(token, quad);
            let at = first + quad % 8 * (QUADS / 8) + min(quad, QUADS - 1) / 8;
            { const r = 0u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 1u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 2u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 3u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
        }
        {
            const u = 3u;
            // Past the end of a row, `read_x` gives zeros.
            let quad = start + u * LANES + lane;
            let values = read_x(token, quad);
            let at = first + quad % 8 * (QUADS / 8) + min(quad, QUADS - 1) / 8;
            { const r = 0u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 1u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 2u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
            { const r = 3u; sum[r] += dot(values, lora_weights[at + r * QUADS]); }
        }
    }
    sums[t] = sum;
    workgroupBarrier();

    if lane < 16 {
        for (var other = 16u; other < LANES; other += 16) {
            sum += sums[t + other];
        }
        sums[t] = sum;
    }
    workgroupBarrier();

    if lane == 0 {
        for (var other = 1u; other < 16; other++) {
            sum += sums[t + other];
        }
        low_rank[token * (RANK / 4) + group.y] = sum;
    }
}
