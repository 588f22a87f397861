//! The block allocator: reference counts and a free list for one pool.

/// Who holds a reference to a block. A block that only the prefix cache holds can be evicted at any time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    Sequence,
    PrefixCache,
}

#[derive(Debug, Default)]
pub(super) struct Allocator {
    /// For each block, how many references each kind of [`Holder`] has.
    references: Vec<[u32; 2]>,
    free: Vec<u32>,
    /// For each kind of [`Holder`], how many blocks it has a reference to.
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

    pub fn is_shared(&self, block: u32) -> bool {
        self.references[block as usize].iter().sum::<u32>() > 1
    }

    pub fn grow(&mut self, size: u32) {
        self.free.extend((self.size()..size).rev());
        self.references.resize(size as usize, [0; 2]);
    }

    /// Gives a sequence a block of its own. The caller has made sure that one is free.
    pub fn allocate(&mut self) -> u32 {
        let block = self.free.pop().expect("room is made before a step is built");
        self.retain(block, Holder::Sequence);
        block
    }

    pub fn retain(&mut self, block: u32, holder: Holder) {
        let count = &mut self.references[block as usize][holder as usize];
        self.held[holder as usize] += u32::from(*count == 0);
        *count += 1;
    }

    pub fn release(&mut self, block: u32, holder: Holder) {
        let counts = &mut self.references[block as usize];
        counts[holder as usize] -= 1;
        self.held[holder as usize] -= u32::from(counts[holder as usize] == 0);
        if *counts == [0; 2] {
            self.free.push(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_block_is_free_once_its_last_holder_lets_go() {
        let mut pool = Allocator::default();
        pool.grow(2);
        let block = pool.allocate();
        assert!(!pool.is_shared(block));
        pool.retain(block, Holder::PrefixCache);
        pool.retain(block, Holder::PrefixCache);
        assert!(pool.is_shared(block));

        pool.release(block, Holder::Sequence);
        pool.release(block, Holder::PrefixCache);
        assert_eq!(
            (pool.free(), pool.held_by(Holder::Sequence), pool.held_by(Holder::PrefixCache)),
            (1, 0, 1)
        );
        pool.release(block, Holder::PrefixCache);
        assert_eq!((pool.free(), pool.held_by(Holder::PrefixCache)), (2, 0));
    }

    #[test]
    fn growing_hands_out_every_block_once() {
        let mut pool = Allocator::default();
        pool.grow(2);
        let mut blocks = vec![pool.allocate()];
        pool.grow(5);
        blocks.extend((0..4).map(|_| pool.allocate()));
        blocks.sort_unstable();
        assert_eq!((blocks, pool.free()), (vec![0, 1, 2, 3, 4], 0));
    }
}
