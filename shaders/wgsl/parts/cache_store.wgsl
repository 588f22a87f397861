// Stores one position of one head from the workgroup array `heads`, which holds its key and then its value.
// A thread takes a piece of each.

fn piece_of(part: u32, piece: u32) -> Eight {
    let at = part * HEAD_SIZE + 8 * piece;
    return Eight({% for i in range(8) %}heads[at + {{ i }}], {% endfor %});
}

{% if cache.bits <= 8 %}
// The scale of the block that `piece` is in.
fn block_scale(part: u32, piece: u32) -> f32 {
    let start = part * HEAD_SIZE + piece / BLOCK_PIECES * BLOCK_PIECES * 8;
    var low = 0.0;
    var high = 0.0;
    var largest_bits = 0u;
    for (var i = 0u; i < BLOCK_PIECES * 8; i++) {
        low = min(low, heads[start + i]);
        high = max(high, heads[start + i]);
        largest_bits = max(largest_bits, bitcast<u32>(heads[start + i]) & 0x7fffffffu);
    }
    // `min` and `max` may skip a NaN, which must reach the logits.
    if largest_bits >= 0x7f800000u { return bitcast<f32>(largest_bits | 0x400000u); }
    let scale = clamp({{ "max(high, -low) / 127" if cache.bits == 8 else "select(low, high, high > -low) * -0.125" }}, -65504.0, 65504.0);
    // Rounds to the nearest f16, which `pack2x16float` need not do.
    let last_place = bitcast<f32>(max(bitcast<u32>(scale) & 0x7f800000u, 0x38800000u) - (10u << 23u));
    return round(scale / last_place) * last_place;
}

// Four codes, in the low bits of a word.
fn quantize(x: vec4<f32>, scale: f32) -> u32 {
    // Division is inexact on a GPU. So it only finds the boundary between two codes, and an exact product the side.
    let boundary = floor(x / select(scale, 1.0, scale == 0)) + 0.5;
    let nearest = round(boundary + 0.25 * sign(x - boundary * scale) * sign(scale));
    let codes = clamp(nearest, vec4({{ "-127.0" if cache.bits == 8 else "-8.0" }}), vec4({{ "127.0" if cache.bits == 8 else "7.0" }}));
    let bits = (bitcast<vec4<u32>>(vec4<i32>(codes)) & vec4({{ 2 ** cache.bits - 1 }}u)) << (vec4(0u, 1u, 2u, 3u) * {{ cache.bits }});
    return select(bits.x | bits.y | bits.z | bits.w, 0u, scale == 0);
}

// Stores the codes of a piece, and returns their scale.
fn store_piece(page: u32, position: u32, piece: u32, part: u32) -> f32 {
    let at = cache_index(page, position, piece, part);
    let x = piece_of(part, piece);
    let scale = block_scale(part, piece);
    {% if cache.bits == 8 %}
    cache[at] = quantize(x[0], scale);
    cache[at + 1] = quantize(x[1], scale);
    {% else %}
    cache[at] = quantize(x[0], scale) | (quantize(x[1], scale) << 16);
    {% endif %}
    return scale;
}

{% endif %}
// A barrier must come between the writes to `heads` and this.
fn store(t: u32, page: u32, position: u32) {
    for (var piece = t; piece < PIECES; piece += THREADS) {
        {% if cache.bits <= 8 %}
        let scales = vec2(store_piece(page, position, piece, KEY), store_piece(page, position, piece, VALUE));
        if piece % BLOCK_PIECES == 0 {
            cache[cache_scales(page, position, piece)] = exact_f32_to_f16(scales.x) | (exact_f32_to_f16(scales.y) << 16);
        }
        {% else %}
        cache[cache_index(page, position, piece, KEY)] = cache_encode(piece_of(KEY, piece));
        cache[cache_index(page, position, piece, VALUE)] = cache_encode(piece_of(VALUE, piece));
        {% endif %}
    }
}
