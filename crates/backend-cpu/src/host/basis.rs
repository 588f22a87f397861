//! The tables of the experimental `basis` KV cache, for both CPU backends. A table row is a token's keys, then its
//! values.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Pass, PoolBlocks};

/// Runs `BasisOp::Index`. The op's state holds the number of tokens in the table, and then those tokens.
pub fn index(pass: &Pass, state_slots: &mut PoolBlocks, out: &mut [f32]) {
    out.fill(0.0);
    for span in pass.spans {
        let (count, tokens) = pass.state(span, state_slots).split_at_mut(1);
        for row in span.rows.clone() {
            let token = pass.tokens[row] as f32;
            let used = tokens.len().min(count[0] as usize);
            let table_row = tokens[..used].iter().position(|&known| known == token).unwrap_or(used);
            let takes_row = table_row == used && used < tokens.len();
            if takes_row {
                tokens[table_row] = token;
                count[0] = used as f32 + 1.0;
            }
            out[2 * row..][..2].copy_from_slice(&[table_row as f32, takes_row.into()]);
        }
    }
}

/// Replaces `entry`, which is one token's keys and values, with its difference from the token's table row. If the
/// token has just taken that row, `entry` is stored there first. `index` is the token's row of the result of
/// [`index`].
pub fn subtract(table: &mut [f16], index: &[f32], entry: &mut [f32]) {
    let Some(basis) = table.chunks_exact_mut(entry.len()).nth(index[0] as usize) else { return };
    if index[1] != 0.0 {
        basis.convert_from_f32_slice(entry);
    }
    for (value, basis) in entry.iter_mut().zip(basis) {
        *value -= basis.to_f32();
    }
}
