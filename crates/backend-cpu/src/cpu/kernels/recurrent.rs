//! The convolution and the delta net, which carry a state from row to row.
#![allow(unsafe_code, reason = "tasks write different heads of the same rows")]

use weftline_kernels::{Activation, DeltaNet};

use super::Table;
use crate::cpu::pool::{Disjoint, Pool};
use crate::cpu::simd::math::{activate, dot, load_some, store_some};
use crate::cpu::simd::{Portable, Simd};
use crate::cpu::weights::Matrix;
use crate::host::{Pass, Span, Units};

/// A convolution in one pass. Its state is the latest rows, oldest first.
pub struct Conv<'a> {
    pub x: Table<'a>,
    /// A row for each channel, so that a panel is `[tap][channel]`.
    pub weight: Matrix<'a>,
    pub activation: Activation,
}

impl Conv<'_> {
    pub fn run<S: Simd>(&self, s: S, pool: &mut Pool, pass: &Pass, state_slots: &mut Units, out: &mut [f32]) {
        let width = self.x.width;
        let kept = self.weight.columns - 1;
        for span in pass.spans {
            let state = pass.state(span, state_slots);
            let own = span.rows.start * width..span.rows.end * width;
            let earlier = Table { values: state, width };
            let x = Table { values: &self.x.values[own.clone()], width };
            pool.rows(&mut out[own], width, |r, out| {
                let mut window = [&[][..]; weftline_kernels::MAX_TAPS as usize];
                for tap in 0..=kept {
                    window[tap] = if r + tap < kept { earlier.row(r + tap) } else { x.row(r + tap - kept) };
                }
                vectorized!(s, self.row(s, &window[..=kept], out));
            });
            let fresh = state.len().min(x.values.len());
            state.copy_within(fresh.., 0);
            state[kept * width - fresh..].copy_from_slice(&x.values[x.values.len() - fresh..]);
        }
    }

    #[inline(always)]
    fn row<S: Simd>(&self, s: S, window: &[&[f32]], out: &mut [f32]) {
        for (index, out) in out.chunks_mut(S::LANES).enumerate() {
            let weights: &[f32] = bytemuck::cast_slice(self.weight.panel(index / 2));
            let mut sum = s.splat(0.0);
            for (x, weights) in window.iter().zip(weights.chunks_exact(S::PANEL)) {
                sum = s.mul_add(
                    s.load(&weights[index % 2 * S::LANES..]),
                    load_some(s, &x[index * S::LANES..]),
                    sum,
                );
            }
            store_some(s, out, activate(s, self.activation, sum));
        }
    }
}

/// A delta net in one pass.
///
/// A head's state is cut into strips of a panel's width of value dimensions, each `[key dimension][value
/// dimension]`. Strips do not affect one another, so each stays in the first-level cache for many rows.
pub struct Delta<'a> {
    pub op: &'a DeltaNet,
    pub qkv: Table<'a>,
    pub alpha: Table<'a>,
    pub beta: Table<'a>,
    pub decay: &'a [f32],
    pub alpha_bias: &'a [f32],
}

/// The rows that pass over one strip before the next.
const ROWS: usize = 32;

/// What one row does to one head.
#[derive(Clone, Copy, Default)]
struct Update<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    /// What normalises `q`, with the output's scale, and what normalises `k`.
    q_scale: f32,
    k_scale: f32,
    /// `q · k`, before normalising.
    overlap: f32,
    decay: f32,
    beta: f32,
}

