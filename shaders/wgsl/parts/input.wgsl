// The input of a product, four values at a time, with the op before it folded in: a gate, or a norm's weight.
// Rows are padded with zeros to whole chunks.

const COLUMNS = {{ columns }}u;
const QUADS = {{ chunks * 8 }}u;

{% for name in ["x", "gate"] if bound[name] %}
{{ bound[name] }}: array<{{ "f32" if columns % 4 else "vec4<f32>" }}>;

fn read_{{ name }}(row: u32, quad: u32) -> vec4<f32> {
    var values = vec4<f32>();
    {% if columns % 4 %}
    {% for i in range(4) %}
    if quad * 4 + {{ i }} < COLUMNS { values[{{ i }}] = {{ name }}[row * COLUMNS + quad * 4 + {{ i }}]; }
    {% endfor %}
    {% else %}
    if quad < COLUMNS / 4 { values = {{ name }}[row * (COLUMNS / 4) + quad]; }
    {% endif %}
    return values;
}

{% endfor %}
fn input(row: u32, quad: u32) -> vec4<f32> {
    {% if bound.gate %}
    let g = read_gate(row, quad);
    return read_x(row, quad) * vec4({% for c in "xyzw" %}{{ gate_activation }}(g.{{ c }}), {% endfor %});
    {% else %}
    return read_x(row, quad);
    {% endif %}
}

fn norm_weight(quad: u32) -> vec4<f32> {
    {% if norm and norm.weight is not none %}
    return constants[{{ norm.weight }} / 4 + min(quad, QUADS - 1)];
    {% else %}
    return vec4(1.0);
    {% endif %}
}
