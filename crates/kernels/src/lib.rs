#![doc = include_str!("../README.md")]

mod attention;
mod backend;
mod basis;
mod cache;
mod checker;
mod error;
mod op;
mod plan;
mod program;
mod rope;
mod shapes;
mod step;

pub use attention::{Attention, CachePolicy, Sinks};
pub use backend::{Backend, Capacity, Device, Pending, Pool, Precision, Runner};
pub use basis::{Basis, BasisAttention, BasisOp};
pub use cache::{CacheEncoding, KvCache, KvCacheGroup};
pub use checker::Checker;
pub use error::{Error, Result};
pub use op::{Activation, DeltaNet, Op};
pub use plan::{Outputs, Plan, Rows, Value};
pub use program::{Buffer, BufferId, KvCacheGroupId, KvCacheId, PlanId, Program, StateId, Weight, WeightId};
pub use rope::{Pairing, PositionScale, Rope, RopeParams};
pub use step::{BlockCopy, Output, Phase, SampledTokens, Sampling, Sequence, Step, StepInput};
pub use weftline_gguf::{BoxFuture, Format, MaybeSend, MaybeSync};
/// The version of the sampler that [`Sampling::Start`] takes.
pub use weftline_sampling as sampling;
pub use weftline_sampling::MAX_TOP_K;

/// The tokens in one page of a key/value cache.
pub const PAGE_TOKENS: u32 = 32;

/// The most drafts that a sequence verifies in one step, and that a slot keeps for [`StepInput::Drafted`].
pub const MAX_DRAFTS: u32 = 15;

/// The most stop tokens that a slot watches for.
pub const MAX_STOP_TOKENS: usize = 16;

/// The widest attention or delta-net head.
pub const MAX_HEAD_SIZE: u32 = 512;

/// The most experts that [`Op::Route`] chooses among.
pub const MAX_EXPERTS: u32 = 1024;

/// The most taps of an [`Op::Conv`].
pub const MAX_TAPS: u32 = 8;

/// The bound on every width, on the rows of a weight, and on positions.
pub const MAX_SIZE: u32 = 1 << 24;
