use crate::{KvCacheGroupId, PAGE_TOKENS};

/// Caches that share a page table: page `n` of the group is page `n` of each of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvCacheGroup {
    /// A row at position `p` reads nothing before `p + 1 - window`, so older pages can be reused.
    pub window: Option<u32>,
    /// Whether a sequence's first page is read even after the window has passed it. Pushing an attention
    /// with [`Sinks`](crate::Sinks) sets it.
    pub keeps_first_page: bool,
}

/// The keys and values of one layer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KvCache {
    /// Whose page table it follows.
    pub group: KvCacheGroupId,
    /// The number of key heads, and of value heads.
    pub heads: u32,
    /// The width of a head: a multiple of 8.
    pub head_size: u32,
    /// How it is stored.
    pub encoding: CacheEncoding,
}

impl KvCache {
    /// The width of one position's keys, and of its values.
    pub fn width(&self) -> u32 {
        self.heads * self.head_size
    }

    /// How many values share a scale when it is quantized: `gcd(head_size, 32)`, so 8, 16 or 32.
    pub fn block(&self) -> u32 {
        1 << self.head_size.trailing_zeros().min(5)
    }

    /// The size of one page of keys and one of values. Each backend chooses the layout within it.
    pub fn page_bytes(&self) -> u64 {
        let values = 2 * u64::from(self.width());
        let scales = 2 * values / u64::from(self.block());
        let position = match self.encoding {
            CacheEncoding::F32 => 4 * values,
            CacheEncoding::F16 => 2 * values,
            CacheEncoding::Q8_0 => values + scales,
            CacheEncoding::Q4_0 => values / 2 + scales,
            CacheEncoding::Basis => values / 2 + scales + 4,
        };
        u64::from(PAGE_TOKENS) * position
    }
}

/// How a cache stores its numbers.
///
/// A quantized cache cuts each head into [blocks](KvCache::block), and a value reads as `code * scale`. A block's
/// scale is clamped to ±65504 and rounded to f16. Its codes are `value / scale` with that rounded scale, rounded
/// to the nearest integer, ties to even, and clamped to their range. With a scale of zero they are 0.
/// A block with a value that is not finite reads as NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CacheEncoding {
    /// Exactly.
    F32,
    /// Rounded to half precision.
    F16,
    /// Codes from -127 to 127. The scale is the block's largest magnitude over 127.
    Q8_0,
    /// Codes from -8 to 7. The scale is `-extreme / 8`, where `extreme` is the block's maximum if that exceeds
    /// minus its minimum, and otherwise its minimum.
    Q4_0,
    /// A row of a [`Basis`](crate::Basis) table, and the difference from it as in `Q4_0`. Only the basis ops
    /// take it.
    Basis,
}

impl CacheEncoding {
    /// Whether it is `Q8_0` or `Q4_0`.
    pub fn is_quantized(self) -> bool {
        matches!(self, Self::Q8_0 | Self::Q4_0)
    }
}
