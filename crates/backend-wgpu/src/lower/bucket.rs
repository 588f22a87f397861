use weftline_kernels::{Outputs, Phase, PlanId, Precision, Program, Rows, Step};

use crate::samplers::{adjusts, new_samplers};

/// All that the dispatches of a step depend on. Sizes are rounded up, so that a few recordings serve every
/// step; the exact ones are in the step's tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Bucket {
    pub plan: PlanId,
    pub phase: Phase,
    pub precision: Precision,
    pub outputs: Outputs,
    pub vocabulary: u32,
    pub rows: u32,
    pub selected: u32,
    pub sequences: u32,
    /// The length of the longest sequence.
    pub depth: u32,
    /// Whether every sequence has one row.
    pub decodes: bool,
    /// Whether every row is selected.
    pub selects_all: bool,
    /// Whether any sequence verifies drafts.
    pub verifies: bool,
    /// Whether any sequence starts a sampler with penalties or biases.
    pub adjusts: bool,
}

impl Bucket {
    /// The tallest tile of any kernel. Every tile's height divides it.
    const TILE_ROWS: u32 = 128;

    /// The bucket of a step of `program`, which was compiled with the precision `compiled`.
    pub fn of(program: &Program, compiled: Precision, step: &Step, depth: u32) -> Self {
        let (plan, rows, sequences) = (&program[step.plan], step.rows(), step.sequences.len() as u32);
        Self {
            plan: step.plan,
            phase: step.phase,
            precision: step.precision(compiled),
            outputs: step.outputs(),
            vocabulary: plan.logits().map_or(0, |logits| plan.width(logits)),
            rows: Self::round_rows(rows),
            selected: Self::round_rows(step.selected()),
            sequences: sequences.next_power_of_two(),
            depth: depth.max(256).next_power_of_two(),
            decodes: rows == sequences,
            selects_all: rows == step.selected(),
            verifies: step.sequences.iter().any(|sequence| sequence.verify),
            adjusts: new_samplers(step).any(|(_, sampler, _)| adjusts(sampler)),
        }
    }

    /// A power of two, or a whole number of the tallest tiles.
    pub fn round_rows(rows: u32) -> u32 {
        rows.next_power_of_two().min(rows.max(1).next_multiple_of(Self::TILE_ROWS))
    }

    pub fn count(&self, rows: Rows) -> u32 {
        match rows {
            Rows::Tokens => self.rows,
            Rows::Selected => self.selected,
        }
    }

    /// The length of the table of draws.
    pub fn draws(&self) -> u32 {
        if self.verifies { self.selected } else { self.sequences }
    }

    /// The length of the table of rows: whole workgroups of `begin`.
    pub fn padded_rows(&self) -> u32 {
        self.rows.next_multiple_of(64)
    }

    /// The most tiles of `tile_rows` that the sequences can be cut into.
    pub fn tiles(&self, tile_rows: u32) -> u32 {
        (self.rows.div_ceil(tile_rows) + self.sequences - 1).min(self.rows)
    }
}
