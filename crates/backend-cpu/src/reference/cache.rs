//! Writing and reading caches. A page is a list of *entries*: one position's keys, then its values.
//!
//! A quantized entry is a list of blocks, each a scale and then its codes. A basis entry ends with its table row.

use std::ops::Range;

use half::f16;
use weftline_kernels::{Basis, CacheEncoding, KvCache, KvCacheId, Value};

use super::Scope;
use crate::host::{Memory, PAGE, Span, basis, quantize};

fn encode(cache: KvCache, entry: &[f32]) -> Vec<u8> {
    let block = |values: &[f32]| {
        let mut codes = vec![0; values.len()];
        let mut bytes = quantize::block(cache.encoding, values, &mut codes).to_le_bytes().to_vec();
        match cache.encoding {
            CacheEncoding::Q8_0 => bytes.extend(codes.iter().map(|&code| code as u8)),
            _ => bytes.extend(codes.chunks(2).map(|pair| (pair[0] & 15 | pair[1] << 4) as u8)),
        }
        bytes
    };
    match cache.encoding {
        CacheEncoding::F32 => bytemuck::cast_slice(entry).to_vec(),
        CacheEncoding::F16 => entry.iter().flat_map(|&x| f16::from_f32(x).to_ne_bytes()).collect(),
        _ => entry.chunks(cache.block() as usize).flat_map(block).collect(),
    }
}

fn decode(cache: KvCache, bytes: &[u8]) -> Vec<f32> {
    let blocks = |code_bytes: u32, unpack: fn(i8) -> Vec<i8>| {
        let mut entry = Vec::new();
        for block in bytes.chunks(2 + code_bytes as usize) {
            let scale = f16::from_le_bytes([block[0], block[1]]).to_f32();
            entry.extend(
                block[2..].iter().flat_map(|&byte| unpack(byte as i8)).map(|code| f32::from(code) * scale),
            );
        }
        entry
    };
    match cache.encoding {
        CacheEncoding::F32 => bytemuck::cast_slice(bytes).to_vec(),
        CacheEncoding::F16 => {
            half::slice::HalfFloatSliceExt::to_f32_vec(bytemuck::cast_slice::<_, f16>(bytes))
        }
        CacheEncoding::Q8_0 => blocks(cache.block(), |byte| vec![byte]),
        CacheEncoding::Q4_0 | CacheEncoding::Basis => {
            blocks(cache.block() / 2, |byte| vec![byte << 4 >> 4, byte >> 4])
        }
    }
}

impl Scope<'_> {
    pub fn cache_write(&self, keys: Value, values: Value, id: KvCacheId, memory: &mut Memory) {
        for (span, row, position) in self.pass.live_rows() {
            let entry = [self.row(keys, row), self.row(values, row)].concat();
            self.store(id, span, position, &encode(self.cache(id), &entry), memory);
        }
    }

    pub fn cache_age(&self, from: KvCacheId, to: KvCacheId, lag: usize, memory: &mut Memory) {
        for (span, _, position) in self.pass.live_rows().filter(|&(_, _, position)| position >= lag) {
            let entry = self.entry(from, span, position - lag, memory);
            self.store(to, span, position, &encode(self.cache(to), &entry), memory);
        }
    }

    pub fn basis_write(&self, keys: Value, values: Value, index: Value, basis: Basis, memory: &mut Memory) {
        for (span, row, position) in self.pass.live_rows() {
            let mut entry = [self.row(keys, row), self.row(values, row)].concat();
            let index = self.row(index, row);
            basis::subtract(memory.state(basis.table).get_mut(self.pass.state_slot(span)), index, &mut entry);
            let mut bytes = encode(self.cache(basis.cache), &entry);
            bytes.extend((index[0] as u32).to_ne_bytes());
            self.store(basis.cache, span, position, &bytes, memory);
        }
    }

    pub fn entry(&self, id: KvCacheId, span: &Span, position: usize, memory: &Memory) -> Vec<f32> {
        let (page, place) = self.place(id, span, position);
        decode(self.cache(id), &memory.page(id, page)[place])
    }

    /// Its keys are not yet turned.
    pub fn basis_entry(&self, basis: Basis, span: &Span, position: usize, memory: &Memory) -> Vec<f32> {
        let (page, place) = self.place(basis.cache, span, position);
        let (difference, row) = memory.page(basis.cache, page)[place.clone()].split_at(place.len() - 4);
        let mut entry = decode(self.cache(basis.cache), difference);
        let mut table = memory.state_slot::<f16>(basis.table, self.pass.state_slot(span)).chunks(entry.len());
        let basis = table.nth(bytemuck::pod_read_unaligned::<u32>(row) as usize).unwrap_or_default();
        entry.iter_mut().zip(basis).for_each(|(value, basis)| *value += basis.to_f32());
        entry
    }

    pub fn cache(&self, id: KvCacheId) -> KvCache {
        self.interpreter.program[id]
    }

    fn store(&self, id: KvCacheId, span: &Span, position: usize, bytes: &[u8], memory: &mut Memory) {
        let (page, place) = self.place(id, span, position);
        memory.cache(id).get_mut(page)[place].copy_from_slice(bytes);
    }

    /// The page of a position, and its bytes there.
    fn place(&self, id: KvCacheId, span: &Span, position: usize) -> (usize, Range<usize>) {
        let length = self.cache(id).page_bytes() as usize / PAGE;
        let start = position % PAGE * length;
        (self.pass.page(span, self.cache(id).group, position), start..start + length)
    }
}
