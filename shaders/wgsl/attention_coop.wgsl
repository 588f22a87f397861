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
{% include "parts/reach" %}
{% include "parts/tiles" %}

const THREADS = {{ threads }}u;
const SUBGROUPS = {{ subgroups }}u;
const TILE_ROWS = SUBGROUPS * SIDE;
const KEYS = {{ keys }}u;
// The threads that share a row, and the quads of scores that each has.
const SHARERS = THREADS / TILE_ROWS;
const OWN = KEYS / 4 / SHARERS;
// Row lengths in quads of words, padded to spread a fragment over the banks.
const HEAD_PITCH = PIECES + 1;
const SCORE_PITCH = KEYS / 4 + 1;
const WEIGHT_PITCH = KEYS / 8 + 1;
const LOWEST = -1e30;
// The largest softmax weight is e^HEADROOM, which is within f16.
const HEADROOM = 11.0;
// A new reference is this far below the best score. Beside an attention sink, most weights would otherwise be f16
// subnormals, which a GPU may flush to zero. With this, only a weight under 2.5e-7 of the largest can be one.
const LIFT = 5.5;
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

fn as_halves(piece: CachePiece, part: u32) -> vec4<u32> {
    {% if cache.bits == 16 %}
    return piece;
    {% else %}
    let values = cache_decode(piece, part);
    return to_halves(values[0], values[1]);
    {% endif %}
}

{# Positions are clamped into the tile's range, so nothing stale is ever read. #}
{% macro load(base) %}
{
    let page = cache_page(sequence.table, {{ base }}, cache_head);
    {% for n in loads %}
    let at{{ n }} = ({{ n }} * THREADS + t) % (KEYS * PIECES);
    key{{ n }} = cache_load(page, clamp({{ base }} + at{{ n }} % KEYS, first, end - 1), at{{ n }} / KEYS, KEY);
    value{{ n }} = cache_load(page, clamp({{ base }} + at{{ n }} / PIECES, first, end - 1), at{{ n }} % PIECES, VALUE);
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
    // The tile sees positions from `first` up to `end`, and this thread's row those in `own`.
    let turn = find_turn(group.y, grid.y);
    let own = reach(sequence.position + min(row, tile.count - 1), sequence.end, turn.is_sink);
    let first = reach(sequence.position, sequence.end, turn.is_sink).first;
    let end = reach(sequence.position + tile.count - 1, sequence.end, turn.is_sink).end;
    var base = (first / KEYS + turn.offset) * KEYS;

    {% for n in loads %}
    var key{{ n }}: CachePiece;
    var value{{ n }}: CachePiece;
    {% endfor %}
    if base < end {{ load("base") | indent(4) }}
    if t == 0 { totals[RESCALE_AT] = -1.0; }
    {% for d in across %}
    var query{{ d }}: Left;
    var sums{{ d }} = Sums();
    {% endfor %}
    // As many columns at a time as fit.
    {% for fragments in across | batch([2 * keys * (head_size // 8 + 1) // (subgroups * side) * 8 // side, 1] | max) %}
    {% set pieces = (fragments | length) * side // 8 %}
    for (var at = t; at < TILE_ROWS * {{ pieces }}; at += THREADS) {
        let head = query_head(first_row + min(at / {{ pieces }}, tile.count - 1), group.x, turn.is_sink);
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
    while base < end {
        {% for n in loads %}
        let at{{ n }} = ({{ n }} * THREADS + t) % (KEYS * PIECES);
        set_heads(at{{ n }} % KEYS * HEAD_PITCH + at{{ n }} / KEYS, as_halves(key{{ n }}, KEY));
        set_heads((KEYS + at{{ n }} / PIECES) * HEAD_PITCH + at{{ n }} % PIECES, as_halves(value{{ n }}, VALUE));
        {% endfor %}
        workgroupBarrier();
        let next = base + turn.stride * KEYS;
        if next < end {{ load("next") | indent(8) }}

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
        if base < own.first || base + KEYS > own.end {
            let count = max(own.end, own.first) - own.first;
            {% for quad in range(keys // 4) %}
            score{{ quad }} = select(score{{ quad }}, vec4(2 * LOWEST), base + 4 * quad{{ quad }} + vec4(0u, 1u, 2u, 3u) - own.first >= vec4(count));
            {% endfor %}
        }
        {% for quad in range(keys // 4) %}
        peaks = max(peaks, score{{ quad }});
        {% endfor %}
        let peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
        var kept = 1.0;
        if peak - reference > HEADROOM {
            if reference > LOWEST { totals[RESCALE_AT] = f32(base); }
            let lowered = peak - LIFT;
            kept = exp(reference - lowered);
            reference = lowered;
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
