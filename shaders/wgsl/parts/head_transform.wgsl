{# The WGSL `Rope` of parts/rope.wgsl for the Rust `Rope`. #}
{% macro rope_constant(rope) -%}
{% set adjacent = (rope.pairing == "adjacent") | lower %}
{% set last_position = "NONE" if rope.last_position is none else rope.last_position %}
{% set scale = rope.position_scale or {"period": 0, "strength": 0} %}
Rope({{ rope.pairs }}, {{ adjacent }}, {{ rope.frequencies }}, {{ rope.magnitude }}, {{ last_position }}, {{ scale.period }}, {{ scale.strength }})
{%- endmacro %}

{# Declares `read_NAME`, which reads heads from the buffer named `buffer` and applies the norm's weight and the RoPE of
   `transform`, a `HeadTransform`. A kernel with RoPE must include parts/rope.wgsl. #}
{% macro declare_head_reader(name, buffer, transform) %}
// Multiplies value `i` of a head by the RMSNorm's weight, if there is one.
fn weigh_{{ name }}(value: f32, i: u32) -> f32 {
    {% if transform.norm and transform.norm.weight is not none %}
    return value * bitcast<f32>(constants[{{ transform.norm.weight }} + i]);
    {% else %}
    return value;
    {% endif %}
}

// Returns value `i` of the head at `start`, and adds the square of the raw value to `squares`. RoPE is linear, so the
// caller can apply the RMSNorm's factor afterwards.
fn read_{{ name }}(start: u32, i: u32, position: u32, squares: ptr<function, f32>) -> f32 {
    let raw = {{ buffer }}[start + i];
    *squares += raw * raw;
    let own = weigh_{{ name }}(raw, i);
    {% if transform.rope %}
    const ROPE = {{ rope_constant(transform.rope) }};
    let j = rope_partner(ROPE, i);
    return rope_rotate(ROPE, i, position, own, weigh_{{ name }}({{ buffer }}[start + j], j));
    {% else %}
    return own;
    {% endif %}
}
{% endmacro %}
