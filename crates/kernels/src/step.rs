use std::sync::Arc;

use weftline_sampling::Sampler;

use crate::{Outputs, PlanId, Pool, Precision};

/// One pass of a plan over a ragged batch. Prefill, decode and batching are all this, with other rows.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Step {
    /// The plan to run.
    pub plan: PlanId,
    /// Copies of pages and state slots, made in order before the plan runs.
    pub copies: Vec<BlockCopy>,
    /// The batch. With none, the step only copies.
    pub sequences: Vec<Sequence>,
    /// How many passes to run. Above 1, every sequence must be [`StepInput::LastSampled`] and draw, and only tokens
    /// are read back: each pass consumes the token that the pass before it drew.
    pub decode_steps: u32,
    /// Which part of the plan to run.
    pub phase: Phase,
    /// Whether this step multiplies in f32, even if the program was compiled with [`Precision::Fast`].
    pub exact: bool,
    /// Whether to read back the hidden states of the selected rows.
    pub read_hidden: bool,
    /// Whether to read back the logits of the selected rows.
    pub read_logits: bool,
}

impl Step {
    /// One whole pass that reads back nothing but drawn tokens.
    pub fn new(plan: PlanId, sequences: Vec<Sequence>) -> Self {
        Self {
            plan,
            copies: Vec::new(),
            sequences,
            decode_steps: 1,
            phase: Phase::Whole,
            exact: false,
            read_hidden: false,
            read_logits: false,
        }
    }

    /// The precision of this step in a program that was compiled with the precision `compiled`.
    pub fn precision(&self, compiled: Precision) -> Precision {
        if self.exact { Precision::Exact } else { compiled }
    }

    /// The number of tokens in one pass.
    pub fn tokens(&self) -> u32 {
        self.sequences.iter().map(|sequence| sequence.input.tokens()).fold(0, u32::saturating_add)
    }

    /// The number of selected rows.
    pub fn selected(&self) -> u32 {
        self.sequences.iter().map(|sequence| sequence.select.len() as u32).sum()
    }

    /// What the step needs of its plan.
    pub fn outputs(&self) -> Outputs {
        let any = self.selected() > 0;
        Outputs {
            hidden: any && self.read_hidden,
            logits: any && (self.read_logits || self.phase == Phase::Forward),
            tokens: self.sequences.iter().any(|sequence| sequence.sampling.is_some()),
        }
    }
}

/// Forward and sample can run apart, so that the host can make a mask while the device works.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Phase {
    /// Every op.
    Whole,
    /// Every op but the draw, keeping the logits on the device. No sequence may draw.
    Forward,
    /// Only the draw. It must directly follow a `Forward` step with the same slots and selections, and
    /// reads back only tokens. Inputs are not consumed again.
    Sample,
}

/// Copies one page or state slot onto another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the fields say it")]
pub struct BlockCopy {
    pub pool: Pool,
    pub from: u32,
    pub to: u32,
}

/// One sequence's part in a step. The engine owns these indices; the backend owns the bytes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sequence {
    /// Where the backend keeps the sequence's length, drawn token, sampler and finished flag between
    /// steps, so that the host can submit a step before it knows the result of the last.
    pub slot: u32,
    /// Its new tokens.
    pub input: StepInput,
    /// For each cache group, the page of every [`PAGE_TOKENS`](crate::PAGE_TOKENS) positions up to the last
    /// that the step can write. Pages wholly before a window are never read, and may be any valid page,
    /// except the first in a group that [keeps it](crate::KvCacheGroup::keeps_first_page).
    /// What a page holds beyond the sequence's length is arbitrary, and must not affect a result.
    pub block_tables: Vec<Vec<u32>>,
    /// Its state slot of recurrent state, if the program has any. At position 0 the state reads as zeros.
    pub state_slot: u32,
    /// The rows of its input that [`Op::Select`](crate::Op::Select) keeps, in ascending order.
    pub select: Vec<u32>,
    /// Whether to draw a token, from its last row, which must be selected.
    pub sampling: Option<Sampling>,
    /// The tokens that this draw may give, as in [`Sampler::draw`]. Not with repeats.
    pub mask: Option<Arc<[u32]>>,
    /// Whether its tokens after the first are drafts. It then draws from row 0, and from each further row while
    /// the token just drawn is that row's input and has not finished the slot. The sampler observes each token, so
    /// they are those of plain decoding. The slot's length becomes the input's position plus the number drawn, and
    /// its token the last one drawn. Caches and states still take every row.
    ///
    /// It needs a draw without a mask in a [`Phase::Whole`] step, an input other than [`StepInput::LastSampled`] with at most
    /// [`MAX_DRAFTS`](crate::MAX_DRAFTS) + 1 rows, and every row selected.
    pub verify: bool,
    /// The row of a buffer that every [`Op::Load`](crate::Op::Load) gives its first row; its other rows get the
    /// next ones, and each repeat begins one further on. [`Op::Store`](crate::Op::Store) ignores it.
    pub buffer_row: Option<u32>,
}

