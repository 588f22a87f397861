// Finds the weights of a tile of a product, and the input and output of each `place`, counted across all tiles.

{% if experts %}
{% include "shared" %}
// The expert of each tile, and then for each place a choice: `row * CHOSEN + rank`. Spare ones are NONE.
{{ bound.tiles }}: array<u32>;

// Other dispatches have the experts of other shards.
fn has_tile(tile: u32) -> bool {
    return tiles[tile] - {{ experts.first }} < {{ experts.count }};
}

// The weight rows before the tile's matrix.
fn skipped(tile: u32) -> u32 {
    return (tiles[tile] - {{ experts.first }}) * {{ segments[0].count }};
}

fn output_row(place: u32) -> u32 {
    return tiles[{{ experts.tiles }} + place];
}

fn is_taken(place: u32) -> bool {
    return output_row(place) != NONE;
}

fn input_row(place: u32) -> u32 {
    return select(0u, output_row(place){{ " / " ~ experts.chosen if experts.shared_input else "" }}, is_taken(place));
}
{% else %}
fn has_tile(tile: u32) -> bool { return true; }
fn skipped(tile: u32) -> u32 { return 0u; }
fn output_row(place: u32) -> u32 { return place; }
fn is_taken(place: u32) -> bool { return true; }
fn input_row(place: u32) -> u32 { return place; }
{% endif %}
