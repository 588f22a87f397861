//! Measures memory bandwidth, which bounds the speed of decoding.

use std::hint::black_box;

use web_time::Instant;
use weftline_kernels::Result;

use crate::cpu::isa::WithSimd;
use crate::cpu::pool::ThreadPool;
use crate::cpu::simd::Simd;
use crate::cpu::simd::math::reduce;
use crate::host::{Buffer, system};

/// The measurement, whose result is in GB/s.
pub struct Bandwidth {
    pub threads: usize,
}

impl WithSimd for Bandwidth {
    type Output = Result<f64>;

    fn call<S: Simd>(self, s: S) -> Result<f64> {
        const BYTES: u64 = 512 << 20;
        const PASSES: usize = 5;
        system::ensure_free(BYTES, "measuring bandwidth")?;
        let mut pool = ThreadPool::new(self.threads)?;
        let mut buffer = Buffer::in_huge_pages(BYTES, "measuring bandwidth")?;
        pool.chunks(buffer.view_mut(), 1 << 20, |_, bytes, _| bytes.fill(1_u8));
        let mut best: f64 = 0.0;
        for _ in 0..PASSES {
            let start = Instant::now();
            pool.chunks(buffer.view_mut(), 1 << 20, |_, bytes, _| _ = black_box(scan(s, bytes)));
            best = best.max(BYTES as f64 / 1e9 / start.elapsed().as_secs_f64());
        }
        Ok(best)
    }
}

/// Reads all of `bytes` in the way that a matmul reads weights, and returns a number that depends on every byte.
fn scan<S: Simd>(s: S, bytes: &[u8]) -> f32 {
    vectorized!(s, {
        let mut seen = s.splat_int(0);
        for line in bytes.as_chunks::<64>().0 {
            s.prefetch(line.as_ptr().wrapping_add(super::PREFETCH_DISTANCE));
            for vector in line.chunks_exact(4 * S::LANES) {
                seen = s.or(seen, s.load_quads(vector));
            }
        }
        reduce(s, s.convert(seen), |a, b| a + b)
    })
}