impl Delta<'_> {
    pub fn run<S: Simd>(&self, s: S, pool: &mut Pool, pass: &Pass, state_slots: &mut Units, out: &mut [f32]) {
        let size = self.op.head_size as usize;
        let out = Disjoint::new(out);
        for span in pass.spans {
            pool.chunks(pass.state(span, state_slots), size * size, |head, state, _| {
                // Every head size is a multiple of the portable panel.
                match size % S::PANEL {
                    0 => self.head(s, span, head, state, &out),
                    _ => self.head(Portable, span, head, state, &out),
                }
            });
        }
    }

    fn head<S: Simd>(&self, s: S, span: &Span, head: usize, state: &mut [f32], out: &Disjoint<f32>) {
        let size = self.op.head_size as usize;
        let heads = self.alpha.width;
        vectorized!(s, {
            let mut updates = [Update::default(); ROWS];
            for first in span.rows.clone().step_by(ROWS) {
                let rows = first..span.rows.end.min(first + ROWS);
                for (update, row) in updates.iter_mut().zip(rows.clone()) {
                    *update = self.update(s, row, head);
                }
                for (strip, column) in state.chunks_mut(size * S::PANEL).zip((0..).step_by(S::PANEL)) {
                    for (update, row) in updates.iter().zip(rows.clone()) {
                        // SAFETY: one task has this head, and these columns are the head's.
                        let out = unsafe { out.part((row * heads + head) * size + column, S::PANEL) };
                        update.apply(s, strip, column, out);
                    }
                }
            }
        });
    }

    #[inline(always)]
    fn update<S: Simd>(&self, s: S, row: usize, head: usize) -> Update<'_> {
        let size = self.op.head_size as usize;
        let key_heads = self.op.key_heads as usize;
        let eps = self.op.eps;
        let part = |index: usize| &self.qkv.row(row)[index * size..][..size];
        let q = part(head % key_heads);
        let k = part(key_heads + head % key_heads);
        let v = part(2 * key_heads + head);
        let alpha = self.alpha.row(row)[head] + self.alpha_bias[head];
        let softplus = alpha.max(0.0) + (-alpha.abs()).exp().ln_1p();
        Update {
            q,
            k,
            v,
            q_scale: 1.0 / ((dot(s, q, q) + eps) * size as f32).sqrt(),
            k_scale: 1.0 / (dot(s, k, k) + eps).sqrt(),
            overlap: dot(s, q, k),
            decay: (self.decay[head] * softplus).exp(),
            beta: 1.0 / (1.0 + (-self.beta.row(row)[head]).exp()),
        }
    }
}

impl Update<'_> {
    /// Reads the strip once for both `Sᵀk` and `Sᵀq`, since the new `Sᵀq` follows from the old.
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, strip: &mut [f32], column: usize, out: &mut [f32]) {
        // `[half][even or odd line]`: eight chains of additions hide their latency.
        let mut by_k = [[s.splat(0.0); 2]; 2];
        let mut by_q = [[s.splat(0.0); 2]; 2];
        let pairs = self.k.as_chunks::<2>().0.iter().zip(self.q.as_chunks::<2>().0);
        for (lines, (k, q)) in strip.chunks_exact(2 * S::PANEL).zip(pairs) {
            for (line, half) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
                let state = s.load(&lines[line * S::PANEL + half * S::LANES..]);
                by_k[half][line] = s.mul_add(state, s.splat(k[line]), by_k[half][line]);
                by_q[half][line] = s.mul_add(state, s.splat(q[line]), by_q[half][line]);
            }
        }
        let decay = s.splat(self.decay);
        let mut change = [s.splat(0.0); 2];
        for half in 0..2 {
            let recalled = s.mul(s.add(by_k[half][0], by_k[half][1]), s.splat(self.decay * self.k_scale));
            let error = s.sub(s.load(&self.v[column + half * S::LANES..]), recalled);
            change[half] = s.mul(error, s.splat(self.beta * self.k_scale));
            let faded = s.mul(s.add(by_q[half][0], by_q[half][1]), decay);
            let read = s.mul_add(change[half], s.splat(self.overlap), faded);
            s.store(&mut out[half * S::LANES..], s.mul(read, s.splat(self.q_scale)));
        }
        for (line, &k) in strip.chunks_exact_mut(S::PANEL).zip(self.k) {
            for half in 0..2 {
                let state = &mut line[half * S::LANES..];
                s.store(state, s.mul_add(s.load(state), decay, s.mul(change[half], s.splat(k))));
            }
        }
    }
}
