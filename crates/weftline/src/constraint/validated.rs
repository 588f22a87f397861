//! Holds each token back until the JSON value that it may end has been validated.
//!
//! A value is validated with the mask that follows its last token. So the next token proves it valid. A reply that
//! is cut short has no next mask, and is validated here.

use std::task::{Poll, ready};

use weftline_sampling::Matcher;

use crate::{Error, Event, Finish, Reply, Result, Token};

/// Delays the tokens of a reply by one. If the reply fails, its last token is not delivered.
#[derive(Debug)]
pub(crate) struct ValidatedEvents {
    /// The matcher as it was before the reply's first token.
    matcher: Matcher,
    held: Option<Token>,
    /// The end of a valid reply, which waits while the last token is delivered.
    end: Option<Reply>,
}

impl ValidatedEvents {
    /// `None` if the masks alone enforce the grammar.
    pub fn new(matcher: &Matcher) -> Option<Box<Self>> {
        matcher.validates_values().then(|| Box::new(Self { matcher: matcher.clone(), held: None, end: None }))
    }

    /// The next event for the reader. `poll_event` gives the reply's events without the delay.
    pub fn poll_next(
        &mut self,
        mut poll_event: impl FnMut() -> Poll<Option<Result<Event>>>,
    ) -> Poll<Option<Result<Event>>> {
        loop {
            if let Some(reply) = self.end.take() {
                return Poll::Ready(Some(Ok(Event::Done(reply))));
            }
            let released = match ready!(poll_event()).transpose()? {
                Some(Event::Token(token)) => self.held.replace(token),
                Some(Event::Done(reply)) => {
                    self.validate_end(&reply)?;
                    self.end = Some(reply);
                    self.held.take()
                }
                other => return Poll::Ready(other.map(Ok)),
            };
            if let Some(token) = released {
                return Poll::Ready(Some(Ok(Event::Token(token))));
            }
        }
    }

    fn validate_end(&self, reply: &Reply) -> Result<()> {
        if reply.finish == Finish::End {
            return Ok(());
        }
        let outcome = self.matcher.clone().validate_tokens(&reply.ids);
        outcome.map_err(|cause| Error::Engine(weftline_engine::Error::Constraint(cause.to_string())))
    }
}
