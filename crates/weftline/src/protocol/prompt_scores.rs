//! The log-probabilities of the prompts that a request echoes, with which benchmarks score a text.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::{ApiError, CompletionInput, CompletionRequest, LogProb, TextOrIds, TokenLogProbs};
use crate::input::Tokenized;
use crate::{Error, Markers, Model, Readout, ReadoutRequest, Task, Tokenizer};

/// The most log-probabilities of prompt tokens and their alternatives in one response.
const MAX_LOG_PROBS: usize = 1 << 19;

/// Scores the prompts of one request. The engine holds only one step's logits at a time.
#[derive(Debug, Default)]
pub(super) struct PromptScores {
    running: VecDeque<RunningPrompt>,
    /// The entries of each prompt before those in `running`.
    finished: Vec<Vec<TokenLogProbs>>,
}

#[derive(Debug)]
struct RunningPrompt {
    tokenizer: Tokenizer,
    tokens: Vec<EchoedToken>,
    /// Gives the scores of all tokens but the first. A prompt of one token needs no readout.
    readout: Option<Task<Readout>>,
}

#[derive(Debug)]
struct EchoedToken {
    id: u32,
    /// How many characters of the echoed text come before the token.
    text_offset: usize,
}

impl PromptScores {
    /// Starts to score `prompts`, if `request` asks for both their echo and log-probabilities. Call this before
    /// the choices start, so that they find their prompts in the prefix cache.
    pub fn start(
        model: &Model,
        request: &CompletionRequest,
        prompts: &[Tokenized],
    ) -> Result<Self, ApiError> {
        let mut scores = Self::default();
        let CompletionInput::Prompts { prompts: raw_prompts, echo: true } = &request.input else {
            return Ok(scores);
        };
        let Some(alternatives) = request.log_probs else { return Ok(scores) };
        check_limits(model, request, prompts, alternatives)?;

        for (raw_prompt, Tokenized { prompt, .. }) in raw_prompts.iter().zip(prompts) {
            let tokenizer = model.tokenizer().clone();
            let tokens = match raw_prompt {
                TextOrIds::Text(text) => tokens_of_text(&tokenizer, text, prompt.ids().len()),
                TextOrIds::Ids(ids) => tokens_of_ids(&tokenizer, ids),
            };
            let mut readout = None;
            if tokens.len() > 1 {
                // A BOS that was added to a text is no part of the echo. Each position scores the next token.
                let first = prompt.ids().len() - tokens.len();
                let positions = first as u32..prompt.ids().len() as u32 - 1;
                let scoring = ReadoutRequest::scores(prompt.clone(), positions).top(alternatives);
                readout = Some(model.readout_async(scoring)?);
            }
            scores.running.push_back(RunningPrompt { tokenizer, tokens, readout });
        }
        Ok(scores)
    }

    /// Waits until every prompt is scored.
    pub fn poll_finished(&mut self, context: &mut Context<'_>) -> Poll<Result<(), Error>> {
        while let Some(prompt) = self.running.front_mut() {
            let readout = match &mut prompt.readout {
                Some(task) => ready!(Pin::new(task).poll(context))?,
                None => Readout::default(),
            };
            self.finished.push(prompt.entries(&readout));
            self.running.pop_front();
        }
        Poll::Ready(Ok(()))
    }

    /// One entry for each token of a prompt, or none if the request did not ask for them.
    pub fn of_prompt(&self, index: usize) -> Vec<TokenLogProbs> {
        self.finished.get(index).cloned().unwrap_or_default()
    }
}

impl RunningPrompt {
    fn entries(&self, readout: &Readout) -> Vec<TokenLogProbs> {
        let log_prob = |id, value| LogProb { bytes: self.tokenizer.token_bytes(id).to_vec(), value };
        let mut entries = Vec::new();
        for (index, token) in self.tokens.iter().enumerate() {
            let mut entry = TokenLogProbs {
                sampled: log_prob(token.id, 0.0),
                top: Vec::new(),
                text_offset: token.text_offset,
                is_scored: index > 0,
            };
            if entry.is_scored {
                entry.sampled.value = readout.scores[index - 1];
                for &(id, value) in readout.top.get(index - 1).into_iter().flatten() {
                    entry.top.push(log_prob(id, value));
                }
            }
            entries.push(entry);
        }
        entries
    }
}

fn check_limits(
    model: &Model,
    request: &CompletionRequest,
    prompts: &[Tokenized],
    alternatives: u32,
) -> Result<(), ApiError> {
    let lengths = || prompts.iter().map(|tokenized| tokenized.prompt.ids().len());
    let per_token = request.n as usize * (1 + alternatives as usize);
    if lengths().sum::<usize>() > MAX_LOG_PROBS / per_token {
        let limit = format!(
            "the prompts' tokens times `n` times (`logprobs` + 1) may be at most {MAX_LOG_PROBS}; ask for fewer"
        );
        return Err(ApiError::invalid("echo", limit));
    }
    let max_requests = model.engine().max_requests();
    if request.choices() + prompts.len() > max_requests {
        let limit =
            format!("the batch and the queue hold {max_requests} replies and scored prompts; send fewer");
        return Err(ApiError::invalid("prompt", limit));
    }
    // lm-eval takes the last entry for a generated token. Without room for one, it would drop a prompt token.
    let context = model.engine().max_length();
    if request.max_tokens != Some(0) && lengths().any(|length| length == context as usize) {
        return Err(Error::ContextExceeded { tokens: context as usize + 1, context }.into());
    }
    Ok(())
}

/// The tokens of `text`. Its prompt has `prompt_length` tokens, which is fewer if the text repeats BOS.
fn tokens_of_text(tokenizer: &Tokenizer, text: &str, prompt_length: usize) -> Vec<EchoedToken> {
    let encoding = tokenizer.encode_with(text, Markers::Anywhere);
    let dropped = encoding.ids.len().saturating_sub(prompt_length);
    let mut characters = text.char_indices().peekable();
    let mut text_offset = 0;
    let mut tokens = Vec::new();
    for (&id, bytes) in encoding.ids.iter().zip(&encoding.offsets).skip(dropped) {
        while characters.next_if(|(start, character)| start + character.len_utf8() <= bytes.start).is_some() {
            text_offset += 1;
        }
        tokens.push(EchoedToken { id, text_offset });
    }
    tokens
}

/// The tokens `ids`, with their offsets in the text that [`Tokenizer::decode`] gives.
fn tokens_of_ids(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<EchoedToken> {
    let mut decoder = tokenizer.decoder();
    let mut characters = 0;
    let mut tokens = Vec::new();
    for &id in ids {
        tokens.push(EchoedToken { id, text_offset: characters });
        characters += decoder.push(id).chars().count();
    }
    // Unlike the decoder, `decode` leaves out the space that SentencePiece puts before a text.
    characters += decoder.finish().chars().count();
    let left_out = characters - tokenizer.decode(ids).chars().count();
    for token in &mut tokens {
        token.text_offset = token.text_offset.saturating_sub(left_out);
    }
    tokens
}
