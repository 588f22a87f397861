//! Gives each value that a plan's kernels make a place in the arena.

use weftline_kernels::{Capacity, Outputs, Plan, Program, Rows};

use super::fusion::{Kernel, fuse};

/// What a plan runs for some outputs.
#[derive(Debug)]
pub struct Schedule {
    pub kernels: Vec<Kernel>,
    /// For each value that a kernel makes, its slot in the arena.
    pub slots: Vec<usize>,
}

impl Schedule {
    /// `sizes` are the floats in each slot of the arena, which all schedules share and add to.
    pub fn new(
        program: &Program,
        plan: &Plan,
        outputs: Outputs,
        capacity: Capacity,
        sizes: &mut Vec<u64>,
    ) -> Self {
        let kernels = fuse(program, plan, outputs);
        let mut last_use = vec![0; plan.ops().len()];
        for (index, kernel) in kernels.iter().enumerate() {
            kernel.outputs().chain(kernel.inputs(plan)).for_each(|value| last_use[value.index()] = index);
        }
        plan.results(outputs).for_each(|value| last_use[value.index()] = kernels.len());

        let most = capacity.rows_for(program, plan);
        // For each slot, the first kernel that may write to it.
        let mut free_from = vec![0; sizes.len()];
        let mut slots = vec![0; plan.ops().len()];
        for (index, kernel) in kernels.iter().enumerate() {
            for value in kernel.outputs() {
                let rows = if plan.rows(value) == Rows::Tokens { most } else { most.min(capacity.selected) };
                let size = u64::from(rows) * u64::from(plan.width(value));
                let free = (0..sizes.len()).find(|&slot| sizes[slot] == size && free_from[slot] <= index);
                let slot = free.unwrap_or_else(|| {
                    sizes.push(size);
                    free_from.push(0);
                    sizes.len() - 1
                });
                (slots[value.index()], free_from[slot]) = (slot, last_use[value.index()] + 1);
            }
        }
        Self { kernels, slots }
    }
}
