// The start of `attention_split`: brings its heads into workgroup memory, normed and turned.

{% from "parts/head" import declare_head %}
{% set writes = bound.keys is not none %}
// The rows whose keys and values are not in the cache yet: those of the step's one sequence, or the row alone.
const FRESH = {{ fresh_rows }}u;
// The queries, and then the fresh keys and the fresh values.
const PREPARED = HEADS{{ " + 2 * FRESH" if writes else "" }};

var<workgroup> prepared: array<vec4<f32>, PREPARED * HEAD_SIZE / 4>;

{% for name, head in [("queries", query), ("keys", key), ("values", value)] if bound[name] %}
{{ declare_head(name, name, head) }}
fn prepare_{{ name }}(start: u32, quad: u32, position: u32, squares: ptr<function, f32>) -> vec4<f32> {
    var result: vec4<f32>;
    {% for c in range(4) %}
    result[{{ c }}] = read_{{ name }}(start, quad * 4 + {{ c }}, position, squares);
    {% endfor %}
    return result;
}

{% endfor %}
fn prepare(t: u32, row: u32, position: u32, first_query: u32, cache_head: u32) {
    const QUADS = HEAD_SIZE / 4;
    for (var at = t; at < PREPARED * QUADS; at += THREADS) {
        let head = at / QUADS;
        var squares = 0.0;
        if head < HEADS {
            let start = (first_query + head) * HEAD_SIZE;
            prepared[at] = prepare_queries(start, at % QUADS, position, &squares) * {{ scale }};
        }
        {% if writes %}
        // How far the fresh row is from this one. It wraps around if it is before.
        let ahead = (head - HEADS) % FRESH - row % FRESH;
        let start = ((row + ahead) * CACHE_HEADS + cache_head) * HEAD_SIZE;
        if head >= HEADS + FRESH {
            prepared[at] = prepare_values(start, at % QUADS, position + ahead, &squares);
        } else if head >= HEADS {
            prepared[at] = prepare_keys(start, at % QUADS, position + ahead, &squares);
        }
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
        {% for test, head in [("< HEADS", query), ("- HEADS < FRESH", key), (">= HEADS + FRESH", value)] if head.norm %}
        if head {{ test }} { prepared[at] *= inverseSqrt((squares.x + squares.y) / f32(HEAD_SIZE) + {{ head.norm.eps }}); }
        {% endfor %}
        {% endif %}
    }
    workgroupBarrier();
}

fn prepared_piece(head: u32, piece: u32) -> Eight {
    return Eight(prepared[2 * (head * PIECES + piece)], prepared[2 * (head * PIECES + piece) + 1]);
}
{% if writes %}

// A piece of the key or value of fresh row `index`, as the cache would give it.
fn fresh_piece(index: u32, piece: u32, part: u32) -> CachePiece {
    return cache_encode(prepared_piece(HEADS + select(FRESH, 0, part == KEY) + index, piece));
}
{% endif %}
