//! Steps of both precisions on one runner.

use weftline_kernels::{Format, Precision};

use crate::tolerance::Tolerance;
use crate::trial::{Outcome, Trial, require};

/// An exact step stays exact between fast steps of the same shape, whether they share a submission or not.
pub fn exact_steps(t: &mut Trial) -> Outcome {
    let mut model = t.model();
    let x = model.input_near_grid(256)?;
    let y = model.linear(x, t.cycle(&[Format::Q8_0, Format::Q4_K]), 64, false)?;
    model.read(y)?;
    let mut pair = t.start(&model, Precision::Fast, Tolerance::PRODUCT)?;

    let [one, _, _, many] = t.row_counts();
    for rows in [one, many] {
        let fast = pair.loose_rows(rows, 0);
        let mut exact = fast.clone();
        exact.exact = true;
        let steps = [fast.clone(), exact, fast];

        let mut alone = Vec::new();
        for step in steps.chunks(1) {
            pair.forget_steps();
            alone.extend(pair.check(step)?);
        }
        let together = pair.run(&steps)?;
        require!(together == alone, "steps of {rows} rows gave other results in one submission than alone");
    }
    Ok(())
}
