// Generated from wgsl/encoder_attention.wgsl for the dispatch `encoder_attention 1024`.

// Bidirectional flash attention without a KV cache, in f32. A workgroup takes one query head of a tile of one sequence's
// tokens.

const NONE = 4294967295u;
const NON_FINITE = 4294967294u;
const NO_CANDIDATE = 4294967293u;
const PAGE_TOKENS = 32u;
const MAX_TOP_K = 256u;
const MAX_DRAFTS = 15u;
struct TokenRow { token: u32, position: u32, sequence_length: u32, block_table: u32, slot: u32, state_slot: u32, sequence_tokens: u32, draft_slot: u32, buffer_row: u32, decode_steps: u32 }
struct Span { first: u32, count: u32 }
struct Slot { length: u32, token: u32, finished: u32, decode_step: u32 }
struct SampleRequest { slot: u32, logits_row: u32, mask: u32, sequence: u32, count: u32, index: u32, first_draft: u32 }
struct Sampler { position: u32, start: u32, seed_low: u32, seed_high: u32, candidates: u32, soft_cap: f32, adjustments: u32, repeat_penalty: f32, repeat_last_n: u32, presence_penalty: f32, frequency_penalty: f32, temperature: f32, top_p: f32, min_p: f32, stop: array<u32, 16>, drafts: array<u32, 15> }
struct Adjustment { bias: u32, count: u32, seen_until: u32 }
struct TokenAdjustment { token: u32, adjustment: Adjustment }
struct SamplerStart { adjustments: u32, first: u32, end: u32 }
@group(0) @binding(0) var<storage, read> spans: array<Span>;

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
    const HEIGHT = TILE;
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

const QUERY_HEADS = 16u;
const KV_HEADS = 16u;
const HEAD_QUADS = 16u;
const SCALE = 1.25e-1f;
const RADIUS = 16777216u;

@group(0) @binding(1) var<storage, read> queries: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> keys: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> values: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> out: array<vec4<f32>>;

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
    return mat4x4(load_query(source, tokens.x, quad), load_query(source, tokens.y, quad), load_query(source, tokens.z, quad), load_query(source, tokens.w, quad), );
}

fn load_keys(locations: vec4<u32>, positions: vec4<u32>, quad: u32) -> mat4x4<f32> {
    return mat4x4(load_key(locations.x, positions.x, quad), load_key(locations.y, positions.y, quad), load_key(locations.z, positions.z, quad), load_key(locations.w, positions.w, quad), );
}

