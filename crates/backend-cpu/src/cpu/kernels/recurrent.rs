//! The causal convolution and the gated delta net, which carry a recurrent state from token to token.
#![allow(unsafe_code, reason = "tasks write different heads of the same rows")]

use weftline_kernels::{Activation, DeltaNet};

use super::RowMatrix;
use crate::cpu::pool::{DisjointSlice, ThreadPool};
use crate::cpu::simd::math::{activate, dot, load_partial, softplus, store_partial};
use crate::cpu::simd::{Portable, Simd};
use crate::cpu::weights::PackedMatrix;
use crate::host::{Pass, PoolBlocks, SequenceSpan};

/// The number of tokens that use one strip of a state, or one block of a convolution's weights, before the next is read.
const TOKEN_CHUNK: usize = 32;

/// The channels in one task of a convolution, which are whole panels for every instruction set.
const CHANNEL_BLOCK: usize = 1024;

/// The operands of a causal convolution in one pass. The state holds the latest rows of `x`, oldest first.
pub struct Conv<'a> {
    pub x: RowMatrix<'a>,
    /// The weight has a row for each channel, so a packed panel is laid out as `[tap][channel]`.
    pub weight: PackedMatrix<'a>,
    pub bias: Option<&'a [f32]>,
    /// Each token's kernel for each head, in a dynamic convolution, which has no activation.
    pub dynamic_taps: Option<RowMatrix<'a>>,
    pub activation: Activation,
}

impl Conv<'_> {
    pub fn run<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        pass: &Pass,
        state_slots: &mut PoolBlocks,
        out: &mut [f32],
    ) {
        let width = self.x.width;
        let history = self.weight.columns - 1;
        for span in pass.spans {
            let state = pass.state(span, state_slots);
            let in_span = span.rows.start * width..span.rows.end * width;
            let earlier = RowMatrix { values: state, width };
            let x = RowMatrix { values: &self.x.values[in_span.clone()], width };
            let window = |r: usize| {
                let mut window = [&[][..]; weftline_kernels::MAX_TAPS as usize];
                for tap in 0..=history {
                    window[tap] =
                        if r + tap < history { earlier.row(r + tap) } else { x.row(r + tap - history) };
                }
                window
            };
            let out = &mut out[in_span];
            let parts = DisjointSlice::new(out);
            let blocks = width.div_ceil(CHANNEL_BLOCK);
            pool.run(span.rows.len().div_ceil(TOKEN_CHUNK) * blocks, &|task, _| {
                let first_row = task / blocks * TOKEN_CHUNK;
                let channel = task % blocks * CHANNEL_BLOCK;
                for r in first_row..span.rows.len().min(first_row + TOKEN_CHUNK) {
                    // SAFETY: one task has these channels of this row.
                    let out = unsafe { parts.part(r * width + channel, CHANNEL_BLOCK.min(width - channel)) };
                    vectorized!(s, self.convolve(s, &window(r)[..=history], channel, out));
                }
            });
            if let Some(kernels) = self.dynamic_taps {
                pool.rows(out, width, |r, out| {
                    let kernels = kernels.row(span.rows.start + r);
                    vectorized!(s, add_dynamic_taps(&window(r)[..=history], kernels, out));
                });
            }
            let new_floats = state.len().min(x.values.len());
            state.copy_within(new_floats.., 0);
            state[history * width - new_floats..].copy_from_slice(&x.values[x.values.len() - new_floats..]);
        }
    }

    /// Computes one token's results for the channels from `first_channel` on. `window` has the input row of each tap.
    #[inline(always)]
    fn convolve<S: Simd>(&self, s: S, window: &[&[f32]], first_channel: usize, out: &mut [f32]) {
        for (out, channel) in out.chunks_mut(S::LANES).zip((first_channel..).step_by(S::LANES)) {
            let weights: &[f32] = bytemuck::cast_slice(self.weight.panel(channel / S::PANEL));
            let mut sum = match self.bias {
                Some(bias) => load_partial(s, &bias[channel..]),
                None => s.splat(0.0),
            };
            for (x, weights) in window.iter().zip(weights.chunks_exact(S::PANEL)) {
                sum = s.mul_add(s.load(&weights[channel % S::PANEL..]), load_partial(s, &x[channel..]), sum);
            }
            store_partial(s, out, sum);
        }
        for out in out.chunks_mut(S::LANES) {
            store_partial(s, out, activate(s, self.activation, load_partial(s, out)));
        }
    }
}

