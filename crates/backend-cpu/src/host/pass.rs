//! A pass over a batch, as kernels see it.

use std::ops::Range;

use weftline_kernels::{BufferId, KvCacheGroupId, Outputs, PlanId, Precision, Program, Rows, Sequence};

use super::{Memory, PAGE, Units};

/// One pass over a batch, with every slot's token and position looked up.
pub struct Pass<'a> {
    pub plan: PlanId,
    pub outputs: Outputs,
    pub precision: Precision,
    pub sequences: &'a [Sequence],
    /// The token of each row.
    pub tokens: &'a [u32],
    /// The position of each row.
    pub positions: &'a [u32],
    /// The rows that `Op::Select` keeps.
    pub selected: &'a [usize],
    /// The sequences that have not finished. Only these touch caches and states.
    pub spans: &'a [Span],
    /// How many passes of the step came before it.
    pub repeat: usize,
}

/// The rows of one sequence in a pass.
#[derive(Clone, Debug)]
pub struct Span {
    /// Its index in the step.
    pub sequence: usize,
    pub rows: Range<usize>,
    /// The position of its first row.
    pub position: usize,
}

impl Span {
    /// The position of one of its rows.
    pub fn position_of(&self, row: usize) -> usize {
        self.position + row - self.rows.start
    }

    /// The positions that one of its rows attends to, but for sinks and an older cache.
    pub fn seen_by(&self, row: usize, window: Option<u32>, causal: bool) -> Range<usize> {
        let next = self.position_of(row) + 1;
        let start = window.map_or(0, |window| next.saturating_sub(window as usize));
        start..if causal { next } else { self.position + self.rows.len() }
    }
}

impl Pass<'_> {
    /// How many rows a value of this kind has.
    pub fn count(&self, rows: Rows) -> usize {
        match rows {
            Rows::Tokens => self.tokens.len(),
            Rows::Selected => self.selected.len(),
        }
    }

    /// The page that holds `position` of a sequence.
    pub fn page(&self, span: &Span, group: KvCacheGroupId, position: usize) -> usize {
        self.sequences[span.sequence].block_tables[group.index()][position / PAGE] as usize
    }

    /// The span, row and position of each row that may write.
    pub fn live_rows(&self) -> impl Iterator<Item = (&Span, usize, usize)> {
        self.spans
            .iter()
            .flat_map(|span| span.rows.clone().map(move |row| (span, row, span.position_of(row))))
    }

    /// The state slot of a sequence.
    pub fn state_slot(&self, span: &Span) -> usize {
        self.sequences[span.sequence].state_slot as usize
    }

    /// `Op::Load`.
    pub fn load(&self, program: &Program, memory: &Memory, buffer: BufferId, out: &mut [f32]) {
        let width = program[buffer].width as usize;
        let stored = memory.buffers[buffer.index()].view();
        let mut own = 0;
        for sequence in self.sequences {
            let first = sequence.buffer_row.map_or(own, |row| row as usize + self.repeat);
            let rows = sequence.input.tokens() as usize;
            for (out, row) in out[own * width..].chunks_mut(width).zip(first..first + rows) {
                match stored.chunks(width).nth(row) {
                    Some(stored) => out.copy_from_slice(stored),
                    None => out.fill(0.0),
                }
            }
            own += rows;
        }
    }

    /// A sequence's recurrent state before this pass.
    pub fn state<'s>(&self, span: &Span, state_slots: &'s mut Units) -> &'s mut [f32] {
        let state = state_slots.get_mut(self.state_slot(span));
        if span.position == 0 {
            state.fill(0.0);
        }
        state
    }
}
