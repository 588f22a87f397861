{# Reads the buffer `activations`, which `quantize_activations.wgsl` writes and describes. `layout` is a
   `parts::ActivationLayout`. The kernel must declare CHUNKS, and call `declare_dots`. #}
{% macro declare_activations(layout) %}
{{ bound.activations }}: array<vec4<u32>>;

const ROW_QUADS = {{ layout.row_quads }}u;

{% if layout.encoding == "int8" %}
fn load_inputs(row: u32, chunk: u32) -> Inputs {
    let start = row * ROW_QUADS;
    let at = start + 2 * CHUNKS + chunk / 2;
    let scale = bitcast<f32>(activations[at][chunk % 2 * 2]);
    let sum = bitcast<f32>(activations[at][chunk % 2 * 2 + 1]);
    return Inputs(activations[start + chunk], activations[start + CHUNKS + chunk], scale, sum);
}
{% elif layout.encoding == "f32" %}
fn load_quad(row: u32, chunk: u32, quad: u32) -> vec4<f32> {
    return bitcast<vec4<f32>>(activations[row * ROW_QUADS + quad * CHUNKS + chunk]);
}

fn load_inputs(row: u32, chunk: u32) -> Inputs {
    return Inputs(
        load_quad(row, chunk, 0), load_quad(row, chunk, 1), load_quad(row, chunk, 2), load_quad(row, chunk, 3),
        load_quad(row, chunk, 4), load_quad(row, chunk, 5), load_quad(row, chunk, 6), load_quad(row, chunk, 7),
    );
}
{% else %}
fn load_inputs(row: u32, chunk: u32) -> Inputs {
    let at = row * ROW_QUADS + 4 * chunk;
    return Inputs(activations[at], activations[at + 1], activations[at + 2], activations[at + 3]);
}

// The factor that undoes the scaling of the row to the range of f16.
fn input_factor(row: u32) -> f32 {
    return bitcast<f32>(activations[row * ROW_QUADS + 4 * CHUNKS].x);
}
{% endif %}
{% endmacro %}
