//! The ops that use caches and recurrent states. Rows of finished lanes come out as zeros.

use half::f16;
use half::slice::HalfFloatSliceExt;
use weftline_kernels::{Activation, Attention, CacheEncoding, CacheId, DeltaNet, Value, WeightId};

use super::Scope;
use super::rowwise::{activate, dot, softmax};
use crate::host::{Memory, PAGE, Span, Units};

impl Scope<'_> {
    /// A page is `[token][keys, then values]`.
    pub fn cache_write(&self, keys: Value, values: Value, id: CacheId, memory: &mut Memory) {
        let (cache, pages) = (self.interpreter.program[id], &mut memory.cache(id));
        for span in self.pass.spans {
            for (row, position) in span.rows.clone().zip(span.position..) {
                let entry = [self.row(keys, row), self.row(values, row)].concat();
                let (page, start) =
                    (self.pass.page(span, cache.group, position), position % PAGE * entry.len());
                let place = start..start + entry.len();
                match cache.encoding {
                    CacheEncoding::F32 => pages.get_mut(page)[place].copy_from_slice(&entry),
                    CacheEncoding::F16 => pages.get_mut::<f16>(page)[place].convert_from_f32_slice(&entry),
                }
            }
        }
    }

    /// The keys and then the values of one position.
    fn cache_read(&self, id: CacheId, span: &Span, position: usize, pages: &Units) -> Vec<f32> {
        let cache = self.interpreter.program[id];
        let (page, length) = (self.pass.page(span, cache.group, position), 2 * cache.heads * cache.head_size);
        let start = position % PAGE * length as usize;
        let place = start..start + length as usize;
        match cache.encoding {
            CacheEncoding::F32 => pages.get(page)[place].to_vec(),
            CacheEncoding::F16 => pages.get::<f16>(page)[place].to_f32_vec(),
        }
    }

    pub fn attention(&self, attention: &Attention, pages: &Units) -> Vec<f32> {
        let (cache, width) = (self.interpreter.program[attention.cache], self.width(attention.queries));
        let (heads, size) = (cache.heads as usize, cache.head_size as usize);
        let mut out = vec![0.0; self.pass.tokens.len() * width];
        for span in self.pass.spans {
            let oldest = span.seen_by(span.rows.start, attention).start;
            let read = |position| self.cache_read(attention.cache, span, position, pages);
            let entries: Vec<_> = (oldest..span.position + span.rows.len()).map(read).collect();
            for row in span.rows.clone() {
                let seen = span.seen_by(row, attention);
                let seen = &entries[seen.start - oldest..seen.end - oldest];
                for (head, query) in self.row(attention.queries, row).chunks(size).enumerate() {
                    let key = head / (width / size / heads) * size;
                    let score =
                        |entry: &Vec<f32>| f64::from(attention.scale) * dot(query, &entry[key..][..size]);
                    let mut sums = vec![0.0; size];
                    for (share, entry) in
                        softmax(&seen.iter().map(score).collect::<Vec<_>>()).iter().zip(seen)
                    {
                        let values = &entry[heads * size + key..];
                        sums.iter_mut()
                            .zip(values)
                            .for_each(|(sum, &value)| *sum += share * f64::from(value));
                    }
                    (0..size).for_each(|i| out[row * width + head * size + i] = sums[i] as f32);
                }
            }
        }
        out
    }

    /// The state is the latest rows, oldest first.
    pub fn conv(&self, x: Value, weight: WeightId, activation: Activation, slots: &mut Units) -> Vec<f32> {
        let (width, taps) = (self.width(x), self.interpreter.program[weight].columns as usize);
        let mut out = vec![0.0; self.pass.tokens.len() * width];
        for span in self.pass.spans {
            let state = self.pass.state(span, slots);
            for row in span.rows.clone() {
                let window = [state, self.row(x, row)].concat();
                for (channel, weights) in self.floats(weight).chunks(taps).enumerate() {
                    let term =
                        |tap: usize| f64::from(weights[tap]) * f64::from(window[tap * width + channel]);
                    out[row * width + channel] = activate(activation, (0..taps).map(term).sum()) as f32;
                }
                state.copy_from_slice(&window[width..]);
            }
        }
        out
    }

    /// The state is `[head][value index][key index]`.
    pub fn delta_net(&self, net: &DeltaNet, slots: &mut Units) -> Vec<f32> {
        let (heads, key_heads, size) =
            (self.width(net.alpha), net.key_heads as usize, net.head_size as usize);
        let unit = |x: &[f32]| -> Vec<f32> {
            let length = (dot(x, x) + f64::from(net.eps)).sqrt();
            x.iter().map(|&x| (f64::from(x) / length) as f32).collect()
        };
        let softplus = |x: f64| x.max(0.0) + (-x.abs()).exp().ln_1p();
        let mut out = vec![0.0; self.pass.tokens.len() * heads * size];
        for span in self.pass.spans {
            for (head, state) in self.pass.state(span, slots).chunks_mut(size * size).enumerate() {
                for row in span.rows.clone() {
                    let part = |index: usize| &self.row(net.qkv, row)[index * size..][..size];
                    let (q, k) = (unit(part(head % key_heads)), unit(part(key_heads + head % key_heads)));
                    let v = part(2 * key_heads + head);
                    let alpha = f64::from(self.row(net.alpha, row)[head] + self.floats(net.alpha_bias)[head]);
                    let decay = (f64::from(self.floats(net.decay)[head]) * softplus(alpha)).exp();
                    let beta = activate(Activation::Sigmoid, self.row(net.beta, row)[head].into());
                    for (i, column) in state.chunks_mut(size).enumerate() {
                        let change = beta * (f64::from(v[i]) - decay * dot(column, &k));
                        for (s, &k) in column.iter_mut().zip(&k) {
                            *s = (f64::from(*s) * decay + f64::from(k) * change) as f32;
                        }
                        out[(row * heads + head) * size + i] =
                            (dot(column, &q) / (size as f64).sqrt()) as f32;
                    }
                }
            }
        }
        out
    }
}
