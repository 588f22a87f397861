//! What each kind of request makes of the outputs of its steps.

mod logits;
mod reader;
mod writer;

use futures_channel::oneshot;

pub(super) use self::reader::Reader;
pub(super) use self::writer::Writer;
use crate::{Error, Finish, Readout, Reply, Result, Snapshot, Usage};

pub(super) type Answer<T> = oneshot::Sender<Result<T>>;

pub(crate) enum Work {
    Write(Box<Writer>, Answer<Reply>),
    Read(Box<Reader>, Answer<Readout>),
    Pin(Snapshot, Answer<Snapshot>),
}

impl Work {
    /// Sends the result, to a caller who may have left.
    pub fn answer(self, outcome: Result<()>, usage: Usage) {
        match self {
            Self::Write(writer, answer) => {
                let finish = match outcome {
                    Ok(()) => Ok(writer.finish().cloned().unwrap_or(Finish::Length)),
                    Err(Error::Cancelled) => Ok(Finish::Cancelled),
                    Err(error) => Err(error),
                };
                drop(answer.send(finish.map(|finish| writer.into_reply(finish, usage))));
            }
            Self::Read(reader, answer) => drop(answer.send(outcome.map(|()| reader.into_readout(usage)))),
            Self::Pin(snapshot, answer) => drop(answer.send(outcome.map(|()| snapshot))),
        }
    }
}
