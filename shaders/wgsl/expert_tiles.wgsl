// Sorts the experts that a step's rows chose into tiles, so that a product can read an expert's weights once for
// many rows. A workgroup fills the tiles of one expert. `parts/tile_rows` describes the table.

const THREADS = 256u;
const EXPERTS = {{ experts }}u;
const CHOSEN = {{ chosen }}u;
const CHOICES = {{ choices }}u;
const TILE_ROWS = {{ tile_rows }}u;
const TILES = {{ tiles }}u;

{% include "shared" %}
{{ bound.route }}: array<f32>;
{{ bound.tiles }}: array<u32>;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> tiles_before: atomic<u32>;
var<workgroup> placed: atomic<u32>;

fn expert_of(choice: u32) -> u32 {
    return u32(route[choice / CHOSEN * 2 * CHOSEN + choice % CHOSEN]);
}

fn tiles_of(expert: u32) -> u32 {
    return (atomicLoad(&counts[expert]) + TILE_ROWS - 1) / TILE_ROWS;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let own = group.x;
    for (var expert = t; expert < EXPERTS; expert += THREADS) { atomicStore(&counts[expert], 0u); }
    if t == 0 {
        atomicStore(&tiles_before, 0u);
        atomicStore(&placed, 0u);
    }
    workgroupBarrier();
    for (var choice = t; choice < CHOICES; choice += THREADS) { atomicAdd(&counts[expert_of(choice)], 1u); }
    workgroupBarrier();
    for (var expert = t; expert < own; expert += THREADS) { atomicAdd(&tiles_before, tiles_of(expert)); }
    workgroupBarrier();

    let first = atomicLoad(&tiles_before);
    let end = first + tiles_of(own);
    let start = TILES + first * TILE_ROWS;
    // The order varies from run to run, but no row's result depends on its place.
    for (var choice = t; choice < CHOICES; choice += THREADS) {
        if expert_of(choice) == own { tiles[start + atomicAdd(&placed, 1u)] = choice; }
    }
    for (var at = start + atomicLoad(&counts[own]) + t; at < TILES + end * TILE_ROWS; at += THREADS) {
        tiles[at] = NONE;
    }
    for (var tile = first + t; tile < select(end, TILES, own == EXPERTS - 1); tile += THREADS) {
        tiles[tile] = select(NONE, own, tile < end);
    }
}
