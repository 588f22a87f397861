//! The pools that a program needs, and how much of a device's memory each may take.

use weftline_kernels::{Capacity, Op, PAGE_TOKENS, Plan, Pool, Program, Rows};

use crate::{Error, MemoryEstimate, Result};

/// About how many of a plan's widest values are alive at once.
const LIVE_VALUES: u64 = 6;

/// What one pool holds.
#[derive(Clone, Copy, Debug)]
pub(super) struct Shape {
    pub pool: Pool,
    pub unit_bytes: u64,
    pub window: Option<u32>,
    /// Whether a sequence keeps its first page after the window has passed it.
    pub keeps_first: bool,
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
    /// That of a small draft model, which shares the device.
    draft: Option<Box<Layout>>,
}

impl Layout {
    pub fn new(program: &Program, capacity: Capacity) -> Self {
        let shape = |pool, window, keeps_first| Shape {
            pool,
            unit_bytes: program.unit_bytes(pool),
            window,
            keeps_first,
        };
        let groups =
            program.groups().map(|(id, group)| shape(Pool::Pages(id), group.window, group.keeps_first_page));
        let slots = (program.states().len() > 0).then(|| shape(Pool::Slots, None, false));
        let working = program.plans().map(|(_, plan)| {
            let widest = |rows: Rows| {
                let widths =
                    plan.ops().filter(|&(value, _)| plan.rows(value) == rows).map(|(v, _)| plan.width(v));
                4 * u64::from(widths.max().unwrap_or(0))
            };
            let activations =
                LIVE_VALUES * widest(Rows::Tokens) * u64::from(most_rows(program, plan, capacity));
            // The logits, and the copy that is read back.
            activations + 2 * widest(Rows::Selected) * u64::from(capacity.selected)
        });
        let buffers =
            program.buffers().map(|(_, b)| 4 * u64::from(b.width) * u64::from(b.rows.min(capacity.rows)));
        Self {
            shapes: groups.chain(slots).collect(),
            weights: program.weights().map(|(_, weight)| weight.bytes()).sum(),
            working: working.max().unwrap_or(0) + buffers.sum::<u64>(),
            stride: capacity.rows.max(capacity.repeats),
            draft: None,
        }
    }

    /// Sets memory aside for a small draft model.
    pub fn beside(self, draft: Option<Self>) -> Self {
        let Some(draft) = draft else { return self };
        let (weights, working) = (self.weights + draft.weights, self.working + draft.working);
        Self { weights, working, draft: Some(Box::new(draft)), ..self }
    }

    pub fn estimate(&self, context: u32) -> MemoryEstimate {
        let shapes = self.shapes.iter().chain(self.draft.iter().flat_map(|draft| &draft.shapes));
        let page: u64 = shapes.filter(|shape| shape.is_global()).map(|shape| shape.unit_bytes).sum();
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
        let own = self.shapes.iter().map(|shape| shape.unit_bytes * u64::from(self.units(shape, length)));
        // A draft model's cache may hold twice its sequence.
        own.sum::<u64>() + self.draft.as_ref().map_or(0, |draft| 2 * draft.sequence_bytes(length))
    }

    /// The most units that a sequence holds on its way to `length`.
    fn units(&self, shape: &Shape, length: u32) -> u32 {
        let pages = length.div_ceil(PAGE_TOKENS);
        match (shape.pool, shape.window) {
            (Pool::Slots, _) => 1,
            (_, None) => pages,
            // A window and a step need not begin on a page's edge.
            (_, Some(window)) => {
                pages.min((window + self.stride).div_ceil(PAGE_TOKENS) + 1 + u32::from(shape.keeps_first))
            }
        }
    }
}

/// The most rows in a step of `plan`.
fn most_rows(program: &Program, plan: &Plan, capacity: Capacity) -> u32 {
    let buffers = plan.ops().filter_map(|(_, op)| match *op {
        Op::Store { buffer, .. } | Op::Load { buffer } => Some(program[buffer].rows),
        _ => None,
    });
    buffers.fold(capacity.rows, u32::min)
}
