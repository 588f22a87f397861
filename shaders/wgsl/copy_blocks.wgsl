// Copies KV cache pages or state slots within one buffer, which WebGPU's own copies cannot do. A thread takes the same
// words of every block, so the copies take effect in their order.

{% from "parts/unroll" import unroll %}
const THREADS = {{ threads }}u;
const BLOCK_WORDS = {{ block_words }}u;
const LOADS = {{ loads }}u;

// The number of copies, and then each copy's source and destination.
{{ bound.copies }}: array<u32>;
{{ bound.blocks }}: array<u32>;

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    for (var first = group.x * LOADS * THREADS + t; first < BLOCK_WORDS; first += grid.x * LOADS * THREADS) {
        for (var index = 0u; index < copies[0]; index++) {
            let source = copies[2 * index + 1] * BLOCK_WORDS;
            let destination = copies[2 * index + 2] * BLOCK_WORDS;
            var words: array<u32, LOADS>;
            {% call unroll("n", loads) %}
            if first + n * THREADS < BLOCK_WORDS { words[n] = blocks[source + first + n * THREADS]; }
            {% endcall %}
            {% call unroll("n", loads) %}
            if first + n * THREADS < BLOCK_WORDS { blocks[destination + first + n * THREADS] = words[n]; }
            {% endcall %}
        }
    }
}
