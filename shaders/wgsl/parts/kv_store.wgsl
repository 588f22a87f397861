{# Declares `store_position`, which writes one position of one head to the KV cache that `declare_kv_cache` declared.
   `encoding` is that cache's `KvEncoding`. The workgroup array named `source` holds the key and then the value, and
   the workgroup has `threads` threads. #}
{% macro declare_kv_store(encoding, source, threads) %}
fn value_to_store(at: u32) -> f32 {
    return {{ source }}[at];
}

fn piece_to_store(part: u32, piece: u32) -> Eight {
    let at = part * HEAD_SIZE + 8 * piece;
    return Eight(
        value_to_store(at), value_to_store(at + 1), value_to_store(at + 2), value_to_store(at + 3),
        value_to_store(at + 4), value_to_store(at + 5), value_to_store(at + 6), value_to_store(at + 7),
    );
}

{% if encoding in ["f32", "f16"] %}
fn store_key_and_value(head_start: u32, position: u32, piece: u32) {
    cache[piece_index(head_start, position, piece, KEY)] = encode_piece(piece_to_store(KEY, piece));
    cache[piece_index(head_start, position, piece, VALUE)] = encode_piece(piece_to_store(VALUE, piece));
}
{% else %}
// KV cache quantization, with the scales and codes of GGML's Q8_0 or Q4_0.
const MIN_CODE = select(-8.0, -127.0, CODE_BITS == 8);
const MAX_CODE = select(7.0, 127.0, CODE_BITS == 8);
const MAX_F16 = 65504.0;

// Returns the scale of the quantization block that `piece` is in.
fn block_scale(part: u32, piece: u32) -> f32 {
    let start = part * HEAD_SIZE + piece / BLOCK_PIECES * BLOCK_PIECES * 8;
    var low = 0.0;
    var high = 0.0;
    var largest_bits = 0u;
    for (var i = 0u; i < BLOCK_PIECES * 8; i++) {
        let value = value_to_store(start + i);
        low = min(low, value);
        high = max(high, value);
        largest_bits = max(largest_bits, bitcast<u32>(value) & 0x7fffffffu);
    }
    // `min` and `max` may skip a NaN, which must reach the logits.
    if largest_bits >= 0x7f800000u {
        return bitcast<f32>(largest_bits | 0x400000u);
    }
    var scale: f32;
    if CODE_BITS == 8 {
        scale = max(high, -low) / 127;
    } else {
        scale = select(low, high, high > -low) * -0.125;
    }
    scale = clamp(scale, -MAX_F16, MAX_F16);
    // Round to the nearest f16, which `pack2x16float` need not do.
    let last_place = bitcast<f32>(max(bitcast<u32>(scale) & 0x7f800000u, 0x38800000u) - (10u << 23u));
    return round(scale / last_place) * last_place;
}

// Returns the codes of four values, in the low bits of a word.
fn quantize(x: vec4<f32>, scale: f32) -> u32 {
    const MASK = vec4((1u << CODE_BITS) - 1);
    // Division is inexact on a GPU. So the quotient only finds the boundary between two codes, and an exact product
    // tells on which side of that boundary the value lies.
    let boundary = floor(x / select(scale, 1.0, scale == 0)) + 0.5;
    let nearest = round(boundary + 0.25 * sign(x - boundary * scale) * sign(scale));
    let codes = clamp(nearest, vec4(MIN_CODE), vec4(MAX_CODE));
    let bits = (bitcast<vec4<u32>>(vec4<i32>(codes)) & MASK) << (vec4(0u, 1u, 2u, 3u) * CODE_BITS);
    return select(bits.x | bits.y | bits.z | bits.w, 0u, scale == 0);
}

// Stores the codes of a piece, and returns their scale.
fn store_codes(head_start: u32, position: u32, piece: u32, part: u32) -> f32 {
    let at = piece_index(head_start, position, piece, part);
    let x = piece_to_store(part, piece);
    let scale = block_scale(part, piece);
    if CODE_BITS == 8 {
        cache[at] = quantize(x[0], scale);
        cache[at + 1] = quantize(x[1], scale);
    } else {
        cache[at] = quantize(x[0], scale) | (quantize(x[1], scale) << 16);
    }
    return scale;
}

fn store_key_and_value(head_start: u32, position: u32, piece: u32) {
    let key_scale = store_codes(head_start, position, piece, KEY);
    let value_scale = store_codes(head_start, position, piece, VALUE);
    if piece % BLOCK_PIECES == 0 {
        let at = scales_index(head_start, position, piece);
        cache[at] = exact_f32_to_f16(key_scale) | (exact_f32_to_f16(value_scale) << 16);
    }
}
{% endif %}

// Each thread stores a piece of the key and of the value. A barrier must come between filling the workgroup array and
// calling this function.
fn store_position(t: u32, head_start: u32, position: u32) {
    for (var piece = t; piece < PIECES; piece += {{ threads }}) {
        store_key_and_value(head_start, position, piece);
    }
}
{% endmacro %}
