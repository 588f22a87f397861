{# Declares the function `name`, which transforms `count` values from `start` on in the workgroup array named `values`.
   Each run of `size` values is transformed on its own. The workgroup has `threads` threads. #}
{% macro declare_hadamard(name, values, start, count, size, threads) %}
// The fast Walsh-Hadamard transform, in place. Every thread must call it. It begins and ends with a barrier.
fn {{ name }}(t: u32) {
    const SIZE = {{ size }}u;
    workgroupBarrier();
    for (var gap = 1u; gap < SIZE; gap *= 2) {
        // The last round makes the transform orthonormal.
        let factor = select(1.0, inverseSqrt({{ size }}.0), 2 * gap == SIZE);
        for (var pair = t; pair < {{ count }} / 2; pair += {{ threads }}) {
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
