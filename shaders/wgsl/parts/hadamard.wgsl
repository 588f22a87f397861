{# Declares `NAME(t)`: the Walsh-Hadamard transform of each run of `size` values, in place, among the `count` from
   `start` on in the workgroup array `values`. All THREADS must call it. It begins and ends with a barrier. #}
{% macro declare_hadamard(name, values, start, count, size) %}
fn {{ name }}(t: u32) {
    workgroupBarrier();
    for (var gap = 1u; gap < {{ size }}; gap *= 2) {
        let factor = select(1.0, inverseSqrt({{ size }}.0), 2 * gap == {{ size }});
        for (var pair = t; pair < {{ count }} / 2; pair += THREADS) {
            let at = {{ start }} + pair + (pair & ~(gap - 1));
            let low = {{ values }}[at];
            let high = {{ values }}[at + gap];
            {{ values }}[at] = (low + high) * factor;
            {{ values }}[at + gap] = (low - high) * factor;
        }
        workgroupBarrier();
    }
}
{% endmacro %}