/// Adds to `out` the convolution of `window` with one token's `kernels`, one for each head.
#[inline(always)]
fn add_dynamic_taps(window: &[&[f32]], kernels: &[f32], out: &mut [f32]) {
    let head_size = out.len() / (kernels.len() / window.len());
    for (head, (out, kernel)) in out.chunks_mut(head_size).zip(kernels.chunks(window.len())).enumerate() {
        for (x, tap) in window.iter().rev().zip(kernel) {
            out.iter_mut().zip(&x[head * head_size..]).for_each(|(out, x)| *out += tap * x);
        }
    }
}

/// The operands of a gated delta net in one pass.
///
/// A head's state is divided into *strips* of a panel's width of value dimensions, each laid out as `[key
/// dimension][value dimension]`. Strips are independent of each other, so one strip stays in the L1 cache for many
/// tokens.
pub struct GatedDelta<'a> {
    pub op: &'a DeltaNet,
    pub qkv: RowMatrix<'a>,
    pub alpha: RowMatrix<'a>,
    pub beta: RowMatrix<'a>,
    pub decay: &'a [f32],
    pub alpha_bias: &'a [f32],
}

/// The update that one token makes to the state of one head.
#[derive(Clone, Copy, Default)]
struct DeltaUpdate<'a> {
    q: &'a [f32],
    k: &'a [f32],
    v: &'a [f32],
    /// The factor that normalizes `q`, times the scale of the output.
    q_scale: f32,
    /// The factor that normalizes `k`.
    k_scale: f32,
    /// `q · k`, before normalization.
    q_dot_k: f32,
    decay: f32,
    beta: f32,
}

impl GatedDelta<'_> {
    pub fn run<S: Simd>(
        &self,
        s: S,
        pool: &mut ThreadPool,
        pass: &Pass,
        state_slots: &mut PoolBlocks,
        out: &mut [f32],
    ) {
        let size = self.op.head_size as usize;
        let out = DisjointSlice::new(out);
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

    fn head<S: Simd>(
        &self,
        s: S,
        span: &SequenceSpan,
        head: usize,
        state: &mut [f32],
        out: &DisjointSlice<f32>,
    ) {
        let size = self.op.head_size as usize;
        let heads = self.alpha.width;
        vectorized!(s, {
            let mut updates = [DeltaUpdate::default(); TOKEN_CHUNK];
            for first in span.rows.clone().step_by(TOKEN_CHUNK) {
                let rows = first..span.rows.end.min(first + TOKEN_CHUNK);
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
    fn update<S: Simd>(&self, s: S, row: usize, head: usize) -> DeltaUpdate<'_> {
        let size = self.op.head_size as usize;
        let key_heads = self.op.key_heads as usize;
        let eps = self.op.eps;
        let part = |index: usize| &self.qkv.row(row)[index * size..][..size];
        let q = part(self.op.key_head(head));
        let k = part(key_heads + self.op.key_head(head));
        let v = part(2 * key_heads + head);
        let alpha = self.alpha.row(row)[head] + self.alpha_bias[head];
        DeltaUpdate {
            q,
            k,
            v,
            q_scale: 1.0 / ((dot(s, q, q) + eps) * size as f32).sqrt(),
            k_scale: 1.0 / (dot(s, k, k) + eps).sqrt(),
            q_dot_k: dot(s, q, k),
            decay: (self.decay[head] * softplus(alpha)).exp(),
            beta: 1.0 / (1.0 + (-self.beta.row(row)[head]).exp()),
        }
    }
}

impl DeltaUpdate<'_> {
    /// Updates the strip that begins at value dimension `column`, and writes the token's output for the strip. One
    /// read of the strip gives both `Sᵀk` and `Sᵀq`, because the new `Sᵀq` follows from the old one.
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, strip: &mut [f32], column: usize, out: &mut [f32]) {
        // The sums are indexed as `[half][even or odd line]`. Eight independent chains of additions hide their
        // latency.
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
            let decayed = s.mul(s.add(by_q[half][0], by_q[half][1]), decay);
            let read = s.mul_add(change[half], s.splat(self.q_dot_k), decayed);
            s.store(&mut out[half * S::LANES..], s.mul(read, s.splat(self.q_scale)));
        }
        let strip_floats = strip.len();
        for (line, &k) in strip.chunks_exact_mut(S::PANEL).zip(self.k) {
            // The next strip follows this one in memory.
            for offset in (0..S::PANEL).step_by(16) {
                s.prefetch(line.as_ptr().wrapping_add(strip_floats + offset).cast());
            }
            for half in 0..2 {
                let state = &mut line[half * S::LANES..];
                s.store(state, s.mul_add(s.load(state), decay, s.mul(change[half], s.splat(k))));
            }
        }
    }
}
