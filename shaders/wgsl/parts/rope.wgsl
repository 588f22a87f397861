{# Declares `turn_NAME` and `partner_NAME` for one rotary embedding. #}
{% macro declare_rope(name, rope) %}
// The other value of the pair that value `i` of a head is in; `i` itself if it is not turned.
fn partner_{{ name }}(i: u32) -> u32 {
    let other = {{ "i ^ 1" if rope.adjacent else "(i + " ~ rope.pairs ~ ") % " ~ 2 * rope.pairs }};
    return select(i, other, i < {{ 2 * rope.pairs }});
}

// Value `i` of a head at `row_position`, given its own and its partner's values.
fn turn_{{ name }}(i: u32, row_position: u32, own: f32, partner: f32) -> f32 {
    let position = {{ "row_position" if rope.last_position is none else "min(row_position, " ~ rope.last_position ~ "u)" }};
    // A frequency is a 64-bit fraction of a turn. The integer product drops whole turns exactly, so the angle
    // is within ±π, where `sin` is accurate, at any position. There is no branch, so that loads can overlap.
    let at = {{ rope.frequencies }} + 2 * ({{ "i / 2" if rope.adjacent else "i" }} % {{ rope.pairs }});
    let fine = u32(f32(position) * f32(constants[at + 1]) * 2.3283064e-10);
    let angle = f32(bitcast<i32>(position * constants[at] + fine)) * 1.4629181e-9;
    let turned = {{ rope.magnitude }} * (own * cos(angle) + select(-partner, partner, partner_{{ name }}(i) < i) * sin(angle));
    var value = select(own, turned, i < {{ 2 * rope.pairs }});
    {% if rope.period %}
    value *= 1.0 + {{ rope.strength }} * log(f32(1 + position / {{ rope.period }}));
    {% endif %}
    return value;
}
{% endmacro %}
