//! Reference counts for the pages or slots of one pool.

/// Who holds a reference. What only the cache holds can be taken back at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Sequence,
    Cache,
}

#[derive(Debug, Default)]
pub(super) struct Allocator {
    /// For each unit, its references by [`Holder`].
    references: Vec<[u32; 2]>,
    free: Vec<u32>,
    /// By [`Holder`], how many units it has a reference to.
    held: [u32; 2],
}

impl Allocator {
    pub fn size(&self) -> u32 {
        self.references.len() as u32
    }

    pub fn free(&self) -> u32 {
        self.free.len() as u32
    }

    pub fn held_by(&self, holder: Holder) -> u32 {
        self.held[holder as usize]
    }

    pub fn is_shared(&self, unit: u32) -> bool {
        self.references[unit as usize].iter().sum::<u32>() > 1
    }

    pub fn grow(&mut self, size: u32) {
        self.free.extend((self.size()..size).rev());
        self.references.resize(size as usize, [0; 2]);
    }

    /// Gives a sequence a unit of its own. The caller has made sure that one is free.
    pub fn allocate(&mut self) -> u32 {
        let unit = self.free.pop().expect("room is made before a step is built");
        self.retain(unit, Holder::Sequence);
        unit
    }

    pub fn retain(&mut self, unit: u32, holder: Holder) {
        let count = &mut self.references[unit as usize][holder as usize];
        self.held[holder as usize] += u32::from(*count == 0);
        *count += 1;
    }

    pub fn release(&mut self, unit: u32, holder: Holder) {
        let counts = &mut self.references[unit as usize];
        counts[holder as usize] -= 1;
        self.held[holder as usize] -= u32::from(counts[holder as usize] == 0);
        if *counts == [0; 2] {
            self.free.push(unit);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_unit_is_free_once_its_last_holder_lets_go() {
        let mut pool = Allocator::default();
        pool.grow(2);
        let unit = pool.allocate();
        assert!(!pool.is_shared(unit));
        pool.retain(unit, Holder::Cache);
        pool.retain(unit, Holder::Cache);
        assert!(pool.is_shared(unit));

        pool.release(unit, Holder::Sequence);
        pool.release(unit, Holder::Cache);
        assert_eq!((pool.free(), pool.held_by(Holder::Sequence), pool.held_by(Holder::Cache)), (1, 0, 1));
        pool.release(unit, Holder::Cache);
        assert_eq!((pool.free(), pool.held_by(Holder::Cache)), (2, 0));
    }

    #[test]
    fn growing_hands_out_every_unit_once() {
        let mut pool = Allocator::default();
        pool.grow(2);
        let mut units = vec![pool.allocate()];
        pool.grow(5);
        units.extend((0..4).map(|_| pool.allocate()));
        units.sort_unstable();
        assert_eq!((units, pool.free()), (vec![0, 1, 2, 3, 4], 0));
    }
}
