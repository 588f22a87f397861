// Reads a whole buffer once, to measure the memory's bandwidth.

{{ bound.x }}: array<vec4<u32>>;
{{ bound.out }}: array<vec4<u32>>;

@compute @workgroup_size(256)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let start = group.x * {{ loads }} * 256 + t;
    let sum = x[start]{% for n in range(1, loads) %} + x[start + {{ n * 256 }}]{% endfor %};
    // The driver cannot know that this is rare, so it must do every load.
    if all(sum == vec4(1u, 2u, 3u, 4u)) {
        out[0] = sum;
    }
}
