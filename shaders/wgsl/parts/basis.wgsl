// A sequence's basis table. A row has a word for each value of each head, with the key's f16 and the value's.
// The word that a page has for each position names its row.

const TABLE_ROWS = {{ table_rows }}u;

{{ bound.table }}: array<u32>;

// Where `head` begins in a row of the table in `state_slot`, or `NONE` if there is no such row.
fn find_basis(state_slot: u32, table_row: u32, head: u32) -> u32 {
    return select(NONE, ((state_slot * TABLE_ROWS + table_row) * CACHE_HEADS + head) * HEAD_SIZE, table_row < TABLE_ROWS);
}

// Value `i` of the key and of the value.
fn read_basis(basis: u32, i: u32) -> vec2<f32> {
    if basis == NONE {
        return vec2<f32>();
    }
    return unpack2x16float(table[basis + i]);
}

fn tag_index(pages: u32, position: u32) -> u32 {
    return cache_page(pages, position, 0) - PAGE + position % PAGE;
}
