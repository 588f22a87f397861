//! A running completion, whose events a protocol's encoder writes as chunks or as one response.

use std::collections::VecDeque;
use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::task::{Context, Poll, ready};

use futures_lite::{Stream, future};
use serde_json::Value;
use web_time::Instant;

use super::event_stream::EventStream;
use super::{ApiError, CompletionEvent, CompletionRequest, FinishReason, TokenLogProbs, TotalUsage};
use crate::{Message, Usage};

/// Writes the response to one request in a protocol's JSON. A request gets either chunks or a whole response.
pub trait Encoder: fmt::Debug + Send + Sync {
    /// The chunks that deliver `event` in a stream. There may be none.
    fn chunks(&mut self, event: CompletionEvent) -> Vec<Value>;

    /// Whether a stream gives each tool call while it is written. If not, it gives only whole calls.
    fn streams_calls(&self) -> bool {
        true
    }

    /// Whether a streamed call that turns out malformed ends the stream with an error. A protocol needs this if
    /// its clients make a whole call out of partial JSON.
    fn fails_on_malformed_call(&self) -> bool {
        false
    }

    /// The chunks that a stream delivers before the `error` that ends it.
    fn failure_chunks(&mut self, _error: &ApiError) -> Vec<Value> {
        Vec::new()
    }

    /// The whole response to a request that is not streamed.
    fn response(&self, choices: Vec<FinishedChoice>, usage: TotalUsage) -> Value;
}

/// All the events of one choice, collected.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct FinishedChoice {
    /// The reasoning, the text and the tool calls.
    pub message: Message,
    /// One entry for each token, if the request asked for log-probabilities.
    pub log_probs: Vec<TokenLogProbs>,
    /// Why the choice ended.
    pub reason: FinishReason,
    /// The token counts and times of this choice alone.
    pub usage: Usage,
}

/// A running request. Read it as a [`Stream`] of chunks, or await its [`response`](Self::response).
/// Dropping it cancels the request.
#[derive(Debug)]
#[must_use = "dropping it cancels the request"]
pub struct Completion {
    events: EventStream,
    encoder: Box<dyn Encoder>,
    choice_count: usize,
    is_stream: bool,
    streams_usage: bool,
    /// Chunks that are encoded but not yet delivered, and then the error of a stream that failed.
    chunks: VecDeque<Result<Value, ApiError>>,
    observer: Option<Observer>,
    submitted_at: Instant,
}

/// The function that [`Completion::on_event`] was given.
struct Observer(Box<ObserveEvent>);

type ObserveEvent = dyn Fn(&Result<CompletionEvent, ApiError>) + Send + Sync;

impl fmt::Debug for Observer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Observer")
    }
}

impl Completion {
    pub(super) fn new(
        request: &CompletionRequest,
        events: EventStream,
        encoder: Box<dyn Encoder>,
        submitted_at: Instant,
    ) -> Self {
        Self {
            events,
            encoder,
            choice_count: request.choices(),
            is_stream: request.stream,
            streams_usage: request.stream_usage,
            chunks: VecDeque::new(),
            observer: None,
            submitted_at,
        }
    }

    /// Calls `observer` with each event, and with the error if there is one. The observer is dropped after the
    /// completion's last handle to the model.
    pub fn on_event(
        mut self,
        observer: impl Fn(&Result<CompletionEvent, ApiError>) + Send + Sync + 'static,
    ) -> Self {
        self.observer = Some(Observer(Box::new(observer)));
        self
    }

    /// Counts the tokens generated so far. The counter outlives a request that is cancelled and so has no usage.
    pub fn token_counter(&self) -> Arc<AtomicUsize> {
        self.events.token_counter.clone()
    }

    /// When the request was handed to the engine. The times in each choice's [`Usage`] begin here.
    pub fn submitted_at(&self) -> Instant {
        self.submitted_at
    }

    /// Whether the request asked for chunks.
    pub fn is_stream(&self) -> bool {
        self.is_stream
    }

    /// Waits for the whole response. The response lacks whatever was read as chunks before this call.
    pub async fn response(mut self) -> Result<Value, ApiError> {
        let empty = FinishedChoice {
            message: Message::assistant(""),
            log_probs: Vec::new(),
            reason: FinishReason::Eos,
            usage: Usage::default(),
        };
        let mut choices = vec![empty; self.choice_count];
        let mut total_usage = TotalUsage::default();
        while let Some(event) = future::poll_fn(|context| self.poll_event(context)).await {
            match event? {
                CompletionEvent::Started { .. } => {}
                CompletionEvent::Delta { choice, parts, log_probs } => {
                    for part in &parts {
                        choices[choice].message.push(part);
                    }
                    choices[choice].log_probs.extend(log_probs);
                }
                CompletionEvent::Finished { choice, reason, usage } => {
                    choices[choice].reason = reason;
                    choices[choice].usage = usage;
                }
                CompletionEvent::Usage(usage) => total_usage = usage,
            }
        }
        Ok(self.encoder.response(choices, total_usage))
    }

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Option<Result<CompletionEvent, ApiError>>> {
        let event = ready!(self.events.poll_next(context));
        if let Some(event) = &event
            && let Some(Observer(observer)) = &self.observer
        {
            observer(event);
        }
        Poll::Ready(event)
    }
}

impl Stream for Completion {
    type Item = Result<Value, ApiError>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while this.chunks.is_empty() {
            match ready!(this.poll_event(context)) {
                Some(Ok(CompletionEvent::Usage(_))) if !this.streams_usage => {}
                Some(Ok(event)) => this.chunks.extend(this.encoder.chunks(event).into_iter().map(Ok)),
                Some(Err(error)) => {
                    this.chunks.extend(this.encoder.failure_chunks(&error).into_iter().map(Ok));
                    this.chunks.push_back(Err(error));
                }
                None => return Poll::Ready(None),
            }
        }
        Poll::Ready(this.chunks.pop_front())
    }
}
