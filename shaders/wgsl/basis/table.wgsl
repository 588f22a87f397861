{# Declares the buffer `table`, with `rows` rows for each state slot. The kernel must also use `declare_kv_cache`. #}
{% macro declare_basis_table(rows) %}
// The experimental `basis` KV cache stores each position as a Q4_0 difference from its basis, which is the key and
// value of the first occurrence of the same token. A sequence's bases are the rows of its basis table. A row has a word
// for each value of each head, with the key's f16 and the value's. A page's header names each position's row.

const TABLE_ROWS = {{ rows }}u;

{{ bound.table }}: array<u32>;

// Returns where `head` starts in a row of the table in `state_slot`, or NONE if there is no such row.
fn find_basis(state_slot: u32, table_row: u32, head: u32) -> u32 {
    let start = ((state_slot * TABLE_ROWS + table_row) * KV_HEADS + head) * HEAD_SIZE;
    return select(NONE, start, table_row < TABLE_ROWS);
}

// Returns value `i` of the basis of the key, and of the value. A position without a row has a basis of zeros.
fn read_basis(basis: u32, i: u32) -> vec2<f32> {
    if basis == NONE {
        return vec2<f32>();
    }
    return unpack2x16float(table[basis + i]);
}

// Returns where `cache` holds the table row of `position`.
fn header_index(block_table: u32, position: u32) -> u32 {
    return find_head(block_table, position, 0) - PAGE_TOKENS + position % PAGE_TOKENS;
}
{% endmacro %}
