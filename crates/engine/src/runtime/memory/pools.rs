//! All pools together, and what one sequence holds in them.

use std::collections::VecDeque;
use std::iter::repeat_n;

use weftline_kernels::{PAGE_TOKENS, Pool, Transfer};

use super::allocator::{Allocator, Holder};
use super::layout::Shape;

/// A page or slot: the index of its pool, and its number there.
pub(super) type Unit = (usize, u32);

/// The pages and slot of one sequence. Holding a `State` means holding a reference to each.
#[derive(Debug)]
pub(crate) struct State {
    /// One for each pool. That of the slots has at most one entry.
    pub(super) tables: Vec<Table>,
    /// Whether this sequence wrote last to its last pages. Others may share their earlier positions,
    /// but only it may add to them.
    appends: bool,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Table {
    /// How many pages before the window have been given up.
    skipped: u32,
    /// The first of those, if its group keeps it.
    first: Option<u32>,
    pub units: VecDeque<u32>,
}

impl State {
    pub(super) fn units(&self) -> impl Iterator<Item = Unit> {
        let tables = self.tables.iter().enumerate();
        tables.flat_map(|(pool, table)| table.first.iter().chain(&table.units).map(move |&unit| (pool, unit)))
    }

    /// The same units, with no references taken yet.
    pub(super) fn duplicate(&self) -> Self {
        Self { tables: self.tables.clone(), appends: false }
    }

    /// Likewise, the pages of its first `length` tokens. Every pool must be global.
    pub(super) fn cut(&self, length: u32) -> Self {
        let mut state = self.duplicate();
        state.tables.iter_mut().for_each(|table| table.units.truncate(length.div_ceil(PAGE_TOKENS) as usize));
        state
    }
}

#[derive(Debug)]
pub(super) struct Pools {
    pub shapes: Vec<Shape>,
    pub allocators: Vec<Allocator>,
}

impl Pools {
    pub fn new(shapes: Vec<Shape>) -> Self {
        Self { allocators: shapes.iter().map(|_| Allocator::default()).collect(), shapes }
    }

    pub fn empty_state(&self) -> State {
        State { tables: vec![Table::default(); self.shapes.len()], appends: false }
    }

    pub fn retain(&mut self, units: impl IntoIterator<Item = Unit>, holder: Holder) {
        units.into_iter().for_each(|(pool, unit)| self.allocators[pool].retain(unit, holder));
    }

    pub fn release(&mut self, units: impl IntoIterator<Item = Unit>, holder: Holder) {
        units.into_iter().for_each(|(pool, unit)| self.allocators[pool].release(unit, holder));
    }

    pub fn bytes(&self, units: impl Fn(&Allocator) -> u32) -> u64 {
        self.shapes.iter().zip(&self.allocators).map(|(s, pool)| s.unit_bytes * u64::from(units(pool))).sum()
    }

    /// The free units of `pool` that `state` needs in order to write positions `from..to`.
    pub fn demand(&self, state: &State, pool: usize, from: u32, to: u32) -> u32 {
        self.missing(state, pool, to) + u32::from(self.must_copy(state, pool, from))
    }

    /// Makes positions `from..to` of `state` its own to write, after `copies`.
    pub fn extend(&mut self, state: &mut State, from: u32, to: u32, copies: &mut Vec<Transfer>) {
        for pool in 0..self.shapes.len() {
            let (must_copy, missing) = (self.must_copy(state, pool, from), self.missing(state, pool, to));
            let (allocator, units) = (&mut self.allocators[pool], &mut state.tables[pool].units);
            if must_copy && let Some(last) = units.back_mut() {
                let shared = std::mem::replace(last, allocator.allocate());
                copies.push(Transfer { pool: self.shapes[pool].pool, from: shared, to: *last });
                allocator.release(shared, Holder::Sequence);
            }
            units.extend((0..missing).map(|_| allocator.allocate()));
        }
        state.appends = true;
    }

    fn missing(&self, state: &State, pool: usize, length: u32) -> u32 {
        let table = &state.tables[pool];
        let needed = if self.shapes[pool].pool == Pool::Slots { 1 } else { length.div_ceil(PAGE_TOKENS) };
        needed.saturating_sub(table.skipped + table.units.len() as u32)
    }

    /// Any write changes all of a slot, but only the rest of a page.
    fn must_copy(&self, state: &State, pool: usize, from: u32) -> bool {
        let overwrites =
            self.shapes[pool].pool == Pool::Slots || !(state.appends || from.is_multiple_of(PAGE_TOKENS));
        overwrites
            && state.tables[pool].units.back().is_some_and(|&unit| self.allocators[pool].is_shared(unit))
    }

    /// Gives up the pages that no row at `position` or later can see.
    pub fn slide(&mut self, state: &mut State, position: u32) {
        for ((table, shape), allocator) in state.tables.iter_mut().zip(&self.shapes).zip(&mut self.allocators)
        {
            let first = first_visible(shape, position);
            let mut unseen = table.units.drain(..first.saturating_sub(table.skipped) as usize);
            if shape.keeps_first && table.skipped == 0 {
                table.first = unseen.next();
            }
            unseen.for_each(|page| allocator.release(page, Holder::Sequence));
            table.skipped = table.skipped.max(first);
        }
    }

    /// The slot of `state` and the pages of its windows at `length`, with no references taken yet.
    pub fn checkpoint(&self, state: &State, length: u32) -> State {
        let part = |(table, shape): (&Table, &Shape)| match shape.window {
            _ if shape.is_global() => Table::default(),
            None => table.clone(),
            Some(_) => {
                let (skipped, end) = (first_visible(shape, length), length.div_ceil(PAGE_TOKENS));
                let pages =
                    table.units.range((skipped - table.skipped) as usize..(end - table.skipped) as usize);
                let first =
                    (shape.keeps_first && skipped > 0).then(|| table.first.unwrap_or_else(|| table.units[0]));
                Table { skipped, first, units: pages.copied().collect() }
            }
        };
        State { tables: state.tables.iter().zip(&self.shapes).map(part).collect(), appends: false }
    }

    /// The page tables and slot of `state`, as a step takes them.
    pub fn indices(&self, state: &State) -> (Vec<Vec<u32>>, u32) {
        let (mut pages, mut slot) = (Vec::new(), 0);
        for (table, shape) in state.tables.iter().zip(&self.shapes) {
            match shape.pool {
                Pool::Slots => slot = table.units[0],
                Pool::Pages(_) => {
                    let passed = repeat_n(table.first.unwrap_or(0), table.skipped as usize);
                    pages.push(passed.chain(table.units.iter().copied()).collect());
                }
            }
        }
        (pages, slot)
    }
}

/// The first page that a row at `position` sees.
fn first_visible(shape: &Shape, position: u32) -> u32 {
    shape.window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
}
