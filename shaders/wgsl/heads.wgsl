// Prepares attention heads: applies whichever of RMSNorm (QK-norm), RoPE and a Hadamard transform they need, and writes
// keys and values to the paged KV cache.
//
// A workgroup takes one head of one token. A token's first OUTPUT_HEADS workgroups each take a head of `x` to `out`,
// transformed in one or two ways. The other workgroups each take a key and a value to the KV cache.

{% from "parts/hadamard" import declare_hadamard %}
{% from "parts/head_transform" import declare_head_reader %}
{% from "parts/kv_cache" import declare_kv_cache %}
{% from "parts/kv_store" import declare_kv_store %}
{% from "parts/reduce" import declare_reduce %}
{% include "shared" %}

const THREADS = {{ threads }}u;
const OUTPUT_HEADS = {{ output.heads if output else 0 }}u;

// `heads` holds a key and a value, or a head of `x` in each of its transforms.
var<workgroup> heads: array<f32, 2 * HEAD_SIZE>;

{% if has_positions %}
{{ bound.rows }}: array<TokenRow>;
{% endif %}
{% if has_constants %}
{{ bound.constants }}: array<u32>;

{% include "parts/rope" %}
{% endif %}

{% if has_norm %}
{{ declare_reduce("THREADS") }}
// Applies the RMSNorm's factor to head `n` of `heads`. `squares` is the thread's part of the head's sum of squares.
fn normalize_head(t: u32, n: u32, squares: f32, eps: f32) {
    let factor = inverseSqrt(reduce(t, squares, 0.0).x / f32(HEAD_SIZE) + eps);
    for (var i = t; i < HEAD_SIZE; i += THREADS) {
        heads[n * HEAD_SIZE + i] *= factor;
    }
}

{% endif %}
{# Declares `prepare_NAME`, which fills `heads`. Head `n` comes from the buffer `buffers[n]`, through `transforms[n]`. #}
{% macro declare_preparation(name, buffers, transforms) %}
{% set indices = range(transforms | length) %}
{% for n in indices %}
{{ declare_head_reader(name ~ n, buffers[n], transforms[n]) }}
{% if transforms[n].hadamard %}
{{ declare_hadamard("hadamard_" ~ name ~ n, "heads", n ~ " * HEAD_SIZE", "HEAD_SIZE", transforms[n].hadamard, "THREADS") }}
{% endif %}
{% endfor %}
fn prepare_{{ name }}(t: u32, head: u32, position: u32) {
    var squares0 = 0.0;
    var squares1 = 0.0;
    for (var i = t; i < HEAD_SIZE; i += THREADS) {
        {% for n in indices %}
        heads[{{ n }} * HEAD_SIZE + i] = read_{{ name }}{{ n }}(head * HEAD_SIZE, i, position, &squares{{ n }});
        {% endfor %}
    }
    {% for n in indices %}
    {% if transforms[n].norm %}
    normalize_head(t, {{ n }}, squares{{ n }}, {{ transforms[n].norm.eps }});
    {% endif %}
    {% if transforms[n].hadamard %}
    hadamard_{{ name }}{{ n }}(t);
    {% endif %}
    {% endfor %}
    workgroupBarrier();
}
{% endmacro %}
{% if output %}
// A token's row of `out` has SETS sets of heads. This dispatch fills OWN_SETS of them, from FIRST_SET on.
const SETS = {{ output.sets }}u;
const FIRST_SET = {{ output.first_set }}u;
const OWN_SETS = {{ output.transforms | length }}u;

{{ bound.x }}: array<f32>;
{{ bound.out }}: array<f32>;

{{ declare_preparation("output", ["x", "x"], output.transforms) }}
{% endif %}
{% if cache_write %}
{{ bound.keys }}: array<f32>;
{{ bound.values }}: array<f32>;

{{ declare_kv_cache(cache_write.cache) }}
{{ declare_kv_store(cache_write.cache.encoding, "heads", "THREADS") }}
{{ declare_preparation("entry", ["keys", "values"], [cache_write.key, cache_write.value]) }}
{% else %}
const HEAD_SIZE = {{ head_size }}u;

{% endif %}
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let row = {{ "rows[group.y]" if has_positions else "TokenRow()" }};
    {% if cache_write %}
    if group.x >= OUTPUT_HEADS {
        if row.sequence_length > 0 {
            let kv_head = group.x - OUTPUT_HEADS;
            let head_start = find_head(row.block_table, row.position, kv_head);
            prepare_entry(t, group.y * KV_HEADS + kv_head, row.position);
            store_position(t, head_start, row.position);
        }
        return;
    }
    {% endif %}
    {% if output %}
    prepare_output(t, group.y * OUTPUT_HEADS + group.x, row.position);
    for (var at = t; at < OWN_SETS * HEAD_SIZE; at += THREADS) {
        let head = (group.y * SETS + FIRST_SET + at / HEAD_SIZE) * OUTPUT_HEADS + group.x;
        out[head * HEAD_SIZE + at % HEAD_SIZE] = heads[at];
    }
    {% endif %}
}
