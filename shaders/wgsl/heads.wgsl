// Applies a norm, a rotation and a Hadamard transform to heads, or whichever of those they have. The first
// workgroups of a row each take a head of `x`, in one or two ways, to `out`. The others each take a key and a
// value to the cache.

{% include "shared" %}
{% from "parts/head" import declare_head %}
{% from "parts/hadamard" import declare_hadamard %}
{% if bound.cache %}
{% include "parts/cache" %}
{% include "parts/cache_store" %}
{% else %}
const HEAD_SIZE = {{ head_size }}u;
{% if bound.rows %}
{{ bound.rows }}: array<Row>;
{% endif %}
{% endif %}
{% if normed %}
{% include "parts/reduce" %}
{% endif %}

const THREADS = {{ threads }}u;
const X_HEADS = {{ x_heads }}u;

{% for name in ["x", "keys", "values", "out"] if bound[name] %}
{{ bound[name] }}: array<f32>;
{% endfor %}
{% if bound.constants %}
{{ bound.constants }}: array<u32>;
{% endif %}

var<workgroup> heads: array<f32, 2 * HEAD_SIZE>;

{# Declares `prepare_NAME`, which fills `heads`, one from each of `buffers` as the same entry of `ways` says. #}
{% macro declare_preparation(name, buffers, ways) %}
{% for way in ways %}
{{ declare_head(name ~ loop.index0, buffers[loop.index0], way) }}
{% if way.hadamard %}
{{ declare_hadamard("mix_" ~ name ~ loop.index0, "heads", loop.index0 ~ " * HEAD_SIZE", "HEAD_SIZE", way.hadamard) }}
{% endif %}
{% endfor %}
fn prepare_{{ name }}(t: u32, head: u32, position: u32) {
    {% for way in ways %}
    var squares{{ loop.index0 }} = 0.0;
    {% endfor %}
    for (var i = t; i < HEAD_SIZE; i += THREADS) {
        {% for n in range(ways | length) %}
        heads[{{ n }} * HEAD_SIZE + i] = read_{{ name }}{{ n }}(head * HEAD_SIZE, i, position, &squares{{ n }});
        {% endfor %}
    }
    {% for way in ways %}
    {% set n = loop.index0 %}
    {% if way.norm %}
    let factor{{ n }} = inverseSqrt(reduce(t, squares{{ n }}, 0.0).x / f32(HEAD_SIZE) + {{ way.norm.eps }});
    for (var i = t; i < HEAD_SIZE; i += THREADS) { heads[{{ n }} * HEAD_SIZE + i] *= factor{{ n }}; }
    {% endif %}
    {% if way.hadamard %}
    mix_{{ name }}{{ n }}(t);
    {% endif %}
    {% endfor %}
    workgroupBarrier();
}
{% endmacro %}
{% if bound.x %}
{{ declare_preparation("x", ["x", "x"], ways) }}
{% endif %}
{% if bound.cache %}
{{ declare_preparation("entry", ["keys", "values"], entry) }}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let row = {{ "rows[group.y]" if bound.rows else "Row()" }};
    {% if bound.cache %}
    if group.x >= X_HEADS {
        if row.end > 0 {
            let head = group.x - X_HEADS;
            let page = cache_page(row.table, row.position, head);
            prepare_entry(t, group.y * CACHE_HEADS + head, row.position);
            store(t, page, row.position);
        }
        return;
    }
    {% endif %}
    {% if bound.x %}
    prepare_x(t, group.y * X_HEADS + group.x, row.position);
    // A row of `out` has `sets` sets of heads.
    for (var at = t; at < {{ ways | length }} * HEAD_SIZE; at += THREADS) {
        let head = (group.y * {{ sets }} + {{ first_set }} + at / HEAD_SIZE) * X_HEADS + group.x;
        out[head * HEAD_SIZE + at % HEAD_SIZE] = heads[at];
    }
    {% endif %}
}
