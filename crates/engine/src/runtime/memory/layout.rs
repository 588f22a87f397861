//! The pools that a program needs, and how much of a device's memory each may take.

use weftline_kernels::{Capacity, PAGE_TOKENS, Pool, Program, Rows};

use crate::{Error, MemoryEstimate, Result};

/// About how many of a plan's widest values are alive at once.
const LIVE_VALUES: u64 = 6;

/// What one pool holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub pool: Pool,
    pub unit_bytes: u64,
    pub window: Option<u32>,
}

impl Shape {
    /// Whether it keeps every position, so that a sequence can be cut back to any length.
    pub fn is_global(&self) -> bool {
        self.pool != Pool::Slots && self.window.is_none()
    }
}

#[derive(Debug)]
pub(crate) struct Layout {
    /// Each cache group in order, then the slots if the program has recurrent state.
    pub(super) shapes: Vec<Shape>,
    weights: u64,
    working: u64,
    /// The most positions that one step adds to a sequence.
    stride: u32,
}

impl Layout {
    pub fn new(program: &Program, capacity: Capacity) -> Self {
        let shape = |pool, window| Shape { pool, unit_bytes: program.unit_bytes(pool), window };
        let groups = program.groups().map(|(id, group)| shape(Pool::Pages(id), group.window));
        let slots = (program.states().len() > 0).then(|| shape(Pool::Slots, None));
        let widest = |rows: Rows| {
            let values =
                program.plans().flat_map(|(_, plan)| plan.ops().map(move |(value, _)| (plan, value)));
            let widths = values.filter(|(plan, v)| plan.rows(*v) == rows).map(|(plan, v)| plan.width(v));
            4 * u64::from(widths.max().unwrap_or(0))
        };
        let activations = LIVE_VALUES * widest(Rows::Tokens) * u64::from(capacity.rows);
        // The logits, and the copy that is read back.
        let logits = 2 * widest(Rows::Selected) * u64::from(capacity.selected);
        Self {
            shapes: groups.chain(slots).collect(),
            weights: program.weights().map(|(_, weight)| weight.bytes()).sum(),
            working: activations + logits,
            stride: capacity.rows.max(capacity.repeats),
        }
    }

    pub fn estimate(&self, context: u32) -> MemoryEstimate {
        let page: u64 = self.shapes.iter().filter(|shape| shape.is_global()).map(|s| s.unit_bytes).sum();
        let (sequence, per_token) = (self.sequence_bytes(context), page / u64::from(PAGE_TOKENS));
        MemoryEstimate { weights: self.weights, working: self.working, sequence, per_token, context }
    }

    /// The context to run with: `wanted` if it fits, or else as much of the model's `own` as does.
    pub fn fit(
        &self,
        wanted: Option<u32>,
        own: u32,
        free: Option<u64>,
        limit: impl Fn(Pool) -> u32,
    ) -> Result<u32> {
        let (context, room) = (wanted.unwrap_or(own), self.room(free));
        let longest = |room: u64| {
            let (mut fits, mut fails) = (0, context + 1);
            while fails - fits > 1 {
                let middle = fits.midpoint(fails);
                let within_limits =
                    self.shapes.iter().all(|shape| self.units(shape, middle) <= limit(shape.pool));
                let side =
                    if within_limits && self.sequence_bytes(middle) <= room { &mut fits } else { &mut fails };
                *side = middle;
            }
            fits
        };
        // A context that nobody asked for leaves a quarter for checkpoints and other sequences.
        match (wanted, longest(room), longest(room / 4 * 3)) {
            (Some(_), fits, _) if fits == context => Ok(context),
            (Some(_), fits, _) | (None, fits @ 0, _) => Err(Error::ContextTooLarge { context, fits }),
            (None, fits, 0) | (None, _, fits) => Ok(fits),
        }
    }

    /// The size that each pool may reach. Pools never shrink, so each is promised its part of one full
    /// context, and they share the rest equally.
    pub fn ceilings(&self, context: u32, free: Option<u64>, limit: impl Fn(Pool) -> u32) -> Vec<u32> {
        let spare = self.room(free).saturating_sub(self.sequence_bytes(context));
        let ceiling = |shape: &Shape| {
            let extra = spare / self.shapes.len() as u64 / shape.unit_bytes.max(1);
            extra.saturating_add(self.units(shape, context).into()).min(limit(shape.pool).into()) as u32
        };
        self.shapes.iter().map(ceiling).collect()
    }

    fn room(&self, free: Option<u64>) -> u64 {
        free.map_or(u64::MAX, |free| free.saturating_sub(self.weights + self.working))
    }

    fn sequence_bytes(&self, length: u32) -> u64 {
        self.shapes.iter().map(|shape| shape.unit_bytes * u64::from(self.units(shape, length))).sum()
    }

    /// The most units that a sequence holds on its way to `length`.
    fn units(&self, shape: &Shape, length: u32) -> u32 {
        let pages = length.div_ceil(PAGE_TOKENS);
        match (shape.pool, shape.window) {
            (Pool::Slots, _) => 1,
            (_, None) => pages,
            // A window and a step need not begin on a page's edge.
            (_, Some(window)) => pages.min((window + self.stride).div_ceil(PAGE_TOKENS) + 1),
        }
    }
}
