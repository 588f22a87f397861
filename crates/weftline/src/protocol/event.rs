//! The events of a running completion, from which every protocol writes its response.

use crate::{Part, Usage};

/// What happened next in a completion. The events of different choices are interleaved.
///
/// Each choice gives `Started`, any number of `Delta`s, and `Finished`. `choice` counts from 0, through the `n`
/// choices of the first prompt and then those of the next.
#[derive(Clone, Debug, PartialEq)]
pub enum CompletionEvent {
    /// The engine has begun to work on a choice.
    Started {
        /// The index of the choice.
        choice: usize,
        /// The length of the choice's prompt.
        prompt_tokens: u32,
    },
    /// More of a choice has become certain. At least one of the two lists has an item.
    Delta {
        /// The index of the choice.
        choice: usize,
        /// Reasoning, text and tool calls, in the order in which the model wrote them. If the request streams,
        /// each whole call follows its start and the pieces of its arguments.
        parts: Vec<Part>,
        /// One entry for each new token, if the request asked for log-probabilities.
        log_probs: Vec<TokenLogProbs>,
    },
    /// A choice has ended.
    Finished {
        /// The index of the choice.
        choice: usize,
        /// Why the choice ended.
        reason: FinishReason,
        /// The token counts and times of this choice alone.
        usage: Usage,
    },
    /// The token counts of the whole request. This event follows all others.
    Usage(TotalUsage),
}

/// Why a choice ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// The model sampled an EOS token or one of the request's stop tokens.
    Eos,
    /// The text reached this stop string.
    StopString(String),
    /// The model called at least one tool, and then ended its turn or reached a stop string.
    ToolCalls,
    /// The choice reached its token limit or filled the context. In a stream, a choice also ends so if one of
    /// its calls failed, so that no client runs a call with incomplete arguments.
    Length,
}

/// The token counts of a whole request.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TotalUsage {
    /// The tokens of all prompts. A prompt counts once, however many choices it has.
    pub prompt_tokens: u64,
    /// How many prompt tokens came from the prefix cache.
    pub cached_tokens: u64,
    /// The tokens of all choices.
    pub generated_tokens: u64,
}

/// The log-probabilities at one position of a choice.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenLogProbs {
    /// The token that was sampled, or that an echoed prompt has here.
    pub sampled: LogProb,
    /// The likeliest tokens, likeliest first.
    pub top: Vec<LogProb>,
    /// How many characters of the choice come before the token.
    pub text_offset: usize,
    /// False only for the first token of an echoed prompt, which has no log-probability.
    pub is_scored: bool,
}

/// A token and its log-probability.
#[derive(Clone, Debug, PartialEq)]
pub struct LogProb {
    /// The token's bytes, which may be only part of a character.
    pub bytes: Vec<u8>,
    /// The natural logarithm of the token's probability. It may be negative infinity.
    pub value: f32,
}
