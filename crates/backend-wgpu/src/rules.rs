//! Kernel selection, by one ordered table. An op takes the first rule that the device can run and that suits the
//! op's shape. The last rule for each op needs only WebGPU's default limits.

use weftline_kernels::{Error, Precision, Result};
use weftline_shaders::parts::ActivationEncoding::{self, F16, F32, Int8};

use crate::capabilities::Capabilities;

/// A kernel that a rule can choose, with the type in which the kernel multiplies activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    /// GEMV.
    MatVec(ActivationEncoding),
    /// GEMV that adds up its partial sums with subgroup operations.
    MatVecSubgroup(ActivationEncoding),
    /// Tiled GEMM.
    MatMul(ActivationEncoding),
    /// GEMM on cooperative matrices.
    MatMulCoop,
    /// Attention that splits the context among workgroups (flash decoding).
    AttentionSplit,
    /// Flash attention in tiles of f32.
    AttentionTiled,
    /// Flash attention on cooperative matrices.
    AttentionCoop,
}

/// What a kernel is needed for.
#[derive(Clone, Copy, Debug)]
pub struct KernelQuery {
    pub work: Work,
    /// The tokens of the step. For attention, they are the tokens of an average sequence.
    pub tokens: u32,
    pub precision: Precision,
}

/// The kind of op, with the facts about it that decide between kernels.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    Matmul {
        /// Whether the weights are quantized.
        quantized: bool,
        /// In an MoE matmul, the tokens that an average expert gets.
        expert_tokens: Option<u32>,
        /// Whether a weight row has a chunk for every thread of a subgroup.
        fills_subgroup: bool,
    },
    Attention {
        /// Whether the cooperative kernel has a tiling for this KV cache.
        fits_fragments: bool,
        /// Whether the average sequence has enough tokens for a tile of its own, without cooperative matrices.
        fills_tiles: bool,
    },
}

/// One row of the table.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    /// The name that labels show, and by which a caller can prefer the rule.
    pub name: &'static str,
    pub kernel: Kernel,
    min_tokens: u32,
}

impl Rule {
    /// Whether the kernel rounds the factors of its matmuls to f16.
    pub fn multiplies_in_f16(self) -> bool {
        self.kernel.encoding() == F16
    }
}

const fn rule(name: &'static str, kernel: Kernel, min_tokens: u32) -> Rule {
    Rule { name, kernel, min_tokens }
}

const TABLE: &[Rule] = &[
    rule("matmul_coop", Kernel::MatMulCoop, 16),
    rule("matmul_int8", Kernel::MatMul(Int8), 64),
    rule("matvec_int8_subgroup", Kernel::MatVecSubgroup(Int8), 1),
    rule("matvec_int8", Kernel::MatVec(Int8), 1),
    // Float weights have no int8 rule, so a GEMM pays off at fewer tokens.
    rule("matmul_f16", Kernel::MatMul(F16), 32),
    rule("matmul", Kernel::MatMul(F32), 32),
    rule("matvec_subgroup", Kernel::MatVecSubgroup(F32), 1),
    rule("matvec", Kernel::MatVec(F32), 1),
    rule("attention_coop", Kernel::AttentionCoop, 32),
    rule("attention_tiled", Kernel::AttentionTiled, 32),
    rule("attention_split", Kernel::AttentionSplit, 1),
];

impl Kernel {
    pub fn is_matvec(self) -> bool {
        matches!(self, Self::MatVec(_) | Self::MatVecSubgroup(_))
    }

    /// Whether the kernel can multiply two matrices and gate the one's outputs by the other's.
    pub fn fuses_gate(self) -> bool {
        self.is_matvec() || self == Self::MatMulCoop
    }

    /// The type in which the kernel multiplies activations.
    pub fn encoding(self) -> ActivationEncoding {
        match self {
            Self::MatVec(encoding) | Self::MatVecSubgroup(encoding) | Self::MatMul(encoding) => encoding,
            Self::MatMulCoop | Self::AttentionCoop => F16,
            Self::AttentionSplit | Self::AttentionTiled => F32,
        }
    }

    fn runs_on(self, device: &Capabilities) -> bool {
        let has_types = match self.encoding() {
            F32 => true,
            F16 => device.halves,
            Int8 => device.packed_dot,
        };
        match self {
            Self::MatMulCoop | Self::AttentionCoop => device.cooperative.is_some(),
            Self::MatVecSubgroup(_) => has_types && device.subgroup.is_some(),
            _ => has_types,
        }
    }

    fn suits(self, query: KernelQuery) -> bool {
        if self.encoding() != F32 && query.precision != Precision::Fast {
            return false;
        }
        match query.work {
            Work::Attention { fits_fragments, fills_tiles } => match self {
                Self::AttentionCoop => fits_fragments,
                Self::AttentionTiled => fills_tiles,
                _ => self == Self::AttentionSplit,
            },
            Work::Matmul { quantized, expert_tokens, fills_subgroup } => {
                if self.encoding() == Int8 && !quantized {
                    return false;
                }
                // With too few tokens for each expert, tiles are too empty to beat a GEMV for every token.
                let experts_have = |least: u32| expert_tokens.is_none_or(|tokens| tokens >= least);
                match self {
                    Self::MatVec(_) => true,
                    // With several tokens in a tile, a thread has too many sums for a subgroup operation on each.
                    Self::MatVecSubgroup(_) => {
                        fills_subgroup && (expert_tokens.is_some() || query.tokens == 1)
                    }
                    Self::MatMul(_) => experts_have(16),
                    Self::MatMulCoop => experts_have(8),
                    Self::AttentionSplit | Self::AttentionTiled | Self::AttentionCoop => false,
                }
            }
        }
    }
}

/// The rules that one device can run, in the order in which they are tried.
#[derive(Clone, Debug)]
pub struct Rules(Vec<Rule>);

impl Rules {
    pub fn for_device(device: &Capabilities) -> Self {
        Self(TABLE.iter().copied().filter(|rule| rule.kernel.runs_on(device)).collect())
    }

    /// Moves the GEMV rules with subgroup sums to the end, so that they are chosen only by name.
    pub fn put_subgroups_last(&mut self) {
        self.0.sort_by_key(|rule| matches!(rule.kernel, Kernel::MatVecSubgroup(_)));
    }

    /// The name of each rule, once.
    pub fn names(&self) -> Vec<&'static str> {
        let mut names = Vec::new();
        for rule in &self.0 {
            if !names.contains(&rule.name) {
                names.push(rule.name);
            }
        }
        names
    }

    /// These rules with the one called `name` tried first, for any number of tokens.
    pub fn preferring(&self, name: &str) -> Result<Self> {
        let Some(&preferred) = self.0.iter().find(|rule| rule.name == name) else {
            return Err(Error::Unsupported(format!(
                "this device has no rule `{name}`, only {:?}",
                self.names()
            )));
        };
        let mut rules = self.0.clone();
        rules.insert(0, Rule { min_tokens: 1, ..preferred });
        Ok(Self(rules))
    }

    /// The first rule that suits `query`.
    pub fn choose(&self, query: KernelQuery) -> Result<Rule> {
        for &rule in &self.0 {
            if query.tokens >= rule.min_tokens && rule.kernel.suits(query) {
                return Ok(rule);
            }
        }
        Err(Error::Unsupported(format!("no kernel does {query:?}")))
    }
}
