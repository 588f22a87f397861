{# An unrolled loop, which WGSL cannot ask for. `{% call unroll("i", 4) %}` repeats its body in four blocks, and
   each block declares `i` as a constant, from `first` up to `end`. An array that is indexed only by constants
   stays in registers. #}
{% macro unroll(name, end, first=0) %}
{% set body = caller() | trim %}
{% for index in range(first, end) %}
{% if "\n" in body %}
{
    const {{ name }} = {{ index }}u;
    {{ body }}
}
{% else %}
{ const {{ name }} = {{ index }}u; {{ body }} }
{% endif %}
{% endfor %}
{% endmacro %}
