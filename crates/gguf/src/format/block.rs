/// What the fields of a quantized format's [`Block`] can hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Coding {
    /// The width of a code: 2, 3, 4, 5, 6 or 8 bits.
    pub bits: u32,
    /// The code that stands for zero: a code's level is `code - zero`, unless there is a table.
    pub zero: u8,
    /// The level of each 4-bit code, in formats whose levels are not evenly spaced.
    pub table: Option<&'static [i8; 16]>,
    /// How many neighbouring weights share a group scale and group minimum: 16 or 32.
    /// In formats with groups of 16 and a minimum, both fit in four bits.
    pub group: usize,
    /// Whether [`Block::min`] can be other than zero.
    pub has_min: bool,
    /// Whether [`Block::scale`] is a power of two. If not, it and the minimum are exact in f16.
    pub power_of_two: bool,
}

impl Coding {
    pub(super) const fn centred(bits: u32) -> Self {
        Self { bits, zero: 1 << (bits - 1), table: None, group: 32, has_min: false, power_of_two: false }
    }

    pub(super) const fn with_min(bits: u32) -> Self {
        Self { zero: 0, has_min: true, ..Self::centred(bits) }
    }

    pub(super) const fn table(levels: &'static [i8; 16]) -> Self {
        Self { zero: 0, table: Some(levels), ..Self::centred(4) }
    }

    pub(super) const fn groups_of_16(self) -> Self {
        Self { group: 16, ..self }
    }

    pub(super) const fn power_of_two(self) -> Self {
        Self { power_of_two: true, ..self }
    }

    /// The integer that `code` stands for.
    #[inline]
    pub const fn level(self, code: u8) -> i8 {
        match self.table {
            Some(levels) => levels[code as usize % 16],
            None => code.wrapping_sub(self.zero) as i8,
        }
    }
}

/// One quantized block with its bits pulled apart, and its weights in their natural order.
///
/// Blocks of 32 weights use the first 32 codes, and their group scales and minimums are all 1.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Block {
    /// Multiplies every group scale.
    pub scale: f32,
    /// Multiplies every group minimum.
    pub min: f32,
    /// One for each 16 weights, so a group of 32 has it twice.
    pub group_scales: [i8; 16],
    /// One for each 16 weights, likewise.
    pub group_mins: [u8; 16],
    /// One for each weight, below `2^bits`.
    pub codes: [u8; 256],
}

impl Block {
    pub(super) fn new() -> Self {
        Self { scale: 0.0, min: 0.0, group_scales: [1; 16], group_mins: [1; 16], codes: [0; 256] }
    }

    /// The value of the weight at `index`. This formula defines every quantized format.
    #[inline]
    pub fn weight(&self, coding: Coding, index: usize) -> f32 {
        let scale = self.scale * f32::from(self.group_scales[index / 16]);
        let min = self.min * f32::from(self.group_mins[index / 16]);
        scale * f32::from(coding.level(self.codes[index])) - min
    }
}
