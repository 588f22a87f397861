//! Streams a reply as reasoning, text and tool calls.

use std::collections::VecDeque;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_lite::{Stream, StreamExt};
use weftline_chat::ReplyParser;

use crate::{Event, Generation, Message, Part, Reply, Result};

/// A running reply, as both a blocking [`Iterator`] and an async [`Stream`] of [`Part`]s. Dropping it
/// cancels the reply.
#[derive(Debug)]
#[must_use = "dropping it cancels the request"]
pub struct Parts {
    generation: Generation,
    parser: ReplyParser,
    /// Parts that are parsed but not yet delivered.
    ready: VecDeque<Part>,
    message: Message,
    reply: Option<Reply>,
}

impl Parts {
    pub(crate) fn new(generation: Generation) -> Self {
        let parser = generation.parser();
        let message = Message::assistant("");
        Self { generation, parser, ready: VecDeque::new(), message, reply: None }
    }

    /// The parts so far as one message, ready to join the history.
    pub fn message(&self) -> &Message {
        &self.message
    }

    /// The finish reason and the usage, or `None` while the reply is running.
    pub fn reply(&self) -> Option<&Reply> {
        self.reply.as_ref()
    }

    /// Reads the remaining parts and returns the whole message.
    pub async fn finish(&mut self) -> Result<Message> {
        while self.try_next().await?.is_some() {}
        Ok(self.message.clone())
    }

    /// Blocks this thread until the reply ends, and returns the whole message.
    #[cfg(not(target_family = "wasm"))]
    pub fn wait(&mut self) -> Result<Message> {
        futures_lite::future::block_on(self.finish())
    }
}

impl Stream for Parts {
    type Item = Result<Part>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        loop {
            if let Some(part) = this.ready.pop_front() {
                this.message.push(&part);
                return Poll::Ready(Some(Ok(part)));
            }
            match ready!(this.generation.poll_next(context)).transpose()? {
                None => return Poll::Ready(None),
                Some(Event::Done(reply)) => {
                    this.ready.extend(this.parser.finish());
                    this.reply = Some(reply);
                }
                Some(event) => this.ready.extend(this.parser.push(event.text())),
            }
        }
    }
}

#[cfg(not(target_family = "wasm"))]
impl Iterator for Parts {
    type Item = Result<Part>;

    fn next(&mut self) -> Option<Self::Item> {
        futures_lite::future::block_on(StreamExt::next(self))
    }
}
