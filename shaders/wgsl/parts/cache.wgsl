// The layout of a key/value cache. A piece is eight values of one head at one position. For each head in
// turn, a page holds the keys by piece and then position, so that a thread for each position reads
// neighbouring pieces, and then the values by position and then piece.

const HEAD_SIZE = {{ head_size }}u;
const PIECES = HEAD_SIZE / 8;
const CACHE_HEADS = {{ cache_heads }}u;

alias Eight = mat2x4<f32>;
alias Piece = {{ "vec4<u32>" if encoding == "f16" else "Eight" }};

{{ bound.cache }}: array<Piece>;
{{ bound.rows }}: array<Row>;
{{ bound.tables }}: array<u32>;

// Where `head` begins in the page that holds `position`.
fn find_page(table: u32, position: u32, head: u32) -> u32 {
    let page = tables[table + position / PAGE * {{ groups }} + {{ group }}];
    return (page * CACHE_HEADS + head) * 2 * PIECES * PAGE;
}

fn key_index(page: u32, position: u32, piece: u32) -> u32 {
    return page + piece * PAGE + position % PAGE;
}

fn value_index(page: u32, position: u32, piece: u32) -> u32 {
    return page + (PAGE + position % PAGE) * PIECES + piece;
}

{% if encoding == "f16" %}
fn encode(x: Eight) -> Piece {
    return vec4(pack2x16float(x[0].xy), pack2x16float(x[0].zw), pack2x16float(x[1].xy), pack2x16float(x[1].zw));
}

fn decode(x: Piece) -> Eight {
    return Eight(vec4(unpack2x16float(x.x), unpack2x16float(x.y)), vec4(unpack2x16float(x.z), unpack2x16float(x.w)));
}
{% else %}
fn encode(x: Eight) -> Piece { return x; }

fn decode(x: Piece) -> Eight { return x; }
{% endif %}
