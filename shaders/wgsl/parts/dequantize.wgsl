{# `formats` is a list of `parts::WeightFormat`, and `chunks` is the length of a row. Reads the buffer `weights`. #}
{% macro declare_weights(formats, chunks) %}
{% from "parts/codebook" import codebook_format %}
// Dequantization. Weights are read in chunks of 32. A repacked row is a run of planes, each with an entry for
// every chunk, so that neighbouring threads read neighbouring words. The planes are, in order:
//   - the codes, in planes of four words (a quad) and then in planes of one word;
//   - a scale of two or four bytes;
//   - in formats with super-blocks of 256, a word for every eight chunks with the super-block's scale and minimum.
//
// A row is stored multiplied by a power of two, so that none of its f16 values is subnormal. Whatever is computed
// from a row must be multiplied by the row factor, which undoes that.

const CHUNKS = {{ chunks }}u;

{{ bound.weights }}: array<vec4<u32>>;

// A chunk of quantized weights as 32 signed bytes. A weight is `scale * byte - min`, and each half of the chunk
// has its own scale and min.
struct Int8Weights {
    low: vec4<u32>,
    high: vec4<u32>,
    scales: vec2<f32>,
    mins: vec2<f32>,
}

// Word `word` of the row that starts at quad `row`.
fn weight_word(row: u32, word: u32) -> u32 {
    return weights[row + word / 4][word % 4];
}

// The row factor in word `word` of the buffer.
fn load_row_factor(word: u32) -> f32 {
    return bitcast<f32>(weight_word(0, word));
}

// Converts four signed bytes by setting each in the mantissa of 2^23, which is several times faster than a cast.
fn bytes_to_floats(word: u32) -> vec4<f32> {
    let bytes = (vec4(word ^ 0x80808080u) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    return bitcast<vec4<f32>>(bytes | vec4(0x4b000000u)) - 8388736.0;
}

// The two lowest bytes of `word`, which are signed.
fn scale_bytes(word: u32) -> vec2<f32> {
    return vec2<f32>(bitcast<vec2<i32>>(vec2(word << 24, word << 16)) >> vec2(24u));
}

{% for format in formats %}
{% if format.quantization %}
{% if format.quantization.codebook %}
{{ codebook_format(format.name, format.quantization) }}
{% else %}
{{ quantized_format(format, format.quantization) }}
{% endif %}
{{ dequantize_unpacked(format, format.quantization) }}
{% else %}
{{ float_format(format) }}
{% endif %}
{% endfor %}
{% endmacro %}

{# Each format F declares the same three things:
     struct F       a chunk as it is stored
     load_F         only loads, so that a kernel can start all its loads before it waits for any
     dequantize_F   the chunk's 32 weights as floats, divided by the format's headroom
   A quantized format also declares `unpack_F`, which gives `Int8Weights`. #}

{% macro float_format(format) %}
{% set F = format.name %}
struct {{ F }} {
    quads: array<vec4<u32>, {{ format.quads }}>,
}

fn load_{{ F }}(row: u32, chunk: u32) -> {{ F }} {
    var packed: {{ F }};
    {% for quad in range(format.quads) %}
    packed.quads[{{ quad }}] = weights[row + {{ quad }} * CHUNKS + chunk];
    {% endfor %}
    return packed;
}

{% if F == "F32" %}
fn dequantize_F32(packed: F32, chunk: u32) -> array<vec4<f32>, 8> {
    return array(
        bitcast<vec4<f32>>(packed.quads[0]), bitcast<vec4<f32>>(packed.quads[1]),
        bitcast<vec4<f32>>(packed.quads[2]), bitcast<vec4<f32>>(packed.quads[3]),
        bitcast<vec4<f32>>(packed.quads[4]), bitcast<vec4<f32>>(packed.quads[5]),
        bitcast<vec4<f32>>(packed.quads[6]), bitcast<vec4<f32>>(packed.quads[7]),
    );
}
{% else %}
fn widen_{{ F }}(words: vec2<u32>) -> vec4<f32> {
    {% if F == "F16" %}
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
    {% else %}
    return bitcast<vec4<f32>>((words.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u));
    {% endif %}
}

fn dequantize_{{ F }}(packed: {{ F }}, chunk: u32) -> array<vec4<f32>, 8> {
    return array(
        {% for quad in range(4) %}
        widen_{{ F }}(packed.quads[{{ quad }}].xy), widen_{{ F }}(packed.quads[{{ quad }}].zw),
        {% endfor %}
    );
}
{% endif %}
{% endmacro %}

{% macro quantized_format(format, quantization) %}
{% from "parts/codebook" import linear_look_up %}
{% set F = format.name %}
struct {{ F }} {
    {% for quad in range(format.quads) %}
    quad{{ quad }}: vec4<u32>,
    {% endfor %}
    {% for word in range(4 * format.quads, quantization.bits) %}
    word{{ word }}: u32,
    {% endfor %}
    scale: u32,
    super_block: u32,
}

fn load_{{ F }}(row: u32, chunk: u32) -> {{ F }} {
    const SCALE_PLANE = {{ quantization.bits }} * CHUNKS;
    const SCALES_PER_WORD = {{ quantization.scales_per_word }}u;
    const HAS_SUPER_BLOCKS = {{ quantization.has_super_blocks | lower }};
    var packed: {{ F }};
    {% for quad in range(format.quads) %}
    packed.quad{{ quad }} = weights[row + {{ quad }} * CHUNKS + chunk];
    {% endfor %}
    {% for word in range(4 * format.quads, quantization.bits) %}
    packed.word{{ word }} = weight_word(row, {{ word }} * CHUNKS + chunk);
    {% endfor %}
    packed.scale = weight_word(row, SCALE_PLANE + chunk / SCALES_PER_WORD);
    if HAS_SUPER_BLOCKS {
        packed.super_block = weight_word(row, SCALE_PLANE + CHUNKS / 2 + chunk / 8);
    }
    return packed;
}

{% if quantization.linear_levels %}
{{ linear_look_up(F, quantization.linear_levels) }}
{% elif quantization.is_fp4 %}
// Turns four FP4 codes into signed bytes, all at once. A code's top bit is its sign, and the others count through the
// magnitudes 0, 1, 2, 3, 4, 6, 8 and 12. An offset of 128 keeps the bytes from borrowing from each other.
fn look_up_{{ F }}(codes: u32) -> u32 {
    let is_large = ((codes >> 2) & 0x01010101u) * 15;
    let is_negative = ((codes >> 3) & 0x01010101u) * 15;
    // From code 4 on, the magnitudes exceed the codes by 0, 1, 2 and 5.
    let excess = (codes & 0x03030303u) + (codes & (codes << 1) & 0x02020202u);
    let magnitudes = (codes & 0x07070707u) + (excess & is_large);
    return (0x80808080u + magnitudes - 2 * (magnitudes & is_negative)) ^ 0x80808080u;
}
{% elif quantization.table %}
// Looks four 4-bit codes up in the format's table of 16 signed bytes.
fn look_up_{{ F }}(codes: u32) -> u32 {
    const TABLE = vec4<u32>({{ quantization.table | join(", ") }});
    let code = vec4(codes) >> vec4(0u, 8u, 16u, 24u);
    let odd = (code & vec4(4u)) != vec4(0u);
    let low = select(vec4(TABLE.x), vec4(TABLE.y), odd);
    let high = select(vec4(TABLE.z), vec4(TABLE.w), odd);
    let level = (select(low, high, (code & vec4(8u)) != vec4(0u)) >> ((code & vec4(3u)) * 8)) & vec4(255u);
    return level.x | (level.y << 8) | (level.z << 16) | (level.w << 24);
}
{% endif %}

fn unpack_{{ F }}(packed: {{ F }}, chunk: u32) -> Int8Weights {
    var w: Int8Weights;
    {% for fields in quantization.codes %}
    {% set bytes = "w.low" if loop.index0 < 4 else "w.high" %}
    {% set codes = join_fields(fields, format.quads) %}
    {{ bytes }}[{{ loop.index0 % 4 }}] = {{ "look_up_" ~ F ~ "(" ~ codes ~ ")" if quantization.table else codes }};
    {% endfor %}

    {{ unpack_scales(quantization) }}
    return w;
}
{% endmacro %}

{% macro dequantize_unpacked(format, quantization) %}
{% set F = format.name %}
fn dequantize_{{ F }}(packed: {{ F }}, chunk: u32) -> array<vec4<f32>, 8> {
    const HEADROOM = {{ format.headroom }}.0;
    let w = unpack_{{ F }}(packed, chunk);
    let scales = w.scales * (1.0 / HEADROOM);
    let mins = w.mins * (1.0 / HEADROOM);
    return array(
        {% for half in ["low", "high"] %}
        {% set min = " - mins[" ~ loop.index0 ~ "]" if quantization.has_min else "" %}
        {% set scale = "scales[" ~ loop.index0 ~ "]" %}
        {% for word in "xyzw" %}
        bytes_to_floats(w.{{ half }}.{{ word }}) * {{ scale }}{{ min }},
        {% endfor %}
        {% endfor %}
    );
}
{% endmacro %}

{# The expression for four codes, one in each byte, from a list of `parts::CodeField`. With `pair` 0 or 1, it
   gives only the codes `pair` and `pair + 2`, in the low byte of each half. #}
{% macro join_fields(fields, quads, pair=none) %}
{%- for field in fields %}
{%- set word = "quad" ~ field.word // 4 ~ "." ~ "xyzw"[field.word % 4] if field.word < 4 * quads else "word" ~ field.word %}
{%- set distance = field.shift + 8 * (pair or 0) %}
{%- set shift = ">> " ~ distance if distance >= 0 else "<< " ~ -distance %}
{%- set mask = field.mask if pair is none else field.mask % 256 * 65537 %}
{{- "" if loop.first else " | " }}((packed.{{ word }} {{ shift }}) & {{ "0x%08x" | format(mask) }}u)
{%- endfor %}
{%- endmacro %}

{# The statements that set `w.scales` and `w.mins`, for each `parts::ScaleLayout`. A signed code lies at the top
   of its byte, and the factor `unit` undoes that shift. #}
{% macro unpack_scales(quantization) %}
    {% if quantization.scales_per_word == 2 %}
    let scale = packed.scale >> (chunk % 2 * 16);
    {% elif quantization.scales_per_word > 2 %}
    let scale = packed.scale >> (chunk / {{ quantization.scales_per_word // 2 }} % 2 * 16);
    {% else %}
    let scale = packed.scale;
    {% endif %}
    {% if quantization.scales == "f16" %}
    w.scales = vec2(unpack2x16float(scale).x * {{ quantization.unit }});
    {% elif quantization.scales == "f16_with_min" %}
    w.scales = vec2(unpack2x16float(scale).x * {{ quantization.unit }});
    w.mins = vec2(unpack2x16float(scale).y);
    {% elif quantization.scales == "power_of_two" %}
    w.scales = vec2(bitcast<f32>(scale << 16));
    {% elif quantization.scales == "float_per_half" %}
    // Adding to the exponent multiplies by 2^116, in a way that a compiler cannot reorder into an underflow.
    let bits = vec2(scale << 20, scale << 12) & vec2(0x0ff00000u);
    w.scales = bitcast<vec2<f32>>(select(bits + (116u << 23), bits, bits == vec2(0u)));
    {% elif quantization.scales == "byte" %}
    w.scales = unpack2x16float(packed.super_block).x * {{ quantization.unit }} * scale_bytes(scale).xx;
    {% elif quantization.scales == "byte_per_half" %}
    w.scales = unpack2x16float(packed.super_block).x * {{ quantization.unit }} * scale_bytes(scale);
    {% elif quantization.scales == "byte_with_min" %}
    let super_block = unpack2x16float(packed.super_block);
    let scale_and_min = scale_bytes(scale);
    w.scales = vec2(super_block.x * scale_and_min.x);
    w.mins = vec2(super_block.y * scale_and_min.y);
    {% elif quantization.scales == "nibble_per_half_with_min" %}
    let super_block = unpack2x16float(packed.super_block);
    w.scales = super_block.x * vec2<f32>(vec2(scale, scale >> 4) & vec2(15u));
    w.mins = super_block.y * vec2<f32>(vec2(scale >> 8, scale >> 12) & vec2(15u));
    {% endif %}
{%- endmacro %}
