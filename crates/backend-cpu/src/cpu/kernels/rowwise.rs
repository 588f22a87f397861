//! The ops that map one row to one row. The plain loops are for the compiler to vectorise.

use weftline_kernels::{Activation, Pairing, Rope};

use crate::cpu::simd::Simd;
use crate::cpu::simd::math::{activate, dot, load_some, store_some, tanh};

pub fn norm<S: Simd>(s: S, x: &[f32], weight: Option<&[f32]>, size: usize, eps: f32, out: &mut [f32]) {
    vectorized!(s, {
        for (x, out) in x.chunks(size).zip(out.chunks_mut(size)) {
            scale_run(x, 1.0 / (dot(s, x, x) / size as f32 + eps).sqrt(), weight, out);
        }
    });
}

pub fn scale<S: Simd>(s: S, x: &[f32], factor: f32, weight: Option<&[f32]>, out: &mut [f32]) {
    let size = weight.map_or(x.len(), <[f32]>::len);
    vectorized!(s, {
        for (x, out) in x.chunks(size).zip(out.chunks_mut(size)) {
            scale_run(x, factor, weight, out);
        }
    });
}

#[inline(always)]
fn scale_run(x: &[f32], factor: f32, weight: Option<&[f32]>, out: &mut [f32]) {
    match weight {
        Some(weight) => {
            out.iter_mut().zip(x).zip(weight).for_each(|((out, x), weight)| *out = x * factor * weight)
        }
        None => out.iter_mut().zip(x).for_each(|(out, x)| *out = x * factor),
    }
}

pub fn add<S: Simd>(s: S, a: &[f32], b: &[f32], out: &mut [f32]) {
    vectorized!(s, out.iter_mut().zip(a).zip(b).for_each(|((out, a), b)| *out = a + b));
}

pub fn soft_cap<S: Simd>(s: S, x: &[f32], cap: f32, out: &mut [f32]) {
    vectorized!(s, {
        for (x, out) in x.chunks(S::LANES).zip(out.chunks_mut(S::LANES)) {
            store_some(s, out, s.mul(s.splat(cap), tanh(s, s.div(load_some(s, x), s.splat(cap)))));
        }
    });
}

pub fn gate<S: Simd>(s: S, gate: &[f32], x: &[f32], activation: Activation, out: &mut [f32]) {
    vectorized!(s, {
        for (index, (x, out)) in x.chunks(S::LANES).zip(out.chunks_mut(S::LANES)).enumerate() {
            let gate = if let [one] = *gate { s.splat(one) } else { load_some(s, &gate[index * S::LANES..]) };
            store_some(s, out, s.mul(activate(s, activation, gate), load_some(s, x)));
        }
    });
}

/// The cosine of each pair's angle at `position`, then the sine of each.
pub fn turns(frequencies: &[f32], position: u32, out: &mut [f32]) {
    let (cosines, sines) = out.split_at_mut(frequencies.len());
    for ((frequency, cos), sin) in frequencies.iter().zip(cosines).zip(sines) {
        (*sin, *cos) = (position as f32 * frequency).sin_cos();
    }
}

pub fn rope<S: Simd>(s: S, rope: &Rope, x: &[f32], turns: &[f32], position: u32, out: &mut [f32]) {
    let scale =
        rope.position_scale.map_or(1.0, |by| 1.0 + by.strength * ((position / by.period) as f32).ln_1p());
    let size = rope.head_size as usize;
    let pairs = turns.len() / 2;
    let magnitude = rope.magnitude * scale;
    vectorized!(s, {
        let cos = &turns[..pairs];
        let sin = &turns[pairs..][..pairs];
        let turn = |i: usize, a: f32, b: f32| {
            [(a * cos[i] - b * sin[i]) * magnitude, (a * sin[i] + b * cos[i]) * magnitude]
        };
        for (x, out) in x.chunks(size).zip(out.chunks_mut(size)) {
            let (x, rest) = x.split_at(2 * pairs);
            let (out, out_rest) = out.split_at_mut(2 * pairs);
            match rope.pairing {
                Pairing::Adjacent => {
                    let x = &x.as_chunks::<2>().0[..pairs];
                    let out = &mut out.as_chunks_mut().0[..pairs];
                    (0..pairs).for_each(|i| out[i] = turn(i, x[i][0], x[i][1]));
                }
                Pairing::Halves => {
                    let (a, b) = x.split_at(pairs);
                    let (out_a, out_b) = out.split_at_mut(pairs);
                    (0..pairs).for_each(|i| [out_a[i], out_b[i]] = turn(i, a[i], b[i]));
                }
            }
            scale_run(rest, scale, None, out_rest);
        }
    });
}

pub fn hadamard<S: Simd>(s: S, x: &[f32], size: usize, out: &mut [f32]) {
    let factor = (size as f32).sqrt().recip();
    vectorized!(s, {
        for (x, out) in x.as_chunks::<8>().0.iter().zip(out.as_chunks_mut::<8>().0) {
            *out = x.map(|x| x * factor);
            for half in [1, 2, 4] {
                *out = std::array::from_fn(|i| out[i ^ half] + if i & half == 0 { out[i] } else { -out[i] });
            }
        }
        for half in (0..size.ilog2() - 3).map(|stage| 1 << stage) {
            for pairs in out.as_chunks_mut::<8>().0.chunks_exact_mut(2 * half) {
                let (low, high) = pairs.split_at_mut(half);
                for (a, b) in low.iter_mut().zip(high) {
                    (*a, *b) = (std::array::from_fn(|i| a[i] + b[i]), std::array::from_fn(|i| a[i] - b[i]));
                }
            }
        }
    });
}

pub fn route(logits: &[f32], out: &mut [f32]) {
    let (experts, shares) = out.split_at_mut(out.len() / 2);
    let mut ranked = [0_u16; weftline_kernels::MAX_EXPERTS as usize];
    let ranked = &mut ranked[..logits.len()];
    ranked.iter_mut().zip(0..).for_each(|(expert, index)| *expert = index);
    // Adding zero makes -0.0 and 0.0 a tie.
    let logit = |expert: u16| logits[usize::from(expert)] + 0.0;
    let order = |a: &u16, b: &u16| logit(*b).total_cmp(&logit(*a)).then(a.cmp(b));
    ranked.select_nth_unstable_by(experts.len() - 1, order).0.sort_unstable_by(order);
    for ((expert, share), &chosen) in experts.iter_mut().zip(&mut *shares).zip(&*ranked) {
        *expert = chosen.into();
        *share = (logit(chosen) - logit(ranked[0])).exp();
    }
    let total: f32 = shares.iter().sum();
    shares.iter_mut().for_each(|share| *share /= total);
}

pub fn expert_sum<S: Simd>(s: S, x: &[f32], route: &[f32], scales: Option<&[f32]>, out: &mut [f32]) {
    let (experts, shares) = route.split_at(route.len() / 2);
    out.fill(0.0);
    vectorized!(s, {
        for ((x, &expert), share) in x.chunks(out.len()).zip(experts).zip(shares) {
            let share = share * scales.map_or(1.0, |scales| scales[expert as usize]);
            out.iter_mut().zip(x).for_each(|(out, x)| *out += share * x);
        }
    });
}
