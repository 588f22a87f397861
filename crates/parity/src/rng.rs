//! The random numbers for weights and inputs.

/// A fast generator that gives the same numbers on every platform (SplitMix64). Proptest chooses only the shapes,
/// as a value tree for each of millions of weights would be too slow.
pub struct Rng(u64);

impl Rng {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn fork(&mut self) -> Self {
        Self(self.bits())
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let x = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ x >> 31
    }

    pub fn below(&mut self, bound: u32) -> u32 {
        (self.bits() % u64::from(bound)) as u32
    }

    pub fn between(&mut self, low: f32, high: f32) -> f32 {
        low + (high - low) * (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    pub fn sign(&mut self) -> f32 {
        if self.bits() & 1 == 0 { 1.0 } else { -1.0 }
    }

    /// A roughly normal number, with mean 0 and standard deviation 1.
    pub fn normal(&mut self) -> f32 {
        self.between(-1.0, 1.0) + self.between(-1.0, 1.0) + self.between(-1.0, 1.0)
    }

    /// The numbers below `count`, in random order.
    pub fn shuffled(&mut self, count: u32) -> Vec<u32> {
        let mut order: Vec<_> = (0..count).collect();
        for last in 1..count {
            order.swap(last as usize, self.below(last + 1) as usize);
        }
        order
    }

    /// Returns activations for a matmul, up to `top` in magnitude. Each block of 32 has its own int8 grid, and each
    /// value is far from the midpoints of that grid, so every correct quantizer gives the same integer.
    pub fn near_grid(&mut self, width: u32, top: f32) -> Vec<f32> {
        let mut row = vec![0.0; width as usize];
        for (index, run) in row.chunks_mut(32).enumerate() {
            // A block of zeros has no scale to divide by, which a quantizer must handle.
            if index > 0 && self.below(16) == 0 {
                continue;
            }
            let step = top / 127.0 * if index == 0 { 1.0 } else { self.between(0.25, 1.0) };
            run.fill_with(|| step * (self.below(253) as f32 - 126.0 + self.between(-0.4, 0.4)));
            run[self.below(run.len() as u32) as usize] = 127.0 * step * self.sign();
        }
        row
    }
}
