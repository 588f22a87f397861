// Generated from wgsl/route.wgsl for the dispatch `route 4`.

// MoE routing: chooses each token's top-k experts from the router's logits, and weights them by a softmax over the
// chosen logits.
//
// A workgroup takes one token. A thread takes one expert at a time, and finds its rank by counting the experts that
// beat it.

const THREADS = 32u;
const EXPERTS = 8u;
const CHOSEN = 2u;

@group(0) @binding(0) var<storage, read> logits: array<f32>;
// For each token, the indices of the chosen experts, and then their weights.
@group(0) @binding(1) var<storage, read_write> out: array<f32>;

// The keys are integers that sort as the logits do. Any bits have a rank, so the choice is valid even for NaN.
var<workgroup> keys: array<i32, EXPERTS>;
// The logits of the chosen experts, highest first.
var<workgroup> best: array<f32, CHOSEN>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    for (var expert = t; expert < EXPERTS; expert += THREADS) {
        let bits = bitcast<i32>(logits[group.x * EXPERTS + expert]);
        keys[expert] = select(bits, -(bits & 0x7fffffff), bits < 0);
    }
    workgroupBarrier();
    for (var expert = t; expert < EXPERTS; expert += THREADS) {
        let own = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            let key = keys[other];
            rank += u32((key > own) | ((key == own) & (other < expert)));
        }
        if rank < CHOSEN {
            out[2 * group.x * CHOSEN + rank] = f32(expert);
            best[rank] = logits[group.x * EXPERTS + expert];
        }
    }
    workgroupBarrier();
    for (var rank = t; rank < CHOSEN; rank += THREADS) {
        var total = 0.0;
        for (var other = 0u; other < CHOSEN; other++) {
            total += exp(best[other] - best[0]);
        }
        out[(2 * group.x + 1) * CHOSEN + rank] = exp(best[rank] - best[0]) / total;
    }
}
