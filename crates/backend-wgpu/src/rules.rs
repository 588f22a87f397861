//! The choice of kernels: one ordered table. An op takes the first rule that the device can run and that
//! suits its shape. The last rule for each op needs only WebGPU's default limits.

use weftline_kernels::{Error, Precision, Result};

use crate::capabilities::Capabilities;

/// How a product's input is prepared.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    F32,
    F16,
    Int8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    MatVec(Encoding),
    /// The same, with its sums pooled by subgroups.
    MatVecSubgroup(Encoding),
    MatMul(Encoding),
    MatMulCoop,
    AttentionSplit,
    AttentionCoop,
}

/// What is to be computed.
#[derive(Clone, Copy, Debug)]
pub struct Task {
    pub work: Work,
    /// For attention, those of an average sequence.
    pub rows: u32,
    pub precision: Precision,
}

#[derive(Clone, Copy, Debug)]
pub enum Work {
    Product {
        quantized: bool,
        /// If each row chooses its own matrices, the rows that an average one has.
        expert_rows: Option<u32>,
        /// Whether a row of weights has work for every thread of a subgroup.
        fills_subgroup: bool,
    },
    Attention {
        /// Whether the cooperative kernel has tiles for this cache.
        tiles: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub name: &'static str,
    pub kernel: Kernel,
    least_rows: u32,
}

const fn rule(name: &'static str, kernel: Kernel, least_rows: u32) -> Rule {
    Rule { name, kernel, least_rows }
}

const TABLE: &[Rule] = &[
    rule("matmul_coop", Kernel::MatMulCoop, 64),
    rule("matmul_int8", Kernel::MatMul(Encoding::Int8), 64),
    rule("matvec_int8_subgroup", Kernel::MatVecSubgroup(Encoding::Int8), 1),
    rule("matvec_int8", Kernel::MatVec(Encoding::Int8), 1),
    // Float weights have no int8 rule, so tiles pay sooner.
    rule("matmul_coop", Kernel::MatMulCoop, 16),
    rule("matmul_f16", Kernel::MatMul(Encoding::F16), 32),
    rule("matmul", Kernel::MatMul(Encoding::F32), 32),
    rule("matvec_subgroup", Kernel::MatVecSubgroup(Encoding::F32), 1),
    rule("matvec", Kernel::MatVec(Encoding::F32), 1),
    rule("attention_coop", Kernel::AttentionCoop, 32),
    rule("attention_split", Kernel::AttentionSplit, 1),
];

impl Kernel {
    fn runs_on(self, device: &Capabilities) -> bool {
        let has_types = match self.encoding() {
            Encoding::F32 => true,
            Encoding::F16 => device.halves,
            Encoding::Int8 => device.packed_dot,
        };
        match self {
            Self::MatMulCoop | Self::AttentionCoop => device.cooperative.is_some(),
            Self::MatVecSubgroup(_) => has_types && device.subgroup.is_some(),
            _ => has_types,
        }
    }

    fn can_do(self, task: Task) -> bool {
        let rounding_allowed = self.encoding() == Encoding::F32 || task.precision == Precision::Fast;
        rounding_allowed
            && match (self, task.work) {
                (Self::AttentionSplit, Work::Attention { .. }) => true,
                (Self::AttentionCoop, Work::Attention { tiles }) => tiles,
                (Self::AttentionSplit | Self::AttentionCoop, _) | (_, Work::Attention { .. }) => false,
                (_, Work::Product { quantized, expert_rows, fills_subgroup }) => {
                    // With several rows in a tile, a thread has too many sums to pool each on its own.
                    let pools = fills_subgroup && (expert_rows.is_some() || task.rows == 1);
                    (quantized || self.encoding() != Encoding::Int8)
                        && expert_rows.is_none_or(|rows| rows >= self.least_expert_rows())
                        && (pools || !matches!(self, Self::MatVecSubgroup(_)))
                }
            }
    }

    /// With fewer rows for each expert, tiles are too empty to beat a mat-vec for every choice.
    fn least_expert_rows(self) -> u32 {
        match self {
            Self::MatMulCoop => 8,
            Self::MatMul(_) => 16,
            _ => 0,
        }
    }

    pub fn is_matvec(self) -> bool {
        matches!(self, Self::MatVec(_) | Self::MatVecSubgroup(_))
    }

    pub fn encoding(self) -> Encoding {
        match self {
            Self::MatVec(encoding) | Self::MatVecSubgroup(encoding) | Self::MatMul(encoding) => encoding,
            Self::MatMulCoop | Self::AttentionCoop => Encoding::F16,
            Self::AttentionSplit => Encoding::F32,
        }
    }
}

/// The rows of the table that one device can run.
#[derive(Clone, Debug)]
pub struct Rules(Vec<Rule>);

impl Rules {
    pub fn for_device(device: &Capabilities) -> Self {
        Self(TABLE.iter().copied().filter(|rule| rule.kernel.runs_on(device)).collect())
    }

    /// Leaves the rules with subgroup sums to be chosen only by name.
    pub fn put_subgroups_last(&mut self) {
        self.0.sort_by_key(|rule| matches!(rule.kernel, Kernel::MatVecSubgroup(_)));
    }

    pub fn names(&self) -> Vec<&'static str> {
        let mut seen = std::collections::HashSet::new();
        self.0.iter().map(|rule| rule.name).filter(|name| seen.insert(*name)).collect()
    }

    /// Puts the rule called `name` first, for any number of rows.
    pub fn preferring(&self, name: &str) -> Result<Self> {
        let unknown =
            || Error::Unsupported(format!("this device has no rule `{name}`, only {:?}", self.names()));
        let first = self.0.iter().find(|rule| rule.name == name).ok_or_else(unknown)?;
        Ok(Self([Rule { least_rows: 1, ..*first }].into_iter().chain(self.0.iter().copied()).collect()))
    }

    pub fn choose(&self, task: Task) -> Result<Rule> {
        let suits = |rule: &&Rule| task.rows >= rule.least_rows && rule.kernel.can_do(task);
        self.0
            .iter()
            .find(suits)
            .copied()
            .ok_or_else(|| Error::Unsupported(format!("no kernel does {task:?}")))
    }
}
