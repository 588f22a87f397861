// Attention for one row and HEADS query heads that share a cached head, over one split of the positions.
//
// For each tile of positions, threads first take a position each and write its scores to workgroup memory.
// Then each takes one piece of the values at a few positions, with an online softmax of its own. Those
// streams are merged once, at the end.
//
// In decoding, the kernel also applies the queries' and keys' norms and rotations, and writes the new position
// to the cache. No workgroup can rely on another's write, so each keeps its own copy of that position.

{% include "shared" %}
{% include "parts/cache" %}
{% from "parts/rope" import declare %}

const THREADS = {{ threads }}u;
const HEADS = {{ heads }}u;
const QUERY_HEADS = {{ query_heads }}u;
const TILE = {{ tile }}u;
// The threads that share the key of one position.
const SLICES = THREADS / TILE;
// The threads across the values of one position, and the streams of positions that this leaves.
const ACROSS = {{ across }}u;
const STREAMS = THREADS / ACROSS;
// Below every real score, yet finite.
const LOWEST = -1e30;
{% set loads = range(tile * across // threads) %}
{% set writes = bound.keys is defined %}
// The queries, and then the new key and value.
const PREPARED = HEADS{{ " + 2" if writes else "" }};

{% for name in ["queries", "keys", "values", "out"] if bound[name] %}
{{ bound[name] }}: array<f32>;
{% endfor %}
{% if bound.constants %}
{{ bound.constants }}: array<u32>;
{% endif %}

var<workgroup> prepared: array<vec4<f32>, PREPARED * HEAD_SIZE / 4>;
// Holds the scores of a tile, and at the end each stream's sums.
var<workgroup> scratch: array<f32, 8 * THREADS>;
var<workgroup> maxima: array<f32, HEADS * STREAMS>;
var<workgroup> totals: array<f32, STREAMS>;

{% for name, head in [("queries", query), ("keys", key), ("values", value)] if bound[name] %}
{% if head.rope %}
{{ declare(name, head.rope) }}
{% endif %}
// Quad `quad` of the head at `start`, without the factor of its norm, and the sum of its squares before.
fn prepare_{{ name }}(start: u32, quad: u32, position: u32, squares: ptr<function, f32>) -> vec4<f32> {
    var result: vec4<f32>;
    {% for c in range(4) %}
    {
        let i = quad * 4 + {{ c }};
        let raw = {{ name }}[start + i];
        *squares += raw * raw;
        {% set weighted = head.norm and head.norm.weight is not none %}
        var own = raw{{ " * bitcast<f32>(constants[" ~ head.norm.weight ~ " + i])" if weighted else "" }};
        {% if head.rope %}
        let j = partner_{{ name }}(i);
        let partner = {{ name }}[start + j]{{ " * bitcast<f32>(constants[" ~ head.norm.weight ~ " + j])" if weighted else "" }};
        own = turn_{{ name }}(i, position, own, partner);
        {% endif %}
        result[{{ c }}] = own;
    }
    {% endfor %}
    return result;
}

{% endfor %}
fn prepare(t: u32, row: u32, position: u32, first_head: u32, cache_head: u32) {
    const QUADS = HEAD_SIZE / 4;
    let new_start = (row * CACHE_HEADS + cache_head) * HEAD_SIZE;
    for (var at = t; at < PREPARED * QUADS; at += THREADS) {
        let head = at / QUADS;
        var squares = 0.0;
        if head < HEADS {
            let start = (row * QUERY_HEADS + first_head + head) * HEAD_SIZE;
            prepared[at] = prepare_queries(start, at % QUADS, position, &squares) * {{ scale }};
        }
        {% if writes %}
        if head == HEADS { prepared[at] = prepare_keys(new_start, at % QUADS, position, &squares); }
        if head > HEADS { prepared[at] = prepare_values(new_start, at % QUADS, position, &squares); }
        {% endif %}
        {% if query.norm or key.norm or value.norm %}
        scratch[at] = squares;
    }
    workgroupBarrier();
    for (var at = t; at < PREPARED * QUADS; at += THREADS) {
        let head = at / QUADS;
        var squares = vec2<f32>();
        for (var quad = 0u; quad < QUADS; quad += 2) {
            squares += vec2(scratch[head * QUADS + quad], scratch[head * QUADS + quad + 1]);
        }
        {% for test, head in [("<", query), ("==", key), (">", value)] if head.norm %}
        if head {{ test }} HEADS { prepared[at] *= inverseSqrt((squares.x + squares.y) / f32(HEAD_SIZE) + {{ head.norm.eps }}); }
        {% endfor %}
        {% endif %}
    }
    workgroupBarrier();
}

fn prepared_piece(head: u32, piece: u32) -> Eight {
    return Eight(prepared[2 * (head * PIECES + piece)], prepared[2 * (head * PIECES + piece) + 1]);
}

{# Positions are clamped into the range, so nothing stale is ever read; their scores are masked below. #}
{% macro load_keys(base) %}
{
    let position = clamp({{ base }} + t % TILE, first, last);
    let page = find_page(row.table, position, cache_head);
    {% for n in loads %}
    key{{ n }} = cache[key_index(page, position, min({{ n }} * SLICES + t / TILE, PIECES - 1))];
    {% endfor %}
}
{% endmacro %}
{% macro load_values(base) %}
{
    // A stream's positions are neighbours, so they share a page.
    let own = {{ base }} + stream * {{ loads | length }};
    let page = find_page(row.table, clamp(own, first, last), cache_head);
    {% for n in loads %}
    value{{ n }} = cache[value_index(page, clamp(own + {{ n }}, first, last), piece)];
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
    // The row sees positions `first` to `last`. The splits take turns at its tiles.
    let first = {{ "max(row.position + 1, " ~ window ~ "u) - " ~ window if window else "0u" }};
    let last = {{ "row.position" if causal else "row.end - 1" }};
    var base = (first / TILE + group.y) * TILE;

    {% for n in loads %}
    var key{{ n }}: Piece;
    var value{{ n }}: Piece;
    {% endfor %}
    {{ load_keys("base") | indent(4) }}
    {{ load_values("base") | indent(4) }}
    prepare(t, group.z, row.position, first_head, cache_head);
    {% if writes %}
    let new_value = encode(prepared_piece(HEADS + 1, piece));
    if t < PIECES && group.y == 0 && first_head % (QUERY_HEADS / CACHE_HEADS) == 0 {
        let page = find_page(row.table, last, cache_head);
        cache[key_index(page, last, t)] = encode(prepared_piece(HEADS, t));
        cache[value_index(page, last, t)] = new_value;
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
            if base + t % TILE == last { key{{ n }} = encode(prepared_piece(HEADS, own)); }
            {% endif %}
            let key = decode(key{{ n }});
            {% for h in range(heads) %}
            let query{{ h }} = prepared_piece({{ h }}, own);
            score{{ h }} = fma(key[1], query{{ h }}[1], fma(key[0], query{{ h }}[0], score{{ h }}));
            {% endfor %}
        }
        {% endfor %}
        {% for h in range(heads) %}
        scratch[{{ h }} * THREADS + t] = dot(score{{ h }}, vec4(1.0));
        {% endfor %}
        let next = base + grid.y * TILE;
        if next <= last {{ load_keys("next") | indent(8) }}
        workgroupBarrier();

        let offset = stream * {{ loads | length }};
        {% for n in loads %}
        let seen{{ n }} = base + offset + {{ n }} - first <= last - first;
        {% if writes %}
        if clamp(base + offset + {{ n }}, first, last) == last { value{{ n }} = new_value; }
        {% endif %}
        let decoded{{ n }} = decode(value{{ n }});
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
    merge(t, {{ h }}, ((group.z * QUERY_HEADS + first_head + {{ h }}) * grid.y + group.y), total{{ h }}, sums{{ h }});
    {% endfor %}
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
        {% if partial %}
        // For `attention_merge`: the sums, then their maximum and total.
        out[index * (HEAD_SIZE + 2) + piece * 8 + within] = sum.x;
        if at < 2 { out[index * (HEAD_SIZE + 2) + HEAD_SIZE + at] = select(maximum, sum.y, at == 1); }
        {% else %}
        out[index * HEAD_SIZE + piece * 8 + within] = sum.x / sum.y;
        {% endif %}
    }
}
