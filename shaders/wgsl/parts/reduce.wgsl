// Sums and maxima over a workgroup of THREADS, a multiple of 16. Every thread must call, and all get the result.

var<workgroup> reduced: array<vec2<f32>, THREADS + 16>;

// The sum of every `sum`, and the largest `peak`.
fn reduce(t: u32, sum: f32, peak: f32) -> vec2<f32> {
    reduced[t] = vec2(sum, peak);
    workgroupBarrier();
    if t < 16 {
        var total = reduced[t];
        for (var i = 1u; i < THREADS / 16; i++) {
            let next = reduced[i * 16 + t];
            total = vec2(total.x + next.x, max(total.y, next.y));
        }
        reduced[THREADS + t] = total;
    }
    workgroupBarrier();
    var total = reduced[THREADS];
    for (var i = 1u; i < 16; i++) {
        let next = reduced[THREADS + i];
        total = vec2(total.x + next.x, max(total.y, next.y));
    }
    return total;
}
