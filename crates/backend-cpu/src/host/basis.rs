//! The tables of a basis cache. A row of one is a token's keys, then its values.

use half::f16;
use half::slice::HalfFloatSliceExt;

use super::{Pass, Units};

/// `Op::BasisIndex`. The state is the count of tokens, then the tokens.
pub fn index(pass: &Pass, state_slots: &mut Units, out: &mut [f32]) {
    out.fill(0.0);
    for span in pass.spans {
        let (count, tokens) = pass.state(span, state_slots).split_at_mut(1);
        for row in span.rows.clone() {
            let token = pass.tokens[row] as f32;
            let used = tokens.len().min(count[0] as usize);
            let place = tokens[..used].iter().position(|&known| known == token).unwrap_or(used);
            let takes = place == used && used < tokens.len();
            if takes {
                tokens[place] = token;
                count[0] = used as f32 + 1.0;
            }
            out[2 * row..][..2].copy_from_slice(&[place as f32, takes.into()]);
        }
    }
}

/// Turns one row's keys and values into their difference from its basis, which it stores first if it took one.
/// `index` is the row's from [`index`].
pub fn subtract(table: &mut [f16], index: &[f32], entry: &mut [f32]) {
    let Some(basis) = table.chunks_exact_mut(entry.len()).nth(index[0] as usize) else { return };
    if index[1] != 0.0 {
        basis.convert_from_f32_slice(entry);
    }
    entry.iter_mut().zip(basis).for_each(|(value, basis)| *value -= basis.to_f32());
}
