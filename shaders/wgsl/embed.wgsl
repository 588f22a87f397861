// Copies each token's row out of one shard of a table, a thread for each chunk.

{% include "shared" %}
{% include "parts/weights" %}
{{ bound.rows }}: array<Row>;
{{ bound.out }}: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let chunk = id.x;
    let index = rows[id.y].token - {{ first_row }};
    if chunk >= CHUNKS || index >= {{ row_count }} {
        return;
    }
    let values = values_{{ formats[0].name }}(load_{{ formats[0].name }}({{ offset }} + index * {{ stride }}, chunk), chunk);
    let row_factor = load_row_factor({{ factor_word }} + index);
    {% for quad in range(8) %}
    store(id.y, chunk * 32 + {{ 4 * quad }}, values[{{ quad }}] * row_factor);
    {% endfor %}
}

fn store(row: u32, column: u32, values: vec4<f32>) {
    {% for i in range(4) %}
    if column + {{ i }} < {{ width }} { out[row * {{ width }} + column + {{ i }}] = values[{{ i }}]; }
    {% endfor %}
}
