//! The choice of kernels: one ordered table. An op takes the first rule that the device can run and that
//! suits its shape. The last rule for each op needs only WebGPU's default limits.

use weftline_kernels::{Error, Result};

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
    MatMul(Encoding),
    MatMulCoop,
    AttentionSplit,
    AttentionCoop,
}

/// What is to be computed.
#[derive(Clone, Copy, Debug)]
pub enum Task {
    Product {
        rows: u32,
        /// Whether the weights and the precision allow int8 inputs.
        may_round: bool,
        /// Whether each row chooses its own matrices.
        experts: bool,
    },
    Attention {
        /// On average, for each sequence.
        rows: u32,
        /// Whether the cooperative kernel has tiles for this head size.
        tiles: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub name: &'static str,
    pub kernel: Kernel,
    /// The numbers of rows that it is best for.
    rows: (u32, u32),
}

const fn rule(name: &'static str, kernel: Kernel, rows: (u32, u32)) -> Rule {
    Rule { name, kernel, rows }
}

const ANY: u32 = u32::MAX;

const TABLE: &[Rule] = &[
    rule("matmul_coop", Kernel::MatMulCoop, (16, ANY)),
    rule("matmul_int8", Kernel::MatMul(Encoding::Int8), (64, ANY)),
    rule("matvec_int8", Kernel::MatVec(Encoding::Int8), (1, ANY)),
    rule("matmul", Kernel::MatMul(Encoding::F32), (32, ANY)),
    rule("matvec", Kernel::MatVec(Encoding::F32), (1, ANY)),
    rule("attention_split", Kernel::AttentionSplit, (1, ANY)),
];

impl Kernel {
    fn runs_on(self, device: &Capabilities) -> bool {
        match self {
            Self::MatMulCoop | Self::AttentionCoop => device.cooperative.is_some(),
            _ => self.encoding() != Encoding::Int8 || device.packed_dot,
        }
    }

    fn can_do(self, task: Task) -> bool {
        match (self, task) {
            (Self::AttentionSplit, Task::Attention { .. }) => true,
            (Self::AttentionCoop, Task::Attention { tiles, .. }) => tiles,
            (
                Self::MatVec(_) | Self::MatMul(_) | Self::MatMulCoop,
                Task::Product { may_round, experts, .. },
            ) => {
                (may_round || self.encoding() != Encoding::Int8)
                    && (!experts || matches!(self, Self::MatVec(_)))
            }
            _ => false,
        }
    }

    pub fn encoding(self) -> Encoding {
        match self {
            Self::MatVec(encoding) | Self::MatMul(encoding) => encoding,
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

    pub fn names(&self) -> Vec<&'static str> {
        self.0.iter().map(|rule| rule.name).collect()
    }

    /// Puts the rule called `name` first, for any number of rows.
    pub fn preferring(&self, name: &str) -> Result<Self> {
        let unknown =
            || Error::Unsupported(format!("this device has no rule `{name}`, only {:?}", self.names()));
        let first = self.0.iter().find(|rule| rule.name == name).ok_or_else(unknown)?;
        Ok(Self([Rule { rows: (1, ANY), ..*first }].into_iter().chain(self.0.iter().copied()).collect()))
    }

    pub fn choose(&self, task: Task) -> Result<Rule> {
        let (Task::Product { rows, .. } | Task::Attention { rows, .. }) = task;
        let suits = |rule: &&Rule| (rule.rows.0..=rule.rows.1).contains(&rows) && rule.kernel.can_do(task);
        self.0
            .iter()
            .find(suits)
            .copied()
            .ok_or_else(|| Error::Unsupported(format!("no kernel does {task:?}")))
    }
}
