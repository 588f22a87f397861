// Attention for a tile of one sequence's rows and one head, over one split of the positions, on cooperative
// matrices. Each subgroup keeps the queries and sums of SIDE rows in fragments. The scores of KEYS positions
// at a time pass through workgroup memory, where plain threads turn them into weights.
//
// A fragment's rows cannot be scaled in place, as an online softmax would. So a row keeps its reference score
// until a real one beats it by HEADROOM, and only then do the sums take a slow trip through workgroup memory.

enable f16;
enable wgpu_cooperative_matrix;
{% from "parts/fragments" import declarations, floats, halves %}
{{ declarations(side, wide) }}

{% include "shared" %}
{% include "parts/cache" %}
{% include "parts/tiles" %}

const THREADS = {{ threads }}u;
const SUBGROUPS = {{ subgroups }}u;
const TILE_ROWS = SUBGROUPS * SIDE;
const KEYS = {{ keys }}u;
const QUERY_HEADS = {{ query_heads }}u;
// The threads that share a row, and the quads of scores that each has.
const SHARERS = THREADS / TILE_ROWS;
const OWN = KEYS / 4 / SHARERS;
// Row lengths in quads of words, padded to spread a fragment over the banks.
const HEAD_PITCH = PIECES + 1;
const SCORE_PITCH = KEYS / 4 + 1;
const WEIGHT_PITCH = KEYS / 8 + 1;
const LOWEST = -1e30;
// e^8 is well within f16.
const HEADROOM = 8.0;
{% set across = range(head_size // side) %}
{% set along = range(keys // side) %}
{% set loads = range((keys * head_size // 8 + threads - 1) // threads) %}
{% set own = range(keys // 4 // (threads // (subgroups * side))) %}

{{ bound.queries }}: array<Eight>;
{{ bound.out }}: array<f32>;

// The keys of a step, then its values. At the start, the queries pass through.
{{ halves("heads", "2 * KEYS * HEAD_PITCH", wide) }}
{{ floats("scores", "TILE_ROWS * SCORE_PITCH", wide) }}
{{ halves("weights", "TILE_ROWS * WEIGHT_PITCH", wide) }}
// After the threads' totals comes the latest step at which some row changed its reference.
var<workgroup> totals: array<f32, THREADS + 4>;
const RESCALE_AT = THREADS;

fn first_seen(position: u32) -> u32 {
    return {{ "max(position + 1, " ~ window ~ "u) - " ~ window if window else "0u" }};
}

{# Positions are clamped into the tile's range, so nothing stale is ever read. #}
{% macro load(base) %}
{
    let page = find_page(sequence.table, {{ base }}, cache_head);
    {% for n in loads %}
    let at{{ n }} = ({{ n }} * THREADS + t) % (KEYS * PIECES);
    key{{ n }} = cache[key_index(page, clamp({{ base }} + at{{ n }} % KEYS, first, last), at{{ n }} / KEYS)];
    value{{ n }} = cache[value_index(page, clamp({{ base }} + at{{ n }} / PIECES, first, last), at{{ n }} % PIECES)];
    {% endfor %}
}
{% endmacro %}
{# Runs the caller on each KEYS columns of the sums, which it finds in `scores`. #}
{% macro visit_sums(reload) %}
{% for fragments in across | batch(keys // side) %}
{% for d in fragments %}
coopStoreT(sums{{ d }}, &scores[FLOATS * (own_scores + {{ loop.index0 }} * SIDE / 4)], FLOATS * SCORE_PITCH);
{% endfor %}
workgroupBarrier();
{{ caller(fragments[0] * side) }}
workgroupBarrier();
{% if reload %}
{% for d in fragments %}
sums{{ d }} = coopLoadT<Sums>(&scores[FLOATS * (own_scores + {{ loop.index0 }} * SIDE / 4)], FLOATS * SCORE_PITCH);
{% endfor %}
workgroupBarrier();
{% endif %}
{% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(local_invocation_index) t: u32,
    @builtin(subgroup_id) subgroup_id: u32,
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
) {
    let tile = find_tile(group.z);
    let first_row = tile.span.first + tile.offset;
    let sequence = rows[first_row];
    if tile.count == 0 || sequence.end == 0 {
        return;
    }
    // With smaller subgroups than THREADS allows for, the spare ones repeat the others' work.
    let subgroup = subgroup_id % SUBGROUPS;
    let own_scores = subgroup * SIDE * SCORE_PITCH;
    let cache_head = group.x / (QUERY_HEADS / CACHE_HEADS);
    let row = t % TILE_ROWS;
    let own_quads = row * SCORE_PITCH + t / TILE_ROWS * OWN;
    // The tile sees positions `first` to `last`, and this thread's row `from_own` to `to_own`.
    let position = sequence.position + min(row, tile.count - 1);
    let first = first_seen(sequence.position);
    let last = {{ "sequence.position + tile.count - 1" if causal else "sequence.end - 1" }};
    let from_own = first_seen(position);
    let to_own = {{ "position" if causal else "last" }};
    var base = (first / KEYS + group.y) * KEYS;

    {% for n in loads %}
    var key{{ n }}: Piece;
    var value{{ n }}: Piece;
    {% endfor %}
    if base <= last {{ load("base") | indent(4) }}
    if t == 0 { totals[RESCALE_AT] = -1.0; }
    {% for d in across %}
    var query{{ d }}: Left;
    var sums{{ d }} = Sums();
    {% endfor %}
    // As many columns at a time as fit.
    {% for fragments in across | batch([2 * keys * (head_size // 8 + 1) // (subgroups * side) * 8 // side, 1] | max) %}
    {% set pieces = (fragments | length) * side // 8 %}
    for (var at = t; at < TILE_ROWS * {{ pieces }}; at += THREADS) {
        let head = (first_row + min(at / {{ pieces }}, tile.count - 1)) * QUERY_HEADS + group.x;
        let query = queries[head * PIECES + {{ fragments[0] * side // 8 }} + at % {{ pieces }}] * {{ scale }};
        set_heads(at, to_halves(query[0], query[1]));
    }
    workgroupBarrier();
    {% for d in fragments %}
    query{{ d }} = coopLoadT<Left>(&heads[HALVES * (subgroup * SIDE * {{ pieces }} + {{ loop.index0 }} * SIDE / 8)], HALVES * {{ pieces }}u);
    {% endfor %}
    workgroupBarrier();
    {% endfor %}

    var reference = LOWEST;
    var total = 0.0;
    while base <= last {
        {% for n in loads %}
        let at{{ n }} = ({{ n }} * THREADS + t) % (KEYS * PIECES);
        set_heads(at{{ n }} % KEYS * HEAD_PITCH + at{{ n }} / KEYS, key{{ n }});
        set_heads((KEYS + at{{ n }} / PIECES) * HEAD_PITCH + at{{ n }} % PIECES, value{{ n }});
        {% endfor %}
        workgroupBarrier();
        let next = base + grid.y * KEYS;
        if next <= last {{ load("next") | indent(8) }}

        {% for j in along %}
        var product{{ j }} = Sums();
        {% endfor %}
        {% for d in across %}
        {% for j in along %}
        product{{ j }} = coopMultiplyAdd(query{{ d }}, coopLoad<Right>(&heads[HALVES * ({{ j }} * SIDE * HEAD_PITCH + {{ d }} * SIDE / 8)], HALVES * HEAD_PITCH), product{{ j }});
        {% endfor %}
        {% endfor %}
        {% for j in along %}
        coopStoreT(product{{ j }}, &scores[FLOATS * (own_scores + {{ j }} * SIDE / 4)], FLOATS * SCORE_PITCH);
        {% endfor %}
        workgroupBarrier();

        // A row's threads each look at all of its scores, from their own on, and so agree without a word.
        var peaks = vec4(LOWEST);
        {% for quad in range(keys // 4) %}
        let quad{{ quad }} = (t / TILE_ROWS * OWN + {{ quad }}) % (KEYS / 4);
        var score{{ quad }} = get_scores(row * SCORE_PITCH + quad{{ quad }});
        {% endfor %}
        if base < from_own || base + KEYS - 1 > to_own {
            {% for quad in range(keys // 4) %}
            score{{ quad }} = select(score{{ quad }}, vec4(2 * LOWEST), base + 4 * quad{{ quad }} + vec4(0u, 1u, 2u, 3u) - from_own > vec4(to_own - from_own));
            {% endfor %}
        }
        {% for quad in range(keys // 4) %}
        peaks = max(peaks, score{{ quad }});
        {% endfor %}
        let peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
        var kept = 1.0;
        if peak > reference + HEADROOM {
            if reference > LOWEST { totals[RESCALE_AT] = f32(base); }
            kept = exp(reference - peak);
            reference = peak;
        }
        total *= kept;
        {% for pair in own | batch(2) %}
        {
            let halves = to_halves(exp(score{{ pair[0] }} - reference), exp(score{{ pair[1] }} - reference));
            set_weights(row * WEIGHT_PITCH + quad{{ pair[0] }} / 2, halves);
            // The total is that of the rounded weights.
            let sum = unpack2x16float(halves.x) + unpack2x16float(halves.y) + unpack2x16float(halves.z) + unpack2x16float(halves.w);
            total += sum.x + sum.y;
        }
        {% endfor %}

        if workgroupUniformLoad(&totals[RESCALE_AT]) == f32(base) {
            {% call(column) visit_sums(true) %}
            for (var quad = 0u; quad < OWN; quad++) { set_scores(own_quads + quad, get_scores(own_quads + quad) * kept); }
            {% endcall %}
        }
        {% for j in along %}
        let weight{{ j }} = coopLoadT<Left>(&weights[HALVES * (subgroup * SIDE * WEIGHT_PITCH + {{ j }} * SIDE / 8)], HALVES * WEIGHT_PITCH);
        {% for d in across %}
        sums{{ d }} = coopMultiplyAdd(weight{{ j }}, coopLoadT<Right>(&heads[HALVES * ((KEYS + {{ j }} * SIDE) * HEAD_PITCH + {{ d }} * SIDE / 8)], HALVES * HEAD_PITCH), sums{{ d }});
        {% endfor %}
        {% endfor %}
        workgroupBarrier();
        base = next;
    }

    totals[t] = total;
    workgroupBarrier();
    total = 0.0;
    for (var sharer = 0u; sharer < SHARERS; sharer++) {
        total += totals[sharer * TILE_ROWS + row];
    }
    {% if partial %}
    // For `attention_merge`: the sums, then their reference and total.
    if t < tile.count {
        let at = (((first_row + t) * QUERY_HEADS + group.x) * grid.y + group.y) * (HEAD_SIZE + 2) + HEAD_SIZE;
        out[at] = reference;
        out[at + 1] = total;
    }
    {% else %}
    workgroupBarrier();
    totals[t] = 1.0 / total;
    {% endif %}
    {% call(column) visit_sums(false) %}
    for (var at = t; at < tile.count * KEYS; at += THREADS) {
        let quad = at / KEYS * SCORE_PITCH + at % KEYS / 4;
        let sum = {{ "scores[quad][at % 4]" if wide else "scores[4 * quad + at % 4]" }};
        let head = (first_row + at / KEYS) * QUERY_HEADS + group.x;
        if {{ column }} + at % KEYS < HEAD_SIZE {
            {% if partial %}
            out[(head * grid.y + group.y) * (HEAD_SIZE + 2) + {{ column }} + at % KEYS] = sum;
            {% else %}
            out[head * HEAD_SIZE + {{ column }} + at % KEYS] = sum * totals[at / KEYS];
            {% endif %}
        }
    }
    {% endcall %}
}
