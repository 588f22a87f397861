{# A tree reduction over a workgroup. `threads` is the workgroup's size, a multiple of 16, as a WGSL expression. #}
{% macro declare_reduce(threads) %}
const REDUCE_THREADS = {{ threads }};

// A pair of a sum and a maximum for each thread, and then 16 partial results.
var<workgroup> reduced: array<vec2<f32>, REDUCE_THREADS + 16>;

// Returns the sum of every thread's `sum`, and the largest `peak`. All threads must call this function together.
fn reduce(t: u32, sum: f32, peak: f32) -> vec2<f32> {
    reduced[t] = vec2(sum, peak);
    workgroupBarrier();
    if t < 16 {
        var total = reduced[t];
        for (var i = 1u; i < REDUCE_THREADS / 16; i++) {
            let next = reduced[i * 16 + t];
            total = vec2(total.x + next.x, max(total.y, next.y));
        }
        reduced[REDUCE_THREADS + t] = total;
    }
    workgroupBarrier();
    var total = reduced[REDUCE_THREADS];
    for (var i = 1u; i < 16; i++) {
        let next = reduced[REDUCE_THREADS + i];
        total = vec2(total.x + next.x, max(total.y, next.y));
    }
    return total;
}
{% endmacro %}