impl Sequence {
    /// A sequence that selects and draws nothing, in state slot 0.
    pub fn new(slot: u32, input: StepInput, pages: Vec<Vec<u32>>) -> Self {
        Self {
            slot,
            input,
            block_tables: pages,
            state_slot: 0,
            select: Vec::new(),
            sampling: None,
            mask: None,
            verify: false,
            buffer_row: None,
        }
    }
}

/// Where a sequence's new tokens come from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum StepInput {
    /// From the host. This sets the slot's length and clears its finished flag.
    Tokens {
        /// The position of the first.
        position: u32,
        /// At least one.
        ids: Vec<u32>,
    },
    /// The token that the slot drew last, at the slot's length. A finished slot is left as it is: it writes
    /// to no cache or state and draws nothing, and its rows of any result are arbitrary.
    LastSampled,
    /// As `Tokens`, with `anchor` and then the first `count` tokens that another slot drew since its last
    /// [`Sampling::Start`]. If that slot finished with fewer, the rest are token 0.
    Drafted {
        /// The position of `anchor`.
        position: u32,
        /// The first token.
        anchor: u32,
        /// It has no part in this step. Its sampler started in a [`Phase::Whole`] step, and it has been asked for
        /// at least `count` draws since, in earlier submissions or earlier in this one.
        slot: u32,
        /// At most [`MAX_DRAFTS`](crate::MAX_DRAFTS).
        count: u32,
    },
}

impl StepInput {
    /// The number of tokens in one pass.
    pub fn tokens(&self) -> u32 {
        match self {
            Self::Tokens { ids, .. } => ids.len() as u32,
            Self::LastSampled => 1,
            Self::Drafted { count, .. } => count.saturating_add(1),
        }
    }

    /// The position of the first token, unless only the slot knows it.
    pub fn position(&self) -> Option<u32> {
        match *self {
            Self::Tokens { position, .. } | Self::Drafted { position, .. } => Some(position),
            Self::LastSampled => None,
        }
    }
}

/// Which sampler a draw uses. The slot's sampler observes each token that it draws.
#[derive(Clone, Debug)]
pub enum Sampling {
    /// Gives the slot a new sampler first.
    Start {
        /// It may rank at most [`MAX_TOP_K`](crate::MAX_TOP_K) candidates.
        sampler: Arc<Sampler>,
        /// Drawing one of these finishes the slot. At most [`MAX_STOP_TOKENS`](crate::MAX_STOP_TOKENS).
        stop: Vec<u32>,
    },
    /// Uses the slot's sampler.
    Continue,
}

/// What a step reads back.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Output {
    /// For each sequence of the step, what it drew.
    pub sampled: Vec<SampledTokens>,
    /// The selected rows of the hidden states, one after another, if asked for.
    pub hidden: Vec<f32>,
    /// The selected rows of the logits, likewise.
    pub logits: Vec<f32>,
}

/// What one sequence drew in a step.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SampledTokens {
    /// One for each repeat or verified row, until the slot finished. A stop token is included.
    pub tokens: Vec<u32>,
    /// Why the draw after those failed. That finishes the slot, and no other.
    pub fault: Option<weftline_sampling::Error>,
}
