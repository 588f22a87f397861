// The rotary position embedding, a thread for each value.

{% include "shared" %}
{% from "parts/rope" import declare %}
{{ bound.x }}: array<f32>;
{{ bound.constants }}: array<u32>;
{{ bound.rows }}: array<Row>;
{{ bound.out }}: array<f32>;
{{ declare("x", rope) }}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < {{ width }} {
        let i = id.x % {{ head_size }};
        let head = id.y * {{ width }} + id.x - i;
        out[head + i] = turn_x(i, rows[id.y].position, x[head + i], x[head + partner_x(i)]);
    }
}
