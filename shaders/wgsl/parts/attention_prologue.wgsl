{% from "parts/head_transform" import declare_head_reader %}

{# Declares `read_quad_NAME` for the buffer `name`. `transform` is a `HeadTransform`. #}
{% macro declare_quad_reader(name, transform) %}
{{ declare_head_reader(name, name, transform) }}
fn read_quad_{{ name }}(start: u32, quad: u32, position: u32, squares: ptr<function, f32>) -> vec4<f32> {
    let x = read_{{ name }}(start, quad * 4, position, squares);
    let y = read_{{ name }}(start, quad * 4 + 1, position, squares);
    let z = read_{{ name }}(start, quad * 4 + 2, position, squares);
    let w = read_{{ name }}(start, quad * 4 + 3, position, squares);
    return vec4(x, y, z, w);
}
{% endmacro %}

{# Declares the prologue of attention_split.wgsl, whose WGSL constants and `scratch` array it uses. `query` is the
   queries' `HeadTransform`, and `cache_write` is an optional `FusedCacheWrite`. #}
{% macro declare_prologue(query, cache_write) %}
{% set key_norm = cache_write and cache_write.key.norm %}
{% set value_norm = cache_write and cache_write.value.norm %}
{{ bound.queries }}: array<f32>;

{{ declare_quad_reader("queries", query) }}
{% if cache_write %}
// The fresh tokens are those whose keys and values are not in the KV cache yet: all the tokens of the step's one
// sequence, or in decoding the workgroup's own token.
const FRESH = {{ cache_write.tokens }}u;

{{ bound.keys }}: array<f32>;

{{ declare_quad_reader("keys", cache_write.key) }}
{{ bound.values }}: array<f32>;

{{ declare_quad_reader("values", cache_write.value) }}
// Returns a piece of the key or the value of fresh token `index`, rounded as the KV cache would hold it.
fn fresh_piece(index: u32, piece: u32, part: u32) -> CachePiece {
    return encode_piece(prepared_piece(HEADS + select(FRESH, 0, part == KEY) + index, piece));
}
{% else %}
const FRESH = 0u;
{% endif %}

// `prepared` holds the query heads, then the fresh keys, then the fresh values.
const PREPARED_HEADS = HEADS + 2 * FRESH;
const HEAD_QUADS = HEAD_SIZE / 4;

var<workgroup> prepared: array<vec4<f32>, PREPARED_HEADS * HEAD_QUADS>;

fn prepared_piece(head: u32, piece: u32) -> Eight {
    return Eight(prepared[2 * (head * PIECES + piece)], prepared[2 * (head * PIECES + piece) + 1]);
}

// Returns the RMSNorm's factor for a head, whose sum of squares is given in two parts.
fn norm_factor(squares: vec2<f32>, eps: f32) -> f32 {
    return inverseSqrt((squares.x + squares.y) / f32(HEAD_SIZE) + eps);
}

// Fills `prepared`, with the heads' RMSNorm and RoPE applied. It ends with a barrier.
fn prepare_heads(t: u32, row: u32, position: u32, first_query: u32, kv_head: u32) {
    const HAS_NORM = {{ "true" if query.norm or key_norm or value_norm else "false" }};
    for (var at = t; at < PREPARED_HEADS * HEAD_QUADS; at += THREADS) {
        let head = at / HEAD_QUADS;
        var squares = 0.0;
        if head < HEADS {
            let start = (first_query + head) * HEAD_SIZE;
            prepared[at] = read_quad_queries(start, at % HEAD_QUADS, position, &squares) * SOFTMAX_SCALE;
        }
        {% if cache_write %}
        // How far the fresh token is after the workgroup's token. For an earlier token, the number wraps around.
        let distance = (head - HEADS) % FRESH - row % FRESH;
        let start = ((row + distance) * KV_HEADS + kv_head) * HEAD_SIZE;
        if head >= HEADS + FRESH {
            prepared[at] = read_quad_values(start, at % HEAD_QUADS, position + distance, &squares);
        } else if head >= HEADS {
            prepared[at] = read_quad_keys(start, at % HEAD_QUADS, position + distance, &squares);
        }
        {% endif %}
        if HAS_NORM { scratch[at] = squares; }
    }
    workgroupBarrier();
    if !HAS_NORM {
        return;
    }
    for (var at = t; at < PREPARED_HEADS * HEAD_QUADS; at += THREADS) {
        let head = at / HEAD_QUADS;
        var squares = vec2<f32>();
        for (var quad = 0u; quad < HEAD_QUADS; quad += 2) {
            squares += vec2(scratch[head * HEAD_QUADS + quad], scratch[head * HEAD_QUADS + quad + 1]);
        }
        {% if query.norm %}
        if head < HEADS { prepared[at] *= norm_factor(squares, {{ query.norm.eps }}); }
        {% endif %}
        {% if key_norm %}
        if head - HEADS < FRESH { prepared[at] *= norm_factor(squares, {{ key_norm.eps }}); }
        {% endif %}
        {% if value_norm %}
        if head >= HEADS + FRESH { prepared[at] *= norm_factor(squares, {{ value_norm.eps }}); }
        {% endif %}
    }
    workgroupBarrier();
}
{% endmacro %}
