// Generated from wgsl/bandwidth.wgsl for the dispatch `bandwidth`.

// Reads a whole buffer once, to measure memory bandwidth. A workgroup reads LOADS * THREADS consecutive quads of
// words, in coalesced loads that are unrolled so that all of them are in flight together.

const THREADS = 256u;
const LOADS = 8u;

@group(0) @binding(0) var<storage, read> x: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> out: array<vec4<u32>>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let start = group.x * LOADS * THREADS + t;
    var sum = x[start];
    sum += x[start + 1 * THREADS];
    sum += x[start + 2 * THREADS];
    sum += x[start + 3 * THREADS];
    sum += x[start + 4 * THREADS];
    sum += x[start + 5 * THREADS];
    sum += x[start + 6 * THREADS];
    sum += x[start + 7 * THREADS];
    // The driver cannot know that this condition is rare, so it must do every load.
    if all(sum == vec4(1u, 2u, 3u, 4u)) {
        out[0] = sum;
    }
}
