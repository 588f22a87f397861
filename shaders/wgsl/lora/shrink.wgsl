// The first half of a LoRA op that no GEMV has fused: multiplies each token by its adapter's A. A team of LANES
// threads makes four values of one token's low-rank vector. Tokens with the same adapter share A through the cache.
{% from "parts/unroll" import unroll %}
{% from "parts/prologue" import declare_reader %}

const THREADS = {{ threads }}u;
const TOKENS = {{ tokens }}u;
const LANES = THREADS / TOKENS;
const COLUMNS = {{ columns }}u;
// A row of A is padded with zeros to whole chunks. It holds the first quad of every chunk, then the second, and so on.
const QUADS = (COLUMNS + 31) / 32 * 8;
const RANK = {{ matrices.rank }}u;
const ADAPTERS = {{ matrices.adapters }}u;

{{ bound.lora_weights }}: array<vec4<f32>>;
{{ bound.lora_adapters }}: array<u32>;
{{ bound.low_rank }}: array<vec4<f32>>;
{{ declare_reader("x", columns, columns, 0) }}

var<workgroup> sums: array<vec4<f32>, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let lane = t % LANES;
    let token = group.x * TOKENS + t / LANES;
    // A token without an adapter gets a vector too, which expand.wgsl ignores.
    let adapter = min(lora_adapters[token], ADAPTERS - 1);
    let first = {{ matrices.a }}u / 4 + (adapter * RANK + 4 * group.y) * QUADS;

    var sum = vec4<f32>();
    for (var start = 0u; start < QUADS; start += 4 * LANES) {
        {% call unroll("u", 4) %}
        // Past the end of a row, `read_x` gives zeros.
        let quad = start + u * LANES + lane;
        let values = read_x(token, quad);
        let at = first + quad % 8 * (QUADS / 8) + min(quad, QUADS - 1) / 8;
        {% call unroll("r", 4) %}
        sum[r] += dot(values, lora_weights[at + r * QUADS]);
        {% endcall %}
        {% endcall %}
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
