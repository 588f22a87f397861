// Attention for one row and HEADS query heads that share a cached head, over one split of the positions.
//
// For each tile of positions, threads first take a position each and write its scores to workgroup memory.
// Then each takes one piece of the values at a few positions, with an online softmax of its own. Those
// streams are merged once, at the end.
//
// In decoding, and for a few rows of one sequence, the kernel also applies the queries' and keys' norms and
// rotations, and writes the row's position to the cache. No workgroup can rely on another's write, so each keeps
// its own copy of all the fresh positions.
//
// A Hadamard transform of the output is linear, so each split can apply it to its own sums.

{% include "shared" %}
{% include "parts/cache" %}
{% include "parts/reach" %}
{% from "parts/hadamard" import declare_hadamard %}

const THREADS = {{ threads }}u;
const HEADS = {{ heads }}u;
const TILE = {{ tile }}u;
// The threads that share the key of one position.
const SLICES = THREADS / TILE;
// The threads across the values of one position, and the streams of positions that this leaves.
const ACROSS = {{ across }}u;
const STREAMS = THREADS / ACROSS;
// Below every real score, yet finite.
const LOWEST = -1e30;
// A result for `attention_merge` has the sums, then their maximum and total.
const RESULT_SIZE = HEAD_SIZE{{ " + 2" if partial else "" }};
{% set loads = range(tile * across // threads) %}
{% set writes = bound.keys is not none %}

{% for name in ["queries", "keys", "values", "out"] if bound[name] %}
{{ bound[name] }}: array<f32>;
{% endfor %}
{% if bound.constants %}
{{ bound.constants }}: array<u32>;
{% endif %}

// Holds the scores of a tile, and at the end each stream's sums.
var<workgroup> scratch: array<f32, 8 * THREADS>;
var<workgroup> maxima: array<f32, HEADS * STREAMS>;
var<workgroup> totals: array<f32, STREAMS>;

{% include "parts/prepare" %}
{% if hadamard %}

var<workgroup> results: array<f32, HEADS * HEAD_SIZE>;
{{ declare_hadamard("mix_results", "results", 0, "HEADS * HEAD_SIZE", hadamard) }}
{% endif %}

{# Positions are clamped into the range, so nothing stale is ever read; their scores are masked below. #}
{% macro load_keys(base) %}
{
    let position = clamp({{ base }} + t % TILE, first, last);
    let page = cache_page(row.table, position, cache_head);
    {% for n in loads %}
    key{{ n }} = cache_load(page, position, min({{ n }} * SLICES + t / TILE, PIECES - 1), KEY);
    {% endfor %}
}
{% endmacro %}
{% macro load_values(base) %}
{
    // A stream's positions are neighbours, so they share a page.
    let own = {{ base }} + stream * {{ loads | length }};
    let page = cache_page(row.table, clamp(own, first, last), cache_head);
    {% for n in loads %}
    value{{ n }} = cache_load(page, clamp(own + {{ n }}, first, last), piece, VALUE);
    {% endfor %}
}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let row = rows[group.z];
    if row.end == 0 {
        return;
    }
    let first_head = group.x * HEADS;
    let cache_head = first_head / (QUERY_HEADS / CACHE_HEADS);
    let piece = min(t % ACROSS, PIECES - 1);
    let stream = t / ACROSS;
    let turn = find_turn(group.y, grid.y);
    let seen = reach(row.position, row.end, turn.is_sink);
    // Where this split's result for the first head goes.
    let result = (group.z * QUERY_HEADS + first_head) * grid.y + group.y;
    {% if sinks or older_from is not none %}
    if seen.end == 0 {
        for (var at = t; at < HEADS * RESULT_SIZE; at += THREADS) {
            let column = at % RESULT_SIZE;
            out[(result + at / RESULT_SIZE * grid.y) * RESULT_SIZE + column] = select(0.0, LOWEST, column == HEAD_SIZE);
        }
        return;
    }
    {% endif %}
    // The row sees positions `first` to `last`.
    let first = seen.first;
    let last = seen.end - 1;
    var base = (first / TILE + turn.offset) * TILE;

    {% for n in loads %}
    var key{{ n }}: CachePiece;
    var value{{ n }}: CachePiece;
    {% endfor %}
    {{ load_keys("base") | indent(4) }}
    {{ load_values("base") | indent(4) }}
    prepare(t, group.z, row.position, query_head(group.z, first_head, turn.is_sink), cache_head);
    {% if writes %}
    let first_fresh = row.position - group.z % FRESH;
    let own_value = fresh_piece(group.z % FRESH, piece, VALUE);
    if t < PIECES && group.y == 0 && first_head % (QUERY_HEADS / CACHE_HEADS) == 0 {
        let page = cache_page(row.table, row.position, cache_head);
        cache[cache_index(page, row.position, t, KEY)] = fresh_piece(group.z % FRESH, t, KEY);
        cache[cache_index(page, row.position, t, VALUE)] = own_value;
    }
    {% endif %}

    {% for h in range(heads) %}
    var maximum{{ h }} = LOWEST;
    var total{{ h }} = 0.0;
    var sums{{ h }} = Eight();
    {% endfor %}
    while base <= last {
        {% for h in range(heads) %}
        var score{{ h }} = vec4<f32>();
        {% endfor %}
        {% for n in loads %}
        if {{ n + 1 }} * SLICES <= PIECES || {{ n }} * SLICES + t / TILE < PIECES {
            let own = {{ n }} * SLICES + t / TILE;
            {% if writes %}
            let fresh = base + t % TILE - first_fresh;
            if fresh < FRESH { key{{ n }} = fresh_piece(fresh, own, KEY); }
            {% endif %}
            let key = cache_decode(key{{ n }}, KEY);
            {% for h in range(heads) %}
            let query{{ h }} = prepared_piece({{ h }}, own);
            score{{ h }} = fma(key[1], query{{ h }}[1], fma(key[0], query{{ h }}[0], score{{ h }}));
            {% endfor %}
        }
        {% endfor %}
        {% for h in range(heads) %}
        scratch[{{ h }} * THREADS + t] = dot(score{{ h }}, vec4(1.0));
        {% endfor %}
        let next = base + turn.stride * TILE;
        if next <= last {{ load_keys("next") | indent(8) }}
        workgroupBarrier();

        let offset = stream * {{ loads | length }};
        {% for n in loads %}
        let seen{{ n }} = base + offset + {{ n }} - first <= last - first;
        {% if writes %}
        let fresh{{ n }} = clamp(base + offset + {{ n }}, first, last) - first_fresh;
        if fresh{{ n }} < FRESH { value{{ n }} = {{ "fresh_piece(fresh" ~ n ~ ", piece, VALUE)" if fresh_rows > 1 else "own_value" }}; }
        {% endif %}
        let decoded{{ n }} = cache_decode(value{{ n }}, VALUE);
        {% endfor %}
        if next <= last {{ load_values("next") | indent(8) }}
        {% for h in range(heads) %}
        {
            var maximum = maximum{{ h }};
            {% for n in loads %}
            let at{{ n }} = {{ h }} * THREADS + offset + {{ n }};
            let score{{ n }} = select(LOWEST, 0.0{% for s in range(threads // tile) %} + scratch[at{{ n }} + {{ s }} * TILE]{% endfor %}, seen{{ n }});
            maximum = max(maximum, score{{ n }});
            {% endfor %}
            let kept = exp(maximum{{ h }} - maximum);
            maximum{{ h }} = maximum;
            total{{ h }} *= kept;
            sums{{ h }} *= kept;
            {% for n in loads %}
            let weight{{ n }} = select(0.0, exp(score{{ n }} - maximum), seen{{ n }});
            total{{ h }} += weight{{ n }};
            sums{{ h }} += decoded{{ n }} * weight{{ n }};
            {% endfor %}
        }
        {% endfor %}
        workgroupBarrier();
        base = next;
    }

    if t % ACROSS == 0 {
        {% for h in range(heads) %}
        maxima[{{ h }} * STREAMS + stream] = maximum{{ h }};
        {% endfor %}
    }
    {% for h in range(heads) %}
    merge(t, {{ h }}, result + {{ h }} * grid.y, total{{ h }}, sums{{ h }});
    {% endfor %}
    {% if hadamard %}
    mix_results(t);
    for (var at = t; at < HEADS * HEAD_SIZE; at += THREADS) {
        out[(result + at / HEAD_SIZE * grid.y) * RESULT_SIZE + at % HEAD_SIZE] = results[at];
    }
    {% endif %}
}

// Merges the streams of one head into result `index`.
fn merge(t: u32, head: u32, index: u32, total: f32, sums: Eight) {
    workgroupBarrier();
    var maximum = LOWEST;
    {% for stream in range(threads // across) %}
    maximum = max(maximum, maxima[head * STREAMS + {{ stream }}]);
    {% endfor %}
    let share = exp(maxima[head * STREAMS + t / ACROSS] - maximum);
    {% for i in range(8) %}
    scratch[{{ i }} * THREADS + t] = sums[{{ i // 4 }}][{{ i % 4 }}] * share;
    {% endfor %}
    if t % ACROSS == 0 { totals[t / ACROSS] = total * share; }
    workgroupBarrier();

    for (var at = t; at < HEAD_SIZE; at += THREADS) {
        let piece = at % PIECES;
        let within = at / PIECES;
        var sum = vec2<f32>();
        {% for stream in range(threads // across) %}
        sum += vec2(scratch[within * THREADS + {{ stream }} * ACROSS + piece], totals[{{ stream }}]);
        {% endfor %}
        {% set target = "results[head * HEAD_SIZE" if hadamard else "out[index * RESULT_SIZE" %}
        {{ target }} + piece * 8 + within] = {{ "sum.x" if partial else "sum.x / sum.y" }};
        {% if partial %}
        if at < 2 { out[index * RESULT_SIZE + HEAD_SIZE + at] = select(maximum, sum.y, at == 1); }
        {% endif %}
    }
}
