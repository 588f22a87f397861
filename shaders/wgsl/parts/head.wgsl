{# Declares `read_NAME` for heads in the buffer `x` that are still to be normed and turned, as `head` says. #}
{% from "parts/rope" import declare_rope %}
{% macro declare_head(name, x, head) %}
{% if head.rope %}
{{ declare_rope(name, head.rope) }}
{% endif %}
{% set weighted = head.norm and head.norm.weight is not none %}
// Value `i` of the head at `start`, without the factor of its norm. It adds the value's square before to `squares`.
fn read_{{ name }}(start: u32, i: u32, position: u32, squares: ptr<function, f32>) -> f32 {
    let raw = {{ x }}[start + i];
    *squares += raw * raw;
    let own = raw{{ " * bitcast<f32>(constants[" ~ head.norm.weight ~ " + i])" if weighted else "" }};
    {% if head.rope %}
    let j = partner_{{ name }}(i);
    let partner = {{ x }}[start + j]{{ " * bitcast<f32>(constants[" ~ head.norm.weight ~ " + j])" if weighted else "" }};
    return turn_{{ name }}(i, position, own, partner);
    {% else %}
    return own;
    {% endif %}
}
{% endmacro %}
