//! The replies to one request, under way.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_lite::{Stream, StreamExt, future};
use serde_json::Value;
use weftline_chat::ReplyParser;
use weftline_chat::openai::{ApiError, Ending, Input, Request, Responder, TextOrIds, Usage};

use super::log_probs::LogProbQueue;
use crate::input::Tokenized;
use crate::{Event, Finish, Generation, Part, Tokenizer};

/// A request under way. Read it as a [`Stream`] of chunks, or await its [`response`](Self::response).
/// Dropping it cancels it.
#[derive(Debug)]
#[must_use = "dropping it cancels the request"]
pub struct Completion {
    /// The unfinished replies, in the order in which they get their turn.
    choices: VecDeque<Choice>,
    responder: Responder,
    usage: Usage,
    replies_per_prompt: usize,
    is_stream: bool,
    owes_usage: bool,
    chunks: VecDeque<Value>,
    observer: Option<Observer>,
}

/// What [`Completion::on_reply`] was given.
struct Observer(Box<dyn Fn(&crate::Usage) + Send + Sync>);

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

#[derive(Debug)]
struct Choice {
    index: usize,
    generation: Generation,
    parser: ReplyParser,
    log_probs: LogProbQueue,
}

impl Completion {
    /// `generations` holds the request's `n` replies to each of `inputs` in turn.
    pub(super) fn new(
        request: &Request,
        model_name: &str,
        tokenizer: &Tokenizer,
        inputs: &[Tokenized],
        generations: Vec<Generation>,
    ) -> Self {
        let replies_per_prompt = request.n as usize;
        let mut responder = Responder::new(request, model_name);
        if let Input::Prompts { prompts, echo: true } = &request.input {
            for index in 0..generations.len() {
                let text = match &prompts[index / replies_per_prompt] {
                    TextOrIds::Text(text) => text.clone(),
                    TextOrIds::Ids(ids) => tokenizer.decode(ids),
                };
                responder.push(index, [Part::Text(text)], None);
            }
        }
        let choice = |(index, generation): (usize, Generation)| {
            let log_probs =
                LogProbQueue::new(request, tokenizer, &inputs[index / replies_per_prompt].delimiters);
            Choice { index, parser: generation.parser(), generation, log_probs }
        };
        Self {
            choices: generations.into_iter().enumerate().map(choice).collect(),
            responder,
            usage: Usage::default(),
            replies_per_prompt,
            is_stream: request.stream,
            owes_usage: request.include_usage,
            chunks: VecDeque::new(),
            observer: None,
        }
    }

    /// Calls `observer` with the token counts and times of each reply that finishes.
    pub fn on_reply(mut self, observer: impl Fn(&crate::Usage) + Send + Sync + 'static) -> Self {
        self.observer = Some(Observer(Box::new(observer)));
        self
    }

    /// Whether the request asked for chunks.
    pub fn is_stream(&self) -> bool {
        self.is_stream
    }

    /// The whole response. Take no chunk before.
    pub async fn response(mut self) -> Result<Value, ApiError> {
        while future::poll_fn(|context| self.poll_event(context)).await?.is_some() {}
        Ok(self.responder.response(self.usage))
    }

    /// Hands one event to the responder, and tells of which reply. `None` when all have ended.
    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Result<Option<usize>, ApiError>> {
        for _ in 0..self.choices.len() {
            self.choices.rotate_left(1);
            let Some(Choice { index, generation, parser, log_probs }) = self.choices.back_mut() else {
                break;
            };
            let Poll::Ready(Some(event)) = generation.poll_next(context) else { continue };
            let index = *index;
            match event {
                Ok(Event::Token(token)) => {
                    self.responder.push(index, parser.push(&token.text), log_probs.push(&token));
                }
                Ok(Event::Done(reply)) => {
                    self.responder.push(index, parser.finish(), log_probs.finish(&reply.finish));
                    self.responder.end(
                        index,
                        if reply.finish == Finish::Length { Ending::Length } else { Ending::Stop },
                    );
                    self.usage.completion_tokens += u64::from(reply.usage.generated_tokens);
                    if index.is_multiple_of(self.replies_per_prompt) {
                        self.usage.prompt_tokens += u64::from(reply.usage.prompt_tokens);
                        self.usage.cached_tokens += u64::from(reply.usage.cached_tokens);
                    }
                    if let Some(Observer(observer)) = &self.observer {
                        observer(&reply.usage);
                    }
                    self.choices.pop_back();
                }
                Ok(_) => {}
                Err(error) => {
                    self.choices = VecDeque::new();
                    self.owes_usage = false;
                    return Poll::Ready(Err(error.into()));
                }
            }
            return Poll::Ready(Ok(Some(index)));
        }
        if self.choices.is_empty() { Poll::Ready(Ok(None)) } else { Poll::Pending }
    }
}

impl Stream for Completion {
    type Item = Result<Value, ApiError>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while this.chunks.is_empty() {
            match ready!(this.poll_event(context))? {
                Some(index) => this.chunks.extend(this.responder.chunks(index)),
                None if std::mem::take(&mut this.owes_usage) => {
                    this.chunks.push_back(this.responder.usage_chunk(this.usage));
                }
                None => break,
            }
        }
        Poll::Ready(this.chunks.pop_front().map(Ok))
    }
}
