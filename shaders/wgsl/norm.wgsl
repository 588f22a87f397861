// The root-mean-square norm, a workgroup for each run of SIZE values.

const THREADS = {{ threads }}u;
const SIZE = {{ size }}u;

{% for name in ["x", "constants", "out"] if bound[name] %}
{{ bound[name] }}: array<f32>;
{% endfor %}
{% include "parts/reduce" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let start = group.y * {{ width }} + group.x * SIZE;
    var squares = 0.0;
    for (var i = t; i < SIZE; i += THREADS) {
        squares += x[start + i] * x[start + i];
    }
    let factor = inverseSqrt(reduce(t, squares, 0.0).x / f32(SIZE) + {{ eps }});
    for (var i = t; i < SIZE; i += THREADS) {
        out[start + i] = x[start + i] * factor{{ " * constants[i]" if bound.constants else "" }};
    }
}
