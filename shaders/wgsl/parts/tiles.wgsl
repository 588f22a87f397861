// Cuts each sequence's rows into tiles of TILE_ROWS, and numbers the tiles across the step.

{{ bound.spans }}: array<Span>;

struct Tile {
    // The rows of its sequence.
    span: Span,
    // Where it begins among those, and how many it has: 0 beyond the last tile.
    offset: u32,
    count: u32,
}

fn find_tile(index: u32) -> Tile {
    var left = index;
    // An empty span ends the list.
    for (var s = 0u; spans[s].count > 0; s++) {
        let span = spans[s];
        let tiles = (span.count + TILE_ROWS - 1) / TILE_ROWS;
        if left < tiles {
            return Tile(span, left * TILE_ROWS, min(TILE_ROWS, span.count - left * TILE_ROWS));
        }
        left -= tiles;
    }
    return Tile();
}
