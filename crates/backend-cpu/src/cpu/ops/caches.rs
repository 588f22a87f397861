//! The ops that use more than one cache or table.

use weftline_kernels::{Attention, Basis, BasisAttention, KvCacheId, Result, Value};

use super::{Scope, Workspaces};
use crate::cpu::kernels::at_least;
use crate::cpu::kernels::attention::Layer;
use crate::cpu::kernels::cache::basis::Rebuild;
use crate::cpu::kernels::cache::{self, Source};
use crate::cpu::pool::Pool;
use crate::cpu::simd::Simd;
use crate::host::{Memory, PAGE, basis};

impl<S: Simd> Scope<'_, S> {
    fn source<'m>(&'m self, id: KvCacheId, memory: &'m Memory) -> Source<'m> {
        Source { pass: self.pass, memory, id, cache: self.program[id], basis: None }
    }

    pub(super) fn layer<'m>(&'m self, op: &Attention, memory: &'m Memory) -> Layer<'m> {
        Layer {
            causal: op.causal,
            sinks: op.policy.sinks.map(|sinks| (sinks.count as usize, self.table(sinks.queries))),
            older: op.policy.older.map(|older| self.source(older, memory)),
            ..Layer::new(self.table(op.queries), self.source(op.cache, memory), op.scale, op.policy.window)
        }
    }

    pub(super) fn cache_age(
        &self,
        (from, to): (KvCacheId, KvCacheId),
        lag: usize,
        pool: &mut Pool,
        workspaces: &mut Workspaces,
        memory: &mut Memory,
    ) -> Result<()> {
        let source = self.source(from, memory);
        let width = 2 * self.program[from].width() as usize;
        let entries = at_least(&mut workspaces.entries, self.pass.tokens.len() * width)?;
        for span in self.pass.spans {
            pool.rows(&mut entries[span.rows.start * width..span.rows.end * width], width, |row, entry| {
                if let Some(position) = (span.position + row).checked_sub(lag) {
                    cache::read(source.cache, source.page(span, position), position % PAGE, entry);
                }
            });
        }
        self.write_entries(to, lag, entries, pool, memory);
        Ok(())
    }

    pub(super) fn basis_write(
        &self,
        [keys, values, index]: [Value; 3],
        basis: Basis,
        pool: &mut Pool,
        workspaces: &mut Workspaces,
        memory: &mut Memory,
    ) -> Result<()> {
        let pass = self.pass;
        let cache = self.program[basis.cache];
        let width = cache.width() as usize;
        let entries = at_least(&mut workspaces.entries, pass.tokens.len() * 2 * width)?;
        for (span, row, _) in pass.live_rows() {
            let entry = &mut entries[row * 2 * width..][..2 * width];
            entry[..width].copy_from_slice(self.row(keys, row));
            entry[width..].copy_from_slice(self.row(values, row));
            basis::subtract(
                memory.state(basis.table).get_mut(pass.state_slot(span)),
                self.row(index, row),
                entry,
            );
        }
        self.write_entries(basis.cache, 0, entries, pool, memory);
        cache::basis::write_rows(pass, cache, &mut memory.cache(basis.cache), self.table(index));
        Ok(())
    }

    pub(super) fn basis_attention(
        &self,
        op: &BasisAttention,
        pool: &mut Pool,
        workspaces: &mut Workspaces,
        memory: &Memory,
        out: &mut [f32],
    ) -> Result<()> {
        let mut rebuild = Rebuild { table: op.basis.table, rotation: None };
        if let Some(rotation) = op.rotation {
            let turns = workspaces.key_turns.entry(rotation.frequencies).or_default();
            for span in self.pass.spans {
                let positions = span.seen_by(span.rows.start, op.window, false);
                turns.cover(self.weights.vector(rotation.frequencies), positions)?;
            }
            rebuild.rotation = Some((rotation, turns));
        }
        let source = Source { basis: Some(rebuild), ..self.source(op.basis.cache, memory) };
        workspaces.attention.attend(
            self.s,
            pool,
            &Layer::new(self.table(op.queries), source, op.scale, op.window),
            out,
        )
    }

    /// Stores the rows of `entries` that are at position `first` or later.
    fn write_entries(
        &self,
        id: KvCacheId,
        first: usize,
        entries: &[f32],
        pool: &mut Pool,
        memory: &mut Memory,
    ) {
        let cache = self.program[id];
        let width = self.program[id].width() as usize;
        let entry = |row: usize| entries[row * 2 * width..][..2 * width].split_at(width);
        cache::write(self.s, pool, self.pass, cache, &mut memory.cache(id), first, &entry);
    }
}
