// Bidirectional flash attention without a KV cache, in f32. A workgroup takes one query head of a tile of one sequence's
// tokens.

{% from "parts/flash_tile" import declare_flash_tile %}
{% from "parts/token_tiles" import declare_token_tiles %}
{% from "parts/unroll" import unroll %}

{% include "shared" %}
{{ declare_token_tiles("TILE") }}

const QUERY_HEADS = {{ query_heads }}u;
const KV_HEADS = {{ kv_heads }}u;
const HEAD_QUADS = {{ head_size // 4 }}u;
const SCALE = {{ scale }};
const RADIUS = {{ radius }}u;

{{ bound.queries }}: array<vec4<f32>>;
{{ bound.keys }}: array<vec4<f32>>;
{{ bound.values }}: array<vec4<f32>>;
{{ bound.out }}: array<vec4<f32>>;

struct Source {
    first: u32,
    end: u32,
    base: u32,
    stride: u32,
    // The rows of the sequence's first token, and of the tile's.
    sequence_row: u32,
    tile_row: u32,
    query_head: u32,
}

// The first quad of a token's head, in `queries` and in `out`.
fn head_start(source: Source, token: u32) -> u32 {
    return ((source.tile_row + token) * QUERY_HEADS + source.query_head) * HEAD_QUADS;
}

fn load_query(source: Source, token: u32, quad: u32) -> vec4<f32> {
    return queries[head_start(source, token) + quad] * SCALE;
}

fn locate(source: Source, position: u32) -> u32 {
    let kv_head = source.query_head / (QUERY_HEADS / KV_HEADS);
    return ((source.sequence_row + position) * KV_HEADS + kv_head) * HEAD_QUADS;
}

fn load_key(location: u32, position: u32, quad: u32) -> vec4<f32> {
    return keys[location + quad];
}

fn load_value(location: u32, position: u32, quad: u32) -> vec4<f32> {
    return values[location + quad];
}

fn adjust(source: Source, scores: vec4<f32>, tokens: vec4<u32>, position: u32) -> vec4<f32> {
    return scores;
}

{{ declare_flash_tile() }}

@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let tile = find_tile(group.y);
    if tile.count == 0 {
        return;
    }
    let first = tile.offset - min(tile.offset, RADIUS);
    let end = min(tile.span.count, tile.offset + tile.count + RADIUS);
    let source = Source(first, end, first, TILE, tile.span.first, tile.span.first + tile.offset, {{ first_head }}u + group.x);
    let tokens = band_tokens(t, tile.count);
    let positions = tile.offset + tokens;
    let firsts = positions - min(positions, vec4(RADIUS));
    let ends = min(positions + RADIUS + 1, vec4(end));

    var sums = Sums();
    let softmax = attend(t, source, tokens, firsts, ends, &sums);
    for (var chunk = 0u; chunk * SIDE + t % SIDE < HEAD_QUADS; chunk++) {
        {% call unroll("n", 4) %}
        if t / SIDE * 4 + n < tile.count {
            out[head_start(source, tokens[n]) + own_quad(t, chunk)] = sums[chunk][n] / softmax.total[n];
        }
        {% endcall %}
    }
}
