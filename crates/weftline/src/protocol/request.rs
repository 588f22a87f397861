//! A request for completions in no protocol's shape, and the limits on its size.

use super::{ApiError, SamplingOverrides};
use crate::{ChatRequest, Grammar};

/// The most choices in one request, which is `n` times the number of prompts.
pub const MAX_CHOICES: usize = 128;
/// The most alternatives whose log-probabilities come with each token.
pub const MAX_TOP_LOG_PROBS: u32 = 20;
const MAX_STOP_STRINGS: usize = 32;
const MAX_STOP_STRING_BYTES: usize = 1024;
const MAX_STOP_TOKENS: usize = 1024;
/// The most logit biases times the number of choices, since each choice has its own copy of them.
const MAX_LOGIT_BIASES: usize = 1 << 20;

/// A request for one or more replies, which are called its choices.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CompletionRequest {
    /// The conversation or the prompts to continue.
    pub input: CompletionInput,
    /// The text that follows the reply. With it, each prompt is the text before the reply, and the model fills
    /// in the middle (FIM).
    pub suffix: Option<String>,
    /// Other files that the model reads before it fills in the middle.
    pub context_files: Vec<ContextFile>,
    /// How many choices each prompt gets.
    pub n: u32,
    /// The most tokens in each choice. With `None`, a choice may fill the context.
    pub max_tokens: Option<u32>,
    /// Changes to the model's own sampling settings.
    pub sampling: SamplingOverrides,
    /// Stop strings, each of which ends a choice.
    pub stop: Vec<String>,
    /// Tokens that end a choice, beside the model's EOS tokens.
    pub stop_token_ids: Vec<u32>,
    /// Whether to go on past the model's EOS tokens.
    pub ignore_eos: bool,
    /// The schema, regular expression or grammar that the answer must follow. Reasoning stays free.
    pub constraint: Option<Grammar>,
    /// Asks for each token's log-probability, with this many alternatives.
    pub log_probs: Option<u32>,
    /// Whether the response comes in chunks.
    pub stream: bool,
    /// Whether a stream ends with [`CompletionEvent::Usage`](super::CompletionEvent::Usage).
    pub stream_usage: bool,
}

/// What a request continues.
#[derive(Clone, Debug, PartialEq)]
pub enum CompletionInput {
    /// A conversation, which goes through the chat template.
    Chat(ChatRequest),
    /// Prompts that get no template.
    Prompts {
        /// At least one prompt.
        prompts: Vec<TextOrIds>,
        /// Whether each choice begins with its prompt, in its text and in its log-probabilities.
        echo: bool,
    },
}

/// One prompt that gets no chat template.
#[derive(Clone, Debug, PartialEq)]
pub enum TextOrIds {
    /// Text that is still to be tokenized.
    Text(String),
    /// Exactly these tokens.
    Ids(Vec<u32>),
}

/// A file, or a part of one, that gives context to fill in the middle.
#[derive(Clone, Debug, PartialEq)]
pub struct ContextFile {
    /// The file's path in its project.
    pub name: String,
    /// The file's contents.
    pub text: String,
}

impl CompletionRequest {
    /// A request for one whole choice for each prompt, with the model's own sampling settings.
    pub fn new(input: CompletionInput) -> Self {
        Self {
            input,
            suffix: None,
            context_files: Vec::new(),
            n: 1,
            max_tokens: None,
            sampling: SamplingOverrides::default(),
            stop: Vec::new(),
            stop_token_ids: Vec::new(),
            ignore_eos: false,
            constraint: None,
            log_probs: None,
            stream: false,
            stream_usage: false,
        }
    }

    /// How many choices the request asks for in all.
    pub fn choices(&self) -> usize {
        let prompts = match &self.input {
            CompletionInput::Chat(_) => 1,
            CompletionInput::Prompts { prompts, .. } => prompts.len(),
        };
        prompts.saturating_mul(self.n as usize)
    }

    /// Checks the limits that do not depend on the model. [`ServedModel::prepare`](super::ServedModel::prepare)
    /// calls this.
    pub fn check_limits(&self) -> Result<(), ApiError> {
        if !(1..=MAX_CHOICES).contains(&self.choices()) {
            let limit = format!("a request may ask for 1 to {MAX_CHOICES} replies in all");
            return Err(ApiError::invalid("n", limit));
        }
        let has_long_stop = self.stop.iter().any(|stop| stop.len() > MAX_STOP_STRING_BYTES);
        if self.stop.len() > MAX_STOP_STRINGS || has_long_stop {
            let limit =
                format!("it may hold {MAX_STOP_STRINGS} strings of up to {MAX_STOP_STRING_BYTES} bytes");
            return Err(ApiError::invalid("stop", limit));
        }
        if self.stop_token_ids.len() > MAX_STOP_TOKENS {
            return Err(ApiError::invalid("stop_token_ids", format!("it may hold {MAX_STOP_TOKENS} ids")));
        }
        if self.sampling.bias.len() > MAX_LOGIT_BIASES / self.choices() {
            let limit = format!("its entries times the number of replies may be at most {MAX_LOGIT_BIASES}");
            return Err(ApiError::invalid("logit_bias", limit));
        }
        if self.suffix.is_some() && !matches!(self.input, CompletionInput::Prompts { echo: false, .. }) {
            return Err(ApiError::unsupported("suffix", " in a chat or together with `echo`; leave it out"));
        }
        if self.log_probs.is_some_and(|alternatives| alternatives > MAX_TOP_LOG_PROBS) {
            return Err(ApiError::invalid("top_logprobs", format!("it may be at most {MAX_TOP_LOG_PROBS}")));
        }
        Ok(())
    }
}
