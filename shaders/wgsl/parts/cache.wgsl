// The layout of a key/value cache. A piece is eight values of one head at one position. For each head in
// turn, a page holds the keys by piece and then position, so that a thread for each position reads
// neighbouring pieces, and then the values by position and then piece.
//
// A quantized piece is one or two words of signed codes, the first value lowest. After the values comes a word
// for each block and then position, with the key's f16 scale and the value's: so one thread writes each word.
// A block of small values has a subnormal scale, so scales take the exact conversions.

{% include "parts/exact_f16" %}

const HEAD_SIZE = {{ head_size }}u;
const PIECES = HEAD_SIZE / 8;
const CACHE_HEADS = {{ cache_heads }}u;
const BLOCK_PIECES = {{ block // 8 }}u;
const BLOCKS = PIECES / BLOCK_PIECES;
const KEY = 0u;
const VALUE = 1u;

alias Eight = mat2x4<f32>;

{{ bound.rows }}: array<Row>;
{{ bound.tables }}: array<u32>;

{% for name, own in [("cache", cache), ("source", source)] if bound[name] %}
{% set words = own.bits // 4 if own.bits <= 8 else 1 %}
{% set element = {32: "Eight", 16: "vec4<u32>"}[own.bits] if own.bits > 8 else "u32" %}
{# A quantized piece is loaded with its word of scales. #}
alias {{ name | title }}Piece = {{ "vec" ~ (words + 1) ~ "<u32>" if own.bits <= 8 else element }};
{{ bound[name] }}: array<{{ element }}>;

// Where `head` begins in the page that holds `position`.
fn {{ name }}_page(table: u32, position: u32, head: u32) -> u32 {
    let page = tables[table + position / PAGE * {{ groups }} + {{ own.group }}];
    {% if own.tagged %}
    // A page begins with a word for each position.
    return (page * (CACHE_HEADS * (2 * PIECES + BLOCKS) + 1) + 1 + head * (2 * PIECES + BLOCKS)) * PAGE;
    {% else %}
    return (page * CACHE_HEADS + head) * (2 * PIECES{{ " * " ~ words ~ " + BLOCKS" if own.bits <= 8 else "" }}) * PAGE;
    {% endif %}
}

// Where a piece of the key or the value begins.
fn {{ name }}_index(page: u32, position: u32, piece: u32, part: u32) -> u32 {
    let key = piece * PAGE + position % PAGE;
    let value = (PAGE + position % PAGE) * PIECES + piece;
    return page + {{ words }} * select(key, value, part == VALUE);
}

{% if own.bits <= 8 %}
fn {{ name }}_scales(page: u32, position: u32, piece: u32) -> u32 {
    return page + ({{ 2 * words }} * PIECES + piece / BLOCK_PIECES) * PAGE + position % PAGE;
}

fn {{ name }}_load(page: u32, position: u32, piece: u32, part: u32) -> {{ name | title }}Piece {
    let at = {{ name }}_index(page, position, piece, part);
    return {{ name | title }}Piece({{ name }}[{{ name }}_scales(page, position, piece)], {{ name }}[at]{{ ", " ~ name ~ "[at + 1]" if words == 2 else "" }});
}

fn {{ name }}_decode(x: {{ name | title }}Piece, part: u32) -> Eight {
    // Each code goes to the top of a word, and comes down with its sign.
    {% if own.bits == 8 %}
    let low = vec4(x.y) << vec4(24u, 16u, 8u, 0u);
    let high = vec4(x.z) << vec4(24u, 16u, 8u, 0u);
    {% else %}
    let low = vec4(x.y) << vec4(28u, 24u, 20u, 16u);
    let high = vec4(x.y) << vec4(12u, 8u, 4u, 0u);
    {% endif %}
    let down = vec4({{ 32 - own.bits }}u);
    let codes = Eight(vec4<f32>(bitcast<vec4<i32>>(low) >> down), vec4<f32>(bitcast<vec4<i32>>(high) >> down));
    return codes * exact_f16_to_f32(x.x >> (16 * part));
}
{% else %}
fn {{ name }}_load(page: u32, position: u32, piece: u32, part: u32) -> {{ name | title }}Piece {
    return {{ name }}[{{ name }}_index(page, position, piece, part)];
}

{% if own.bits == 16 %}
fn {{ name }}_encode(x: Eight) -> vec4<u32> {
    return vec4(pack2x16float(x[0].xy), pack2x16float(x[0].zw), pack2x16float(x[1].xy), pack2x16float(x[1].zw));
}

fn {{ name }}_decode(x: vec4<u32>, part: u32) -> Eight {
    return Eight(vec4(unpack2x16float(x.x), unpack2x16float(x.y)), vec4(unpack2x16float(x.z), unpack2x16float(x.w)));
}
{% else %}
fn {{ name }}_encode(x: Eight) -> Eight { return x; }

fn {{ name }}_decode(x: Eight, part: u32) -> Eight { return x; }
{% endif %}
{% endif %}
{% endfor %}
