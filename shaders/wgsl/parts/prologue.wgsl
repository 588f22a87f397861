{# Reads the f32 input of a matmul from the buffer `x`, four values (a quad) at a time, with the op before the
   matmul fused in: a gate, or the weight of an RMSNorm. `prologue` is a `parts::Prologue`. The kernel must declare
   CHUNKS and the activation functions, and the buffer `constants` if the norm has a weight. #}
{% macro declare_prologue(prologue) %}
const COLUMNS = {{ prologue.columns }}u;
// A row is padded with zeros to whole chunks.
const QUADS = CHUNKS * 8;

{{ declare_reader("x", prologue.columns) }}

{% if prologue.gate %}
{{ declare_reader("gate", prologue.columns) }}

fn input(row: u32, quad: u32) -> vec4<f32> {
    let g = read_gate(row, quad);
    {% set f = prologue.gate %}
    return read_x(row, quad) * vec4({{ f }}(g.x), {{ f }}(g.y), {{ f }}(g.z), {{ f }}(g.w));
}
{% else %}
fn input(row: u32, quad: u32) -> vec4<f32> {
    return read_x(row, quad);
}
{% endif %}

fn norm_weight(quad: u32) -> vec4<f32> {
    {% if prologue.norm and prologue.norm.weight is not none %}
    return constants[{{ prologue.norm.weight }} / 4 + min(quad, QUADS - 1)];
    {% else %}
    return vec4(1.0);
    {% endif %}
}

// The factor by which the RMSNorm multiplies a row with this sum of squares.
fn inverse_rms(sum_of_squares: f32) -> f32 {
    {% if prologue.norm %}
    return inverseSqrt(sum_of_squares / f32(COLUMNS) + {{ prologue.norm.eps }});
    {% else %}
    return 1.0;
    {% endif %}
}
{% endmacro %}

{% macro declare_reader(buffer, columns) %}
{% if columns % 4 == 0 %}
{{ bound[buffer] }}: array<vec4<f32>>;

fn read_{{ buffer }}(row: u32, quad: u32) -> vec4<f32> {
    var values = vec4<f32>();
    if quad < COLUMNS / 4 { values = {{ buffer }}[row * (COLUMNS / 4) + quad]; }
    return values;
}
{% else %}
{{ bound[buffer] }}: array<f32>;

fn read_{{ buffer }}(row: u32, quad: u32) -> vec4<f32> {
    var values = vec4<f32>();
    {% for i in range(4) %}
    if quad * 4 + {{ i }} < COLUMNS { values[{{ i }}] = {{ buffer }}[row * COLUMNS + quad * 4 + {{ i }}]; }
    {% endfor %}
    return values;
}
{% endif %}
{% endmacro %}
