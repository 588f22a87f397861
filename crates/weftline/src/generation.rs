//! The stream of events of a reply that is being generated.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_lite::{Stream, future};
use weftline_chat::ReplyParser;

use crate::answer_stops::AnswerStops;
use crate::constraint::ValidatedEvents;
use crate::{CancelHandle, Error, Event, Model, Parts, Reply, Result};

/// A reply that is being generated: both a blocking [`Iterator`] and an async [`Stream`] of [`Event`]s.
///
/// First comes prefill progress, then each token, and last [`Event::Done`] or an error. A slow
/// reader pauses its own reply and no other. Dropping a `Generation` cancels its reply within a step.
#[derive(Debug)]
#[must_use = "dropping it cancels the request"]
pub struct Generation {
    /// This field is dropped before the model, whose thread ends only when the engine's last generation is gone.
    events: weftline_engine::Generation,
    summary: RequestSummary,
    _model: Model,
}

/// What a generation keeps of the request that started it.
#[derive(Debug)]
pub(crate) struct RequestSummary {
    pub prompt_ids: Vec<u32>,
    pub dropped_messages: usize,
    pub seed: u64,
    pub parser: ReplyParser,
    pub answer_stops: Option<AnswerStops>,
    pub validated: Option<Box<ValidatedEvents>>,
}

impl Generation {
    pub(crate) fn new(events: weftline_engine::Generation, summary: RequestSummary, model: Model) -> Self {
        Self { events, summary, _model: model }
    }

    /// The tokens that the model was given.
    pub fn prompt_ids(&self) -> &[u32] {
        &self.summary.prompt_ids
    }

    /// How many messages after the opening system messages were left out, under
    /// [`Request::drop_oldest_turns`](crate::Request::drop_oldest_turns).
    pub fn dropped_messages(&self) -> usize {
        self.summary.dropped_messages
    }

    /// The sampling seed, with which the same request gives this reply again.
    pub fn seed(&self) -> u64 {
        self.summary.seed
    }

    /// Parses the reply into reasoning, text and tool calls. The events themselves hold the raw text.
    pub fn parts(self) -> Parts {
        Parts::new(self)
    }

    /// A parser for the text of the events, for a reader that wants both the events and the parts.
    pub fn parser(&self) -> ReplyParser {
        self.summary.parser.clone()
    }

    /// A handle that cancels the reply.
    pub fn cancel_handle(&self) -> CancelHandle {
        CancelHandle::of_request(self.events.cancel_handle())
    }

    /// The next event, or `None` after the last.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        future::poll_fn(|context| Pin::new(&mut *self).poll_next(context)).await
    }

    /// Skips the remaining events and returns the whole reply.
    pub async fn reply(mut self) -> Result<Reply> {
        while let Some(event) = self.next_event().await {
            if let Event::Done(reply) = event? {
                return Ok(reply);
            }
        }
        let misuse = "the reply has already been taken from this generation";
        Err(Error::Engine(weftline_engine::Error::Invalid(misuse.into())))
    }

    /// Blocks this thread until the whole reply is ready.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(self) -> Result<Reply> {
        future::block_on(self.reply())
    }
}

impl Stream for Generation {
    type Item = Result<Event>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Self { events, summary, .. } = self.get_mut();
        let mut poll_event = || poll_with_stops(events, summary.answer_stops.as_mut(), context);
        match &mut summary.validated {
            Some(validated) => validated.poll_next(poll_event),
            None => poll_event(),
        }
    }
}

/// The engine's next event, as `stops` rewrites it.
fn poll_with_stops(
    events: &mut weftline_engine::Generation,
    stops: Option<&mut AnswerStops>,
    context: &mut Context<'_>,
) -> Poll<Option<Result<Event>>> {
    let Some(stops) = stops else {
        return Pin::new(events).poll_next(context).map_err(Into::into);
    };
    loop {
        if let Some(event) = stops.pop() {
            return Poll::Ready(Some(Ok(event)));
        }
        let Some(event) = ready!(Pin::new(&mut *events).poll_next(context)) else {
            return Poll::Ready(None);
        };
        let had_matched = stops.has_matched();
        stops.push(event?);
        if stops.has_matched() && !had_matched {
            events.cancel_handle().cancel();
        }
    }
}

#[cfg(not(target_family = "wasm"))]
impl Iterator for Generation {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        future::block_on(self.next_event())
    }
}
