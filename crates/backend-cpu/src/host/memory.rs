//! The bytes that outlive a step: cache pages, state slots and buffers.

use bytemuck::Pod;
use weftline_kernels::{Capacity, Pool, Program, Result, Transfer};

use super::Buffer;

/// The pages of one cache, or the slots of one state. Growing adds a slab, so nothing is ever moved.
#[derive(Debug)]
pub struct Units {
    pool: Pool,
    unit_bytes: usize,
    slabs: Vec<Buffer>,
    /// The slab of each unit, and its index there.
    places: Vec<(u32, u32)>,
}

impl Units {
    fn new(pool: Pool, unit_bytes: u64) -> Self {
        Self { pool, unit_bytes: unit_bytes as usize, slabs: Vec::new(), places: Vec::new() }
    }

    fn place(&self, unit: usize) -> (usize, std::ops::Range<usize>) {
        let (slab, index) = self.places[unit];
        let start = index as usize * self.unit_bytes;
        (slab as usize, start..start + self.unit_bytes)
    }

    pub fn get<T: Pod>(&self, unit: usize) -> &[T] {
        let (slab, bytes) = self.place(unit);
        bytemuck::cast_slice(&self.slabs[slab].view::<u8>()[bytes])
    }

    pub fn get_mut<T: Pod>(&mut self, unit: usize) -> &mut [T] {
        let (slab, bytes) = self.place(unit);
        bytemuck::cast_slice_mut(&mut self.slabs[slab].view_mut::<u8>()[bytes])
    }

    fn copy(&mut self, from: usize, to: usize) {
        let ((from_slab, from), (to_slab, to)) = (self.place(from), self.place(to));
        match self.slabs.get_disjoint_mut([from_slab, to_slab]) {
            Ok([source, target]) => target.view_mut::<u8>()[to].copy_from_slice(&source.view()[from]),
            Err(_) => self.slabs[from_slab].view_mut::<u8>().copy_within(from, to.start),
        }
    }
}

/// Indexed by `CacheId`, `StateId` and `BufferId`. Each executor chooses the layout inside a unit.
#[derive(Debug)]
pub struct Memory {
    pub caches: Vec<Units>,
    pub states: Vec<Units>,
    pub buffers: Vec<Buffer>,
}

impl Memory {
    pub fn new(program: &Program, capacity: Capacity) -> Result<Self> {
        let buffer = |width: u32| Buffer::new(4 * u64::from(width) * u64::from(capacity.rows), "a buffer");
        Ok(Self {
            caches: program.caches().map(|(_, c)| Units::new(Pool::Pages(c.group), c.page_bytes())).collect(),
            states: program.states().map(|(_, &size)| Units::new(Pool::Slots, 4 * u64::from(size))).collect(),
            buffers: program.buffers().map(|(_, &width)| buffer(width)).collect::<Result<_>>()?,
        })
    }

    fn members(&mut self, pool: Pool) -> impl Iterator<Item = &mut Units> {
        self.caches.iter_mut().chain(&mut self.states).filter(move |units| units.pool == pool)
    }

    /// Adds `count` units to every member of `pool`, or to none.
    pub fn grow(&mut self, pool: Pool, count: u32, what: &str) -> Result<()> {
        let allocate = |units: &mut Units| Buffer::new(units.unit_bytes as u64 * u64::from(count), what);
        let slabs: Vec<_> = self.members(pool).map(allocate).collect::<Result<_>>()?;
        for (units, slab) in self.members(pool).zip(slabs) {
            let number = units.slabs.len() as u32;
            units.places.extend((0..count).map(|index| (number, index)));
            units.slabs.push(slab);
        }
        Ok(())
    }

    pub fn copy(&mut self, copy: Transfer) {
        self.members(copy.pool).for_each(|units| units.copy(copy.from as usize, copy.to as usize));
    }

    pub fn bytes(&self) -> u64 {
        let slabs = self.caches.iter().chain(&self.states).flat_map(|units| &units.slabs);
        slabs.chain(&self.buffers).map(Buffer::bytes).sum()
    }
}
