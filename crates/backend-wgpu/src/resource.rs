//! The names of a runner's buffers. Lowering uses these names and never sees a buffer itself.

use weftline_kernels::{BufferId, KvCacheId, PlanId, StateId, Value};

/// Names a buffer. `weftline_shaders::shared` has the types of the tables.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Weights(usize),
    Constants(usize),
    Cache(KvCacheId),
    State(StateId),
    Buffer(BufferId),
    /// A value that outlives its step, to be read back or drawn from.
    Result(PlanId, Value),
    /// Values of one width take turns in a few of these.
    Scratch {
        width: u32,
        index: u32,
    },
    /// A page or state slot on its way to another place in the same buffer.
    Transit,
    // The host writes these for each step.
    Requests,
    Spans,
    Tables,
    Selected,
    Masks,
    // The host writes these for each step and each shard of the adjustments.
    Draws(u32),
    Starts(u32),
    Listed(u32),
    /// What each sequence of a step drew.
    SampledTokens,
    // Kernels keep these up to date.
    Rows,
    Slots,
    Samplers,
    /// One shard of the table of the samplers' penalties and biases.
    Adjustments(u32),
}

impl Resource {
    /// Whether each step of a submission needs its own.
    pub fn belongs_to_step(self) -> bool {
        use Resource::{Draws, Listed, Masks, Requests, SampledTokens, Selected, Spans, Starts, Tables};
        matches!(
            self,
            Requests | Spans | Tables | Selected | Masks | Draws(_) | Starts(_) | Listed(_) | SampledTokens
        )
    }

    /// Whether its contents must survive growth.
    pub fn persists(self) -> bool {
        matches!(self, Self::Cache(_) | Self::State(_) | Self::Adjustments(_))
    }

    /// Whether steps allocate it as they need it, so that it can be freed when no slot is in use.
    pub fn is_made_on_demand(self) -> bool {
        use Resource::{Buffer, Cache, Samplers, Slots, State, Weights};
        !matches!(self, Weights(_) | Cache(_) | State(_) | Buffer(_) | Slots | Samplers)
    }

    /// Whether nothing may depend on what it holds before it is written.
    pub fn starts_undefined(self) -> bool {
        matches!(self, Self::Cache(_) | Self::State(_) | Self::Result(..) | Self::Scratch { .. })
    }

    pub fn describe(self) -> &'static str {
        match self {
            Self::Weights(_) | Self::Constants(_) => "the weights",
            Self::Cache(_) => "the key/value cache",
            Self::State(_) => "the recurrent state",
            Self::Adjustments(_) => "the samplers' penalties and biases",
            _ => "a step's working memory",
        }
    }
}
