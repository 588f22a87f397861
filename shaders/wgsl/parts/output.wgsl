// The results of a product. A segment is a run of weight rows in one format, from one or more matrices.
// Each matrix has its own output buffer, and maybe a bias.

{% for segment in segments %}
{% for output in segment.outputs %}
{{ bound[output.name] }}: array<f32>;
{% endfor %}
{% endfor %}
{% if bound.residual %}
{{ bound.residual }}: array<f32>;
{% endif %}

{% for segment in segments %}
// What result `index` of the segment is multiplied by, if its matrix is `skip` weight rows in.
// `matrix` is 1 for the second matrix of a gated product.
fn row_factor{{ loop.index0 }}(matrix: u32, skip: u32, index: u32) -> f32 {
    let first = select({{ segment.factor_words | first }}u, {{ segment.factor_words | last }}u, matrix == 1);
    return load_row_factor(first + skip + min(index, {{ segment.count - 1 }}u)) * HEADROOM_{{ segment.format }};
}

// What is added to result `index` of the segment.
fn addend{{ loop.index0 }}(row: u32, index: u32) -> f32 {
    var sum = 0.0;
    {% for output in segment.outputs %}
    if index - {{ output.first }} < {{ output.count }} {
        let column = index - {{ output.first }} + {{ output.column }};
        {% if output.bias is not none %}
        sum += constants[{{ output.bias }} / 4 + column / 4][column % 4];
        {% endif %}
        {% if bound.residual %}
        sum += residual[row * {{ output.width }} + column];
        {% endif %}
    }
    {% endfor %}
    return sum;
}

fn store{{ loop.index0 }}(row: u32, index: u32, value: f32) {
    {% for output in segment.outputs %}
    if index - {{ output.first }} < {{ output.count }} {
        {{ output.name }}[row * {{ output.width }} + index - {{ output.first }} + {{ output.column }}] = value;
    }
    {% endfor %}
}

{% endfor %}
