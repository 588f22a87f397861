// Reads a whole buffer once, to measure memory bandwidth. A workgroup reads LOADS * THREADS consecutive quads of
// words, in coalesced loads that are unrolled so that all of them are in flight together.

const THREADS = {{ threads }}u;
const LOADS = {{ loads }}u;

{{ bound.x }}: array<vec4<u32>>;
{{ bound.out }}: array<vec4<u32>>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let start = group.x * LOADS * THREADS + t;
    var sum = x[start];
    {% for load in range(1, loads) %}
    sum += x[start + {{ load }} * THREADS];
    {% endfor %}
    // The driver cannot know that this condition is rare, so it must do every load.
    if all(sum == vec4(1u, 2u, 3u, 4u)) {
        out[0] = sum;
    }
}
