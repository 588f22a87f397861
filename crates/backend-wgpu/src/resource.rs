//! The names of a runner's buffers. Lowering uses only these names, and never sees a buffer itself.

use weftline_kernels::{BufferId, KvCacheId, PlanId, Pool, Rows, StateId, Value};

/// The name of a buffer. The element types of the tables are in `weftline_shaders::shared`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Weights(usize),
    Constants(usize),
    KvCache(KvCacheId),
    State(StateId),
    Buffer(BufferId),
    /// A value that outlives its step, to be read back or sampled from.
    Result(PlanId, Value),
    /// A temporary. Values of one width share a few such buffers, according to their lifetimes.
    Scratch {
        width: u32,
        index: u32,
    },
    // The host writes these tables for each step.
    HostRows,
    Spans,
    BlockTables,
    Selected,
    Masks,
    /// The copies of the pages or state slots of a pool.
    Copies(Pool),
    /// The rows that `Op::Input` reads.
    Inputs,
    /// The sample requests of the sequences that want log-probabilities.
    LogProbRequests,
    /// The LoRA adapter of each token or selected row, or `NONE`. Only a program with adapters has these tables.
    LoraAdapters(Rows),
    /// The type of each token. Only a plan that embeds token types has this table.
    TokenTypes,
    // The host writes these tables for each step and each shard of the adjustment table.
    SampleRequests(u32),
    SamplerStarts(u32),
    TokenAdjustments(u32),
    /// The tokens that each sequence of a step sampled.
    SampledTokens,
    /// The log-probabilities of the sampled tokens, in a ring of records for each of the `LogProbRequests`.
    LogProbs,
    // Kernels keep these tables up to date.
    Rows,
    Slots,
    Samplers,
    /// One shard of the adjustment table, which holds the samplers' penalties and logit biases.
    Adjustments(u32),
    /// Where the workgroups of a GEMV hand each other the low-rank vectors of LoRA.
    LoraMailboxes,
    /// The number of compute passes that have run to their end.
    Receipts,
}

impl Resource {
    /// Whether each step of a submission needs its own copy of the buffer.
    pub fn belongs_to_step(self) -> bool {
        use Resource::{
            BlockTables, HostRows, LogProbRequests, Masks, SampleRequests, SampledTokens, SamplerStarts,
            Selected, Spans, TokenAdjustments,
        };
        matches!(
            self,
            HostRows
                | Spans
                | BlockTables
                | Selected
                | Masks
                | Self::Copies(_)
                | Self::Inputs
                | LogProbRequests
                | Self::LoraAdapters(_)
                | Self::TokenTypes
                | SampleRequests(_)
                | SamplerStarts(_)
                | TokenAdjustments(_)
                | SampledTokens
        )
    }

    /// Whether the buffer's contents must be kept when the buffer grows.
    pub fn persists(self) -> bool {
        matches!(self, Self::KvCache(_) | Self::State(_) | Self::Adjustments(_))
    }

    /// Whether steps allocate the buffer as they need it, so that it can be freed when no slot is in use.
    pub fn is_made_on_demand(self) -> bool {
        use Resource::{Buffer, KvCache, Samplers, Slots, State, Weights};
        !matches!(self, Weights(_) | KvCache(_) | State(_) | Buffer(_) | Slots | Samplers)
    }

    /// Whether the buffer's contents are undefined until they are written.
    pub fn starts_undefined(self) -> bool {
        matches!(self, Self::KvCache(_) | Self::State(_) | Self::Result(..) | Self::Scratch { .. })
    }

    /// What error messages call the buffer.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Weights(_) | Self::Constants(_) => "the weights",
            Self::KvCache(_) => "the KV cache",
            Self::State(_) => "the recurrent state",
            Self::Adjustments(_) => "the samplers' penalties and biases",
            _ => "a step's working memory",
        }
    }
}