fn load_values(locations: vec4<u32>, positions: vec4<u32>, quad: u32) -> mat4x4<f32> {
    return mat4x4(load_value(locations.x, positions.x, quad), load_value(locations.y, positions.y, quad), load_value(locations.z, positions.z, quad), load_value(locations.w, positions.w, quad), );
}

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
        let locations = vec4(locate(source, positions.x), locate(source, positions.y), locate(source, positions.z), locate(source, positions.w), );
        var next_queries = load_queries(t, source, tokens, 0);
        var next_kv = load_keys(locations, positions, own_quad(t, 0));

        // Column j has the scores of key `j * SIDE + column`.
        var scores = mat4x4<f32>();
        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            {
                const n = 0u;
                query_chunks[own_slots + n * PITCH] = next_queries[n];
                kv_chunks[own_slots + n * PITCH] = next_kv[n];
            }
            {
                const n = 1u;
                query_chunks[own_slots + n * PITCH] = next_queries[n];
                kv_chunks[own_slots + n * PITCH] = next_kv[n];
            }
            {
                const n = 2u;
                query_chunks[own_slots + n * PITCH] = next_queries[n];
                kv_chunks[own_slots + n * PITCH] = next_kv[n];
            }
            {
                const n = 3u;
                query_chunks[own_slots + n * PITCH] = next_queries[n];
                kv_chunks[own_slots + n * PITCH] = next_kv[n];
            }
            workgroupBarrier();
            if chunk + 1 < CHUNKS {
                next_queries = load_queries(t, source, tokens, chunk + 1);
                next_kv = load_keys(locations, positions, own_quad(t, chunk + 1));
            } else {
                next_kv = load_values(locations, positions, own_quad(t, 0));
            }
            for (var q = 0u; q < SIDE; q++) {
                let at = 4 * band * PITCH + q;
                let own = transpose(mat4x4(query_chunks[at + 0 * PITCH], query_chunks[at + 1 * PITCH], query_chunks[at + 2 * PITCH], query_chunks[at + 3 * PITCH], ));
                {
                    const j = 0u;
                    let key = kv_chunks[(j * SIDE + column) * PITCH + q];
                    scores[j] = scores[j] + own[0] * key.x + own[1] * key.y + own[2] * key.z + own[3] * key.w;
                }
                {
                    const j = 1u;
                    let key = kv_chunks[(j * SIDE + column) * PITCH + q];
                    scores[j] = scores[j] + own[0] * key.x + own[1] * key.y + own[2] * key.z + own[3] * key.w;
                }
                {
                    const j = 2u;
                    let key = kv_chunks[(j * SIDE + column) * PITCH + q];
                    scores[j] = scores[j] + own[0] * key.x + own[1] * key.y + own[2] * key.z + own[3] * key.w;
                }
                {
                    const j = 3u;
                    let key = kv_chunks[(j * SIDE + column) * PITCH + q];
                    scores[j] = scores[j] + own[0] * key.x + own[1] * key.y + own[2] * key.z + own[3] * key.w;
                }
            }
            workgroupBarrier();
        }

        var is_seen: array<vec4<bool>, 4>;
        var new_peak = peak;
        {
            const j = 0u;
            let key = base + j * SIDE + column;
            scores[j] = adjust(source, scores[j], tokens, key);
            is_seen[j] = (vec4(key) >= firsts) & (vec4(key) < ends);
            new_peak = max(new_peak, select(vec4(LOWEST), scores[j], is_seen[j]));
        }
        {
            const j = 1u;
            let key = base + j * SIDE + column;
            scores[j] = adjust(source, scores[j], tokens, key);
            is_seen[j] = (vec4(key) >= firsts) & (vec4(key) < ends);
            new_peak = max(new_peak, select(vec4(LOWEST), scores[j], is_seen[j]));
        }
        {
            const j = 2u;
            let key = base + j * SIDE + column;
            scores[j] = adjust(source, scores[j], tokens, key);
            is_seen[j] = (vec4(key) >= firsts) & (vec4(key) < ends);
            new_peak = max(new_peak, select(vec4(LOWEST), scores[j], is_seen[j]));
        }
        {
            const j = 3u;
            let key = base + j * SIDE + column;
            scores[j] = adjust(source, scores[j], tokens, key);
            is_seen[j] = (vec4(key) >= firsts) & (vec4(key) < ends);
            new_peak = max(new_peak, select(vec4(LOWEST), scores[j], is_seen[j]));
        }
        exchange[t] = new_peak;
        workgroupBarrier();
        for (var i = 0u; i < SIDE; i++) {
            new_peak = max(new_peak, exchange[band * SIDE + i]);
        }
        let rescale = exp(peak - new_peak);
        peak = new_peak;
        total *= rescale;
        {
            const j = 0u;
            let weight = select(vec4(0.0), exp(select(peak, scores[j], is_seen[j]) - peak), is_seen[j]);
            weights[(j * SIDE + column) * PITCH + band] = weight;
            total += weight;
        }
        {
            const j = 1u;
            let weight = select(vec4(0.0), exp(select(peak, scores[j], is_seen[j]) - peak), is_seen[j]);
            weights[(j * SIDE + column) * PITCH + band] = weight;
            total += weight;
        }
        {
            const j = 2u;
            let weight = select(vec4(0.0), exp(select(peak, scores[j], is_seen[j]) - peak), is_seen[j]);
            weights[(j * SIDE + column) * PITCH + band] = weight;
            total += weight;
        }
        {
            const j = 3u;
            let weight = select(vec4(0.0), exp(select(peak, scores[j], is_seen[j]) - peak), is_seen[j]);
            weights[(j * SIDE + column) * PITCH + band] = weight;
            total += weight;
        }

        for (var chunk = 0u; chunk < CHUNKS; chunk++) {
            { const n = 0u; kv_chunks[own_slots + n * PITCH] = next_kv[n]; }
            { const n = 1u; kv_chunks[own_slots + n * PITCH] = next_kv[n]; }
            { const n = 2u; kv_chunks[own_slots + n * PITCH] = next_kv[n]; }
            { const n = 3u; kv_chunks[own_slots + n * PITCH] = next_kv[n]; }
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

@compute @workgroup_size(SIDE * SIDE)
fn main(@builtin(local_invocation_index) t: u32, @builtin(workgroup_id) group: vec3<u32>) {
    let tile = find_tile(group.y);
    if tile.count == 0 {
        return;
    }
    let first = tile.offset - min(tile.offset, RADIUS);
    let end = min(tile.span.count, tile.offset + tile.count + RADIUS);
    let source = Source(first, end, first, TILE, tile.span.first, tile.span.first + tile.offset, 0u + group.x);
    let tokens = band_tokens(t, tile.count);
    let positions = tile.offset + tokens;
    let firsts = positions - min(positions, vec4(RADIUS));
    let ends = min(positions + RADIUS + 1, vec4(end));

    var sums = Sums();
    let softmax = attend(t, source, tokens, firsts, ends, &sums);
    for (var chunk = 0u; chunk * SIDE + t % SIDE < HEAD_QUADS; chunk++) {
        {
            const n = 0u;
            if t / SIDE * 4 + n < tile.count {
                out[head_start(source, tokens[n]) + own_quad(t, chunk)] = sums[chunk][n] / softmax.total[n];
            }
        }
        {
            const n = 1u;
            if t / SIDE * 4 + n < tile.count {
                out[head_start(source, tokens[n]) + own_quad(t, chunk)] = sums[chunk][n] / softmax.total[n];
            }
        }
        {
            const n = 2u;
            if t / SIDE * 4 + n < tile.count {
                out[head_start(source, tokens[n]) + own_quad(t, chunk)] = sums[chunk][n] / softmax.total[n];
            }
        }
        {
            const n = 3u;
            if t / SIDE * 4 + n < tile.count {
                out[head_start(source, tokens[n]) + own_quad(t, chunk)] = sums[chunk][n] / softmax.total[n];
            }
        }
    }
}
