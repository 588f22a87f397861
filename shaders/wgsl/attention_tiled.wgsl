// Flash attention for prefill without cooperative matrices, over a paged KV cache. A workgroup takes a tile of one
// sequence's tokens, one query head, and one split of the positions (split-K). If there are several splits,
// attention_merge.wgsl joins their results.

{% from "parts/cache_policy" import declare_query_layout, declare_visible_positions %}
{% from "parts/flash_tile" import declare_flash_tile %}
{% from "parts/kv_cache" import declare_kv_cache %}
{% from "parts/token_tiles" import declare_token_tiles %}
{% from "parts/unroll" import unroll %}
{% include "shared" %}

{{ declare_kv_cache(cache) }}
{{ declare_visible_positions(visible) }}
{{ declare_query_layout(queries) }}
{% if relative_bias %}
{% from "parts/relative_bias" import declare_relative_bias %}
{{ declare_relative_bias(relative_bias) }}
{% endif %}
{{ declare_token_tiles("TILE") }}
const HEAD_QUADS = HEAD_SIZE / 4;
// A partial result, for attention_merge.wgsl, has the weighted sums and then the softmax's maximum and total.
const IS_PARTIAL = {{ partial | lower }};
const RESULT_SIZE = HEAD_SIZE + select(0u, 2u, IS_PARTIAL);

{{ bound.rows }}: array<TokenRow>;
{{ bound.queries }}: array<vec4<f32>>;
{{ bound.out }}: array<f32>;

struct Source {
    first: u32,
    end: u32,
    base: u32,
    stride: u32,
    // The row and the position of the tile's first token.
    row: u32,
    position: u32,
    block_table: u32,
    query_head: u32,
    is_sink: bool,
}

fn load_query(source: Source, token: u32, quad: u32) -> vec4<f32> {
    return queries[query_index(source.row + token, source.query_head, source.is_sink) * HEAD_QUADS + quad] * SOFTMAX_SCALE;
}

fn locate(source: Source, position: u32) -> u32 {
    return find_head(source.block_table, position, source.query_head / (QUERY_HEADS / KV_HEADS));
}

fn load_quad(head_start: u32, position: u32, quad: u32, part: u32) -> vec4<f32> {
    let piece = decode_piece(load_piece(head_start, position, quad / 2, part), part);
    return select(piece[0], piece[1], quad % 2 == 1);
}

fn load_key(head_start: u32, position: u32, quad: u32) -> vec4<f32> {
    return load_quad(head_start, position, quad, KEY);
}

fn load_value(head_start: u32, position: u32, quad: u32) -> vec4<f32> {
    return load_quad(head_start, position, quad, VALUE);
}

fn adjust(source: Source, scores: vec4<f32>, tokens: vec4<u32>, position: u32) -> vec4<f32> {
    var adjusted = scores;
    {% if relative_bias %}
    if position + BIAS_EXTENT > source.position + BIAS_LAG {
        {% call unroll("n", 4) %}
        adjusted[n] += position_bias(source.row + tokens[n], source.query_head, source.position + tokens[n], position);
        {% endcall %}
    }
    {% endif %}
    {% if queries.soft_cap %}
    adjusted = vec4(capped(adjusted.x), capped(adjusted.y), capped(adjusted.z), capped(adjusted.w));
    {% endif %}
    return adjusted;
}

{{ declare_flash_tile() }}

@compute @workgroup_size(SIDE * SIDE)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    // The last tiles see the most positions, so they start first.
    let tile = find_tile(grid.z - 1 - group.z);
    let first_row = tile.span.first + tile.offset;
    let first_token = rows[first_row];
    let sequence_length = first_token.sequence_length;
    if tile.count == 0 || sequence_length == 0 {
        return;
    }
    let split = find_split(group.y, grid.y);
    let first = visible_range(first_token.position, sequence_length, split.is_sink).first;
    let end = visible_range(first_token.position + tile.count - 1, sequence_length, split.is_sink).end;
    let base = (first / TILE + split.offset) * TILE;
    let source = Source(first, end, base, split.stride * TILE, first_row, first_token.position, first_token.block_table, group.x, split.is_sink);

    let tokens = band_tokens(t, tile.count);
    var firsts: vec4<u32>;
    var ends: vec4<u32>;
    {% call unroll("n", 4) %}
    let range = visible_range(first_token.position + tokens[n], sequence_length, split.is_sink);
    firsts[n] = range.first;
    ends[n] = range.end;
    {% endcall %}

    var sums = Sums();
    let softmax = attend(t, source, tokens, firsts, ends, &sums);
    {% call unroll("n", 4) %}
    if t / SIDE * 4 + n < tile.count {
        let result = (((first_row + tokens[n]) * QUERY_HEADS + group.x) * grid.y + group.y) * RESULT_SIZE;
        let divisor = select(softmax.total[n], 1.0, IS_PARTIAL);
        for (var chunk = 0u; chunk * SIDE + t % SIDE < HEAD_QUADS; chunk++) {
            let quad = sums[chunk][n] / divisor;
            {% call unroll("i", 4) %}
            out[result + 4 * own_quad(t, chunk) + i] = quad[i];
            {% endcall %}
        }
        if IS_PARTIAL && t % SIDE == 0 {
            out[result + HEAD_SIZE] = softmax.peak[n];
            out[result + HEAD_SIZE + 1] = softmax.total[n];
        }
    }
    {% endcall %}
}
