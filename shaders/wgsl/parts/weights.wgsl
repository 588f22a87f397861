// Reads weights in chunks of 32, in each of the `formats`. A repacked row is a run of planes, each with
// an entry for every chunk, so that neighbouring threads read neighbouring words:
//   codes, in planes of four words and then of one; a scale of two or four bytes; and, in formats with
//   blocks of 256, a word for every eight chunks with the block's own scale and minimum.
//
// A row is stored multiplied by a power of two, so that none of its f16 values is subnormal. Whatever is computed
// from a row must be multiplied by its row factor, which undoes that.

const CHUNKS = {{ chunks }}u;

{{ bound.weights }}: array<vec4<u32>>;

// 32 signed bytes. Weight i of a chunk is `scale * byte - min`, with one scale and min for each half.
struct Levels {
    low: vec4<u32>,
    high: vec4<u32>,
    scales: vec2<f32>,
    mins: vec2<f32>,
}

fn weight_word(row: u32, word: u32) -> u32 {
    return weights[row + word / 4][word % 4];
}

// The row factor in this word of the buffer.
fn load_row_factor(word: u32) -> f32 {
    return bitcast<f32>(weight_word(0, word));
}

// Sets each byte in the mantissa of 2^23, which is several times faster than a conversion.
fn bytes_to_floats(word: u32) -> vec4<f32> {
    let bytes = (vec4(word ^ 0x80808080u) >> vec4(0u, 8u, 16u, 24u)) & vec4(255u);
    return bitcast<vec4<f32>>(bytes | vec4(0x4b000000u)) - 8388736.0;
}

{% for f in formats %}
{% set quads = f.bits // 4 %}
struct {{ f.name }} {
    {% for quad in range(quads) %}
    quad{{ quad }}: vec4<u32>,
    {% endfor %}
    {% for word in range(4 * quads, f.bits) %}
    word{{ word }}: u32,
    {% endfor %}
    scale: u32,
    block: u32,
}

// Only loads, so that a kernel can start all of them before it needs any. `row` counts quads.
fn load_{{ f.name }}(row: u32, chunk: u32) -> {{ f.name }} {
    var raw: {{ f.name }};
    {% for quad in range(quads) %}
    raw.quad{{ quad }} = weights[row + {{ quad }} * CHUNKS + chunk];
    {% endfor %}
    {% for word in range(4 * quads, f.bits) %}
    raw.word{{ word }} = weight_word(row, {{ word }} * CHUNKS + chunk);
    {% endfor %}
    {% if f.scale_bytes %}
    raw.scale = weight_word(row, {{ f.bits }} * CHUNKS + chunk / {{ 4 // f.scale_bytes }});
    {% endif %}
    {% if f.blocks %}
    raw.block = weight_word(row, {{ f.bits }} * CHUNKS + CHUNKS / 2 + chunk / 8);
    {% endif %}
    return raw;
}

{% if f.scale_bytes and f.table %}
fn look_up_{{ f.name }}(codes: u32) -> u32 {
    let code = vec4(codes) >> vec4(0u, 8u, 16u, 24u);
    let odd = (code & vec4(4u)) != vec4(0u);
    let low = select(vec4({{ f.table[0] }}u), vec4({{ f.table[1] }}u), odd);
    let high = select(vec4({{ f.table[2] }}u), vec4({{ f.table[3] }}u), odd);
    let level = (select(low, high, (code & vec4(8u)) != vec4(0u)) >> ((code & vec4(3u)) * 8)) & vec4(255u);
    return level.x | (level.y << 8) | (level.z << 16) | (level.w << 24);
}

{% endif %}
{% if f.scale_bytes %}
fn levels_{{ f.name }}(raw: {{ f.name }}, chunk: u32) -> Levels {
    var levels: Levels;
    {# A field of b bits fills b words: four codes take the lowest bits of word 0, the next four those of
       word 1, and after b words the bits above. It moves to bit `low` of each byte. #}
    {% for i in range(8) %}
    levels.{{ "low" if i < 4 else "high" }}[{{ i % 4 }}] = {{ "look_up_" ~ f.name if f.table else "" }}(0u
        {% for field in f.fields %}
        {% set word = field.word + i % field.bits %}
        {% set shift = i // field.bits * field.bits - field.low %}
        | (({{ "raw.quad" ~ word // 4 ~ "[" ~ word % 4 ~ "]" if word < 4 * quads else "raw.word" ~ word }} {{ ">>" if shift >= 0 else "<<" }} {{ shift | abs }}) & {{ field.mask }}u)
        {% endfor %}
    );
    {% endfor %}

    let own = raw.scale{{ " >> (chunk % 2 * 16)" if f.scale_bytes == 2 else "" }};
    {% if f.blocks %}
    let block = unpack2x16float(raw.block);
    {% if f.has_min and f.group == 16 %}
    levels.scales = block.x * vec2<f32>(vec2(own, own >> 4) & vec2(15u));
    levels.mins = block.y * vec2<f32>(vec2(own >> 8, own >> 12) & vec2(15u));
    {% elif f.has_min %}
    let group = bytes_to_floats(own);
    levels.scales = vec2(block.x * group.x);
    levels.mins = vec2(block.y * group.y);
    {% else %}
    levels.scales = block.x * {{ f.unit }} * bytes_to_floats(own).{{ "xy" if f.group == 16 else "xx" }};
    {% endif %}
    {% elif f.power_of_two %}
    levels.scales = vec2(bitcast<f32>(own << 16));
    {% else %}
    levels.scales = vec2(unpack2x16float(own).x * {{ f.unit }});
    {% if f.has_min %}
    levels.mins = vec2(unpack2x16float(own).y);
    {% endif %}
    {% endif %}
    return levels;
}

{% endif %}
// The values are divided by this, so that they fit in an f16 tile. `row_factor` makes up for it.
const HEADROOM_{{ f.name }} = {{ f.headroom if encoding == "f16" else 1 }}.0;

fn values_{{ f.name }}(raw: {{ f.name }}, chunk: u32) -> array<vec4<f32>, 8> {
    {% if f.scale_bytes %}
    var levels = levels_{{ f.name }}(raw, chunk);
    levels.scales *= 1.0 / HEADROOM_{{ f.name }};
    levels.mins *= 1.0 / HEADROOM_{{ f.name }};
    {% endif %}
    return array(
        {% for i in range(8) %}
        {% set pair = "raw.quad" ~ i // 2 ~ (".xy" if i % 2 == 0 else ".zw") %}
        {% if f.name == "F32" %}
        bitcast<vec4<f32>>(raw.quad{{ i }}),
        {% elif f.name == "F16" %}
        vec4(unpack2x16float({{ pair }}.x), unpack2x16float({{ pair }}.y)),
        {% elif f.name == "BF16" %}
        bitcast<vec4<f32>>(({{ pair }}.xxyy << vec4(16u, 0u, 16u, 0u)) & vec4(0xffff0000u)),
        {% else %}
        bytes_to_floats(levels.{{ "low" if i < 4 else "high" }}[{{ i % 4 }}]) * levels.scales[{{ i // 4 }}]{{ " - levels.mins[" ~ i // 4 ~ "]" if f.has_min else "" }},
        {% endif %}
        {% endfor %}
    );
}

{% endfor %}
