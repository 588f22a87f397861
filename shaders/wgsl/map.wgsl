// The ops that make each value on its own, a thread for each.

const WIDTH = {{ width }}u;

{% include "shared" %}
{% include "parts/activation" %}
{% for name in ["x", "other", "constants", "out"] if bound[name] %}
{{ bound[name] }}: array<f32>;
{% endfor %}
{% if op == "select" %}
{{ bound.selected }}: array<u32>;
{% elif op == "store" or op == "load" %}
{{ bound.rows }}: array<Row>;
{% endif %}

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let column = id.x;
    let row = id.y;
    let at = row * WIDTH + column;
    if column >= WIDTH {
        return;
    }
    {% if op == "add" %}
    out[at] = x[at] + other[at];
    {% elif op == "scale" %}
    out[at] = x[at] * {{ factor }}{{ " * constants[column % " ~ period ~ "]" if period else "" }};
    {% elif op == "soft_cap" %}
    out[at] = soft_cap(x[at], {{ cap }});
    {% elif op == "gate" %}
    out[at] = {{ activation }}(other[{{ "row" if whole_row else "at" }}]) * x[at];
    {% elif op == "load" %}
    // Rows that no step could store are not kept.
    let source = rows[row].source;
    out[at] = select(0.0, x[min(source, {{ kept - 1 }}u) * WIDTH + column], source < {{ kept }});
    {% elif op == "slice" %}
    out[at] = x[row * {{ x_width }} + {{ start }} + column];
    {% elif op == "select" %}
    out[at] = x[selected[row] * WIDTH + column];
    {% elif op == "store" %}
    if rows[row].count > 0 {
        out[row * {{ out_width }} + {{ start }} + column] = x[at];
    }
    {% elif op == "expert_sum" %}
    var sum = 0.0;
    for (var choice = 0u; choice < {{ chosen }}; choice++) {
        let route = 2 * row * {{ chosen }} + choice;
        let share = other[route + {{ chosen }}]{{ " * constants[u32(other[route])]" if bound.constants else "" }};
        sum += share * x[(row * {{ chosen }} + choice) * WIDTH + column];
    }
    out[at] = sum;
    {% endif %}
}
