//! Steps of both precisions on one runner.

use weftline_kernels::{Format, Precision};

use crate::test_round::{Outcome, TestRound, require};
use crate::tolerance::Tolerance;

/// An exact step stays exact between fast steps of the same shape, whether they share a submission or not.
pub fn exact_steps(test: &mut TestRound) -> Outcome {
    let mut model = test.model();
    let x = model.input_near_grid(256)?;
    let y = model.linear(x, test.cycle(&[Format::Q8_0, Format::Q4_K]), 64, false)?;
    model.read(y)?;
    let mut harness = test.start(&model, Precision::Fast, Tolerance::MATMUL)?;

    let [one, _, _, many] = test.row_counts();
    for rows in [one, many] {
        let fast = harness.random_step(rows, 0);
        let mut exact = fast.clone();
        exact.exact = true;
        let steps = [fast.clone(), exact, fast];

        let mut alone = Vec::new();
        for step in steps.chunks(1) {
            harness.reset_tolerance();
            alone.extend(harness.check(step)?);
        }
        let together = harness.run(&steps)?;
        require!(together == alone, "steps of {rows} rows gave other results in one submission than alone");
    }
    Ok(())
}
