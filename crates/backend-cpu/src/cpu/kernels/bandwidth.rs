//! How fast threads can read memory, which bounds how fast they can decode.

use std::hint::black_box;

use web_time::Instant;
use weftline_kernels::Result;

use crate::cpu::isa::WithSimd;
use crate::cpu::pool::Pool;
use crate::cpu::simd::Simd;
use crate::cpu::simd::math::reduce;
use crate::host::{Buffer, system};

/// Measures it with this many threads, in GB/s.
pub struct Bandwidth(pub usize);

impl WithSimd for Bandwidth {
    type Output = Result<f64>;

    fn call<S: Simd>(self, s: S) -> Result<f64> {
        const BYTES: u64 = 512 << 20;
        system::ensure_free(BYTES, "measuring bandwidth")?;
        let mut pool = Pool::new(self.0)?;
        let mut buffer = Buffer::in_huge_pages(BYTES, "measuring bandwidth")?;
        pool.chunks(buffer.view_mut(), 1 << 20, |_, bytes, _| bytes.fill(1_u8));
        let pass = |_| {
            let start = Instant::now();
            pool.chunks(buffer.view_mut(), 1 << 20, |_, bytes, _| _ = black_box(scan(s, bytes)));
            BYTES as f64 / 1e9 / start.elapsed().as_secs_f64()
        };
        Ok((0..5).map(pass).fold(0.0, f64::max))
    }
}

/// Reads all of `bytes` as the products read weights, and returns something that depends on them.
fn scan<S: Simd>(s: S, bytes: &[u8]) -> f32 {
    vectorized!(s, {
        let mut seen = s.splat_int(0);
        for line in bytes.as_chunks::<64>().0 {
            s.prefetch(line.as_ptr().wrapping_add(super::AHEAD));
            for vector in line.chunks_exact(4 * S::LANES) {
                seen = s.or(seen, s.load_quads(vector));
            }
        }
        reduce(s, s.convert(seen), |a, b| a + b)
    })
}
