// RMSNorm. A workgroup takes one run of SIZE values of one token: its threads sum the squares together, and then each
// thread scales the values that it read.

{% from "parts/reduce" import declare_reduce %}
const THREADS = {{ threads }}u;
const WIDTH = {{ width }}u;
const SIZE = {{ size }}u;
const EPS = {{ eps }};

{{ bound.x }}: array<f32>;
{{ bound.out }}: array<f32>;
{% if has_weight %}
{{ bound.weight }}: array<f32>;
{% endif %}

{{ declare_reduce("THREADS") }}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let start = group.y * WIDTH + group.x * SIZE;
    var squares = 0.0;
    for (var i = t; i < SIZE; i += THREADS) {
        squares += x[start + i] * x[start + i];
    }
    let factor = inverseSqrt(reduce(t, squares, 0.0).x / f32(SIZE) + EPS);
    for (var i = t; i < SIZE; i += THREADS) {
        out[start + i] = x[start + i] * factor{{ " * weight[i]" if has_weight else "" }};
    }
}
