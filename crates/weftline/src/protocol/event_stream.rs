//! Merges the generations of one request into one stream of typed events.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use futures_lite::StreamExt;
use weftline_chat::ReplyParser;

use super::log_probs::LogProbQueue;
use super::prompt_scores::PromptScores;
use super::{ApiError, CompletionEvent, Encoder, FinishReason, TokenLogProbs, TotalUsage};
use crate::{Event, Finish, Generation, Part};

/// The events of all the choices of one request. After an error it gives nothing more.
#[derive(Debug)]
pub(super) struct EventStream {
    /// The unfinished choices. They are polled round-robin, so that none starves the others.
    choices: VecDeque<RunningChoice>,
    choices_per_prompt: usize,
    prompt_scores: PromptScores,
    ready: VecDeque<CompletionEvent>,
    usage: TotalUsage,
    /// Counts the tokens that have been read from the choices.
    pub token_counter: Arc<AtomicUsize>,
}

impl EventStream {
    pub fn new(choices: Vec<RunningChoice>, choices_per_prompt: usize, prompt_scores: PromptScores) -> Self {
        Self {
            choices: choices.into(),
            choices_per_prompt,
            prompt_scores,
            ready: VecDeque::new(),
            usage: TotalUsage::default(),
            token_counter: Arc::default(),
        }
    }

    pub fn poll_next(
        &mut self,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<CompletionEvent, ApiError>>> {
        if let Err(error) = ready!(self.prompt_scores.poll_finished(context)) {
            self.prompt_scores = PromptScores::default();
            self.choices.clear();
            return Poll::Ready(Some(Err(error.into())));
        }
        let mut idle_choices = 0;
        while self.ready.is_empty() && !self.choices.is_empty() {
            if idle_choices == self.choices.len() {
                return Poll::Pending;
            }
            let mut choice = self.choices.pop_front().expect("the loop's condition found a choice");
            match choice.generation.poll_next(context) {
                Poll::Ready(Some(Ok(event))) => {
                    idle_choices = 0;
                    if let Err(error) = self.advance(choice, event) {
                        self.choices.clear();
                        self.ready.clear();
                        return Poll::Ready(Some(Err(error)));
                    }
                }
                Poll::Ready(Some(Err(error))) => {
                    self.choices.clear();
                    return Poll::Ready(Some(Err(error.into())));
                }
                Poll::Ready(None) | Poll::Pending => {
                    idle_choices += 1;
                    self.choices.push_back(choice);
                }
            }
        }
        Poll::Ready(self.ready.pop_front().map(Ok))
    }

    /// Queues what follows from the next event of a choice, and puts the choice back unless it has ended.
    fn advance(&mut self, mut choice: RunningChoice, event: Event) -> Result<(), ApiError> {
        if !choice.has_started {
            choice.has_started = true;
            let prompt_tokens = choice.generation.prompt_ids().len() as u32;
            self.ready.push_back(CompletionEvent::Started { choice: choice.index, prompt_tokens });
            if let Some(prompt) = choice.echo.take() {
                let log_probs = self.prompt_scores.of_prompt(choice.index / self.choices_per_prompt);
                self.ready.extend(choice.delta(vec![Part::Text(prompt)], log_probs));
            }
        }
        match event {
            Event::Token(token) => {
                self.token_counter.fetch_add(1, Ordering::Relaxed);
                let parts = choice.parser.push(&token.text);
                choice.check_calls(&parts)?;
                let log_probs = choice.log_probs.push(&token);
                self.ready.extend(choice.delta(parts, log_probs));
                self.choices.push_back(choice);
            }
            Event::Done(reply) => self.finish(choice, reply)?,
            _ => self.choices.push_back(choice),
        }
        Ok(())
    }

    fn finish(&mut self, mut choice: RunningChoice, reply: crate::Reply) -> Result<(), ApiError> {
        let parts = choice.parser.finish();
        // Clients expect that the token limit may cut a call short.
        if reply.finish != Finish::Length {
            choice.check_calls(&parts)?;
        }
        let log_probs = choice.log_probs.finish(&reply.finish);
        self.ready.extend(choice.delta(parts, log_probs));

        let reason = match reply.finish {
            Finish::Length => FinishReason::Length,
            _ if choice.has_failed_call => FinishReason::Length,
            _ if choice.has_called_tool => FinishReason::ToolCalls,
            Finish::Stop(text) => FinishReason::StopString(text),
            _ => FinishReason::Eos,
        };
        self.ready.push_back(CompletionEvent::Finished { choice: choice.index, reason, usage: reply.usage });

        self.usage.generated_tokens += u64::from(reply.usage.generated_tokens);
        if choice.index.is_multiple_of(self.choices_per_prompt) {
            self.usage.prompt_tokens += u64::from(reply.usage.prompt_tokens);
            self.usage.cached_tokens += u64::from(reply.usage.cached_tokens);
        }
        if self.choices.is_empty() {
            self.ready.push_back(CompletionEvent::Usage(self.usage));
        }
        Ok(())
    }
}

/// One choice that the engine has not finished.
#[derive(Debug)]
pub(super) struct RunningChoice {
    index: usize,
    generation: Generation,
    parser: ReplyParser,
    log_probs: LogProbQueue,
    /// The prompt's text, if the choice must begin with it and has not started yet.
    echo: Option<String>,
    has_started: bool,
    has_called_tool: bool,
    /// Whether a streamed call was left with incomplete arguments.
    has_failed_call: bool,
    fails_on_malformed_call: bool,
}

impl RunningChoice {
    pub fn new(index: usize, generation: Generation, log_probs: LogProbQueue, echo: Option<String>) -> Self {
        let parser = generation.parser();
        Self {
            index,
            generation,
            parser,
            log_probs,
            echo,
            has_started: false,
            has_called_tool: false,
            has_failed_call: false,
            fails_on_malformed_call: false,
        }
    }

    /// Makes the choice stream its tool calls as `encoder` asks, if `is_stream`.
    pub fn streaming_calls(mut self, is_stream: bool, encoder: &dyn Encoder) -> Self {
        if is_stream && encoder.streams_calls() {
            self.parser = self.parser.streaming_calls();
            self.fails_on_malformed_call = encoder.fails_on_malformed_call();
        }
        self
    }

    /// Gives an error if a call fails in `parts` and the protocol has no other way to say so.
    fn check_calls(&self, parts: &[Part]) -> Result<(), ApiError> {
        if self.fails_on_malformed_call && parts.contains(&Part::ToolCallFailed) {
            let message = "the model wrote a malformed tool call; try again, or make the tool `strict`";
            return Err(ApiError::new(500, "malformed_tool_call", message));
        }
        Ok(())
    }

    /// The event that delivers `parts` and `log_probs`, unless both are empty.
    fn delta(&mut self, parts: Vec<Part>, log_probs: Vec<TokenLogProbs>) -> Option<CompletionEvent> {
        if parts.is_empty() && log_probs.is_empty() {
            return None;
        }
        self.has_called_tool |= parts.iter().any(|part| matches!(part, Part::ToolCall(_)));
        self.has_failed_call |= parts.contains(&Part::ToolCallFailed);
        Some(CompletionEvent::Delta { choice: self.index, parts, log_probs })
    }
}
