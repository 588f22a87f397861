{# Declares `attend`, the flash attention of one tile without cooperative matrices. The kernel must declare HEAD_QUADS,
   the quads of a head, and a struct `Source` with these fields and functions:
     first, end                         the positions that any of the tile's tokens sees
     base, stride                       the first position of the first TILE keys, and the distance to the next
     load_query(source, token, quad)    a quad of the query of one of the tile's tokens, with the softmax's scale
     locate(source, position)           a number by which `load_key` and `load_value` find a position's head
     load_key(location, position, quad), and likewise `load_value`
     adjust(source, scores, tokens, position)   the scores of four tokens for one key, with any bias and soft cap #}
{% macro declare_flash_tile() %}
{% from "parts/unroll" import unroll %}
// Flash attention in f32. A workgroup takes one query head of a tile of 32 tokens of one sequence, and goes through the
// keys that they see 32 at a time, with an online softmax.
//
// The threads form a square of 8 by 8. The threads of a band share four queries, which are the components of their
// vectors. Each of them scores four of the keys, and sums one quad of columns in every chunk of 32 columns of the values.
// Heads pass through workgroup memory a chunk at a time, so any head size fits. The next chunk loads meanwhile.
const SIDE = 8u;
const TILE = 4 * SIDE;
const CHUNKS = (HEAD_QUADS + SIDE - 1) / SIDE;
// The length of a row in workgroup memory, in quads. The padding spreads a column over the memory banks.
const PITCH = SIDE + 1;
// LOWEST is below every real score, yet finite.
const LOWEST = -1e30;

// A chunk of each query of the tile.
var<workgroup> query_chunks: array<vec4<f32>, TILE * PITCH>;
// A chunk of each of 32 keys, and later of their values.
var<workgroup> kv_chunks: array<vec4<f32>, TILE * PITCH>;
// For each key and each band, the softmax weights of the band's four queries.
var<workgroup> weights: array<vec4<f32>, TILE * PITCH>;
// Where the threads of a band exchange their peaks, and at the end their totals.
var<workgroup> exchange: array<vec4<f32>, SIDE * SIDE>;

// For each chunk, a matrix with this thread's quad of the weighted sums of each of the band's queries.
alias Sums = array<mat4x4<f32>, CHUNKS>;

// The highest score of each of the band's queries, and the total of its weights.
struct Softmax {
    peak: vec4<f32>,
    total: vec4<f32>,
}

// The four tokens of thread t's band, in a tile of `count` tokens. Those past the end repeat the last.
fn band_tokens(t: u32, count: u32) -> vec4<u32> {
    return min(t / SIDE * 4 + vec4(0u, 1u, 2u, 3u), vec4(count - 1));
}

// The quad of a head that thread t loads and sums in `chunk`. Those past the end repeat the last.
fn own_quad(t: u32, chunk: u32) -> u32 {
    return min(chunk * SIDE + t % SIDE, HEAD_QUADS - 1);
}

// Thread t's quad in `chunk` of the queries of `tokens`. Past the end of a head they are zeros.
fn load_queries(t: u32, source: Source, tokens: vec4<u32>, chunk: u32) -> mat4x4<f32> {
    let quad = chunk * SIDE + t % SIDE;
    if HEAD_QUADS % SIDE != 0 && quad >= HEAD_QUADS { return mat4x4<f32>(); }
    return mat4x4({% for n in "xyzw" %}load_query(source, tokens.{{ n }}, quad), {% endfor %});
}

{% for part in ["key", "value"] %}
fn load_{{ part }}s(locations: vec4<u32>, positions: vec4<u32>, quad: u32) -> mat4x4<f32> {
    return mat4x4({% for n in "xyzw" %}load_{{ part }}(locations.{{ n }}, positions.{{ n }}, quad), {% endfor %});
}

{% endfor %}
// Adds to `sums`, which start as zeros. Each of the band's `tokens` sees the positions from `firsts` up to `ends`.
fn attend(t: u32, source: Source, tokens: vec4<u32>, firsts: vec4<u32>, ends: vec4<u32>, sums: ptr<function, Sums>) -> Softmax {
    let band = t / SIDE % SIDE;
    let column = t % SIDE;
    let own_slots = 4 * band * PITCH + column;
    var peak = vec4(LOWEST);
    var total = vec4(0.0);

    for (var base = source.base; base < source.end; base += source.stride) {
        // The positions that this thread loads are clamped into the source's range, so nothing stale is ever read.
        let positions = clamp(base + 4 * band + vec4(0u, 1u, 2u, 3u), vec4(source.first), vec4(source.end - 1));
        let locations = vec4({% for n in "xyzw" %}locate(source, positions.{{ n }}), {% endfor %});
        var next_queries = load_queries(t, source, tokens, 0);
        var next_kv = load_keys(locations, positions, own_quad(t, 0));

        // Column j has the scores of key `j * SIDE + column`.
        var scores = mat4x4<f32>();
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            {% call unroll("n", 4) %}
            query_chunks[own_slots + n * PITCH] = next_queries[n];
            kv_chunks[own_slots + n * PITCH] = next_kv[n];
            {% endcall %}
            workgroupBarrier();
            if chunk + 1 < CHUNKS {
                next_queries = load_queries(t, source, tokens, chunk + 1);
                next_kv = load_keys(locations, positions, own_quad(t, chunk + 1));
            } else {
                next_kv = load_values(locations, positions, own_quad(t, 0));
            }
            for (var q = 0u; q < SIDE; q++) {
                let at = 4 * band * PITCH + q;
                let own = transpose(mat4x4({% for n in range(4) %}query_chunks[at + {{ n }} * PITCH], {% endfor %}));
                {% call unroll("j", 4) %}
                let key = kv_chunks[(j * SIDE + column) * PITCH + q];
                scores[j] = scores[j] + own[0] * key.x + own[1] * key.y + own[2] * key.z + own[3] * key.w;
                {% endcall %}
            }
            workgroupBarrier();
        }

        var is_seen: array<vec4<bool>, 4>;
        var new_peak = peak;
        {% call unroll("j", 4) %}
        let key = base + j * SIDE + column;
        scores[j] = adjust(source, scores[j], tokens, key);
        is_seen[j] = (vec4(key) >= firsts) & (vec4(key) < ends);
        new_peak = max(new_peak, select(vec4(LOWEST), scores[j], is_seen[j]));
        {% endcall %}
        exchange[t] = new_peak;
        workgroupBarrier();
        for (var i = 0u; i < SIDE; i++) {
            new_peak = max(new_peak, exchange[band * SIDE + i]);
        }
        let rescale = exp(peak - new_peak);
        peak = new_peak;
        total *= rescale;
        {% call unroll("j", 4) %}
        let weight = select(vec4(0.0), exp(select(peak, scores[j], is_seen[j]) - peak), is_seen[j]);
        weights[(j * SIDE + column) * PITCH + band] = weight;
        total += weight;
        {% endcall %}

        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            {% call unroll("n", 4) %}
            kv_chunks[own_slots + n * PITCH] = next_kv[n];
            {% endcall %}
            workgroupBarrier();
            if chunk + 1 < CHUNKS { next_kv = load_values(locations, positions, own_quad(t, chunk + 1)); }
            var sum = (*sums)[chunk];
            sum = mat4x4(sum[0] * rescale.x, sum[1] * rescale.y, sum[2] * rescale.z, sum[3] * rescale.w);
            for (var key = 0u; key < TILE; key++) {
                let value = kv_chunks[key * PITCH + column];
                let weight = weights[key * PITCH + band];
                sum += mat4x4(value * weight.x, value * weight.y, value * weight.z, value * weight.w);
            }
            (*sums)[chunk] = sum;
            workgroupBarrier();
        }
    }

    exchange[t] = total;
    workgroupBarrier();
    total = vec4(0.0);
    for (var i = 0u; i < SIDE; i++) {
        total += exchange[band * SIDE + i];
    }
    return Softmax(peak, total);
}
{% endmacro %}
