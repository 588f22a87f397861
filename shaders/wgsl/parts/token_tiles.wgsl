{# Declares the buffer `spans`, and `find_tile` for tiles of `tile_rows` tokens. #}
{% macro declare_token_tiles(tile_rows) %}
{{ bound.spans }}: array<Span>;

// Each sequence's tokens are cut into tiles, and the tiles are numbered across the step.
struct Tile {
    // The rows of the tile's sequence.
    span: Span,
    // Where the tile starts among the rows of its sequence.
    offset: u32,
    // The number of tokens in the tile, which is 0 beyond the last tile.
    count: u32,
}

fn find_tile(index: u32) -> Tile {
    const HEIGHT = {{ tile_rows }};
    var left = index;
    // An empty span ends the list.
    for (var s = 0u; spans[s].count > 0; s++) {
        let span = spans[s];
        let tiles = (span.count + HEIGHT - 1) / HEIGHT;
        if left < tiles {
            return Tile(span, left * HEIGHT, min(HEIGHT, span.count - left * HEIGHT));
        }
        left -= tiles;
    }
    return Tile();
}
{% endmacro %}
