//! The thread that loads a model and then drives its engine.

use std::panic::resume_unwind;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::thread::{self, JoinHandle};

use futures_channel::oneshot;
use futures_lite::FutureExt;
use futures_lite::future::block_on;

use super::{Loaded, load};
use crate::cancel::Flag;
use crate::{Builder, CancelHandle, Error, Model, ModelSource, Result};

/// Shader compilers recurse deeply, so this is what a main thread gets.
const STACK_BYTES: usize = 8 << 20;

impl Builder {
    /// Opens a model, downloading it first if need be.
    pub fn open(self, source: impl Into<ModelSource>) -> Result<Model> {
        self.open_async(source).wait()
    }

    /// Starts to open a model, and returns at once. It needs no async runtime, and blocks none.
    pub fn open_async(self, source: impl Into<ModelSource>) -> Opening {
        let source = source.into();
        let stop = Flag::default();
        let (sender, loaded) = oneshot::channel();
        let stopped = stop.clone();
        let work = move || match block_on(load(self, source, &stopped)) {
            Ok((loaded, engine_loop)) => {
                // If no one is waiting, the handle is dropped here and the loop ends at once.
                drop(sender.send(Ok(loaded)));
                block_on(engine_loop);
            }
            Err(error) => drop(sender.send(Err(error))),
        };
        let thread = thread::Builder::new().name("weftline".into()).stack_size(STACK_BYTES).spawn(work);
        Opening { thread: Some(thread), loaded, stop }
    }
}

/// A model that is being opened, as a future of it. Dropping it cancels the opening.
#[derive(Debug)]
#[must_use = "dropping it cancels the opening"]
pub struct Opening {
    thread: Option<std::io::Result<JoinHandle<()>>>,
    loaded: oneshot::Receiver<Result<Loaded>>,
    stop: Flag,
}

impl Opening {
    /// A handle that cancels it. What has been downloaded is kept for the next try.
    pub fn cancel_handle(&self) -> CancelHandle {
        self.stop.handle()
    }

    /// Blocks this thread until the model is open.
    pub fn wait(self) -> Result<Model> {
        block_on(self)
    }
}

impl Future for Opening {
    type Output = Result<Model>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<Model>> {
        let loaded = ready!(self.loaded.poll(context));
        let thread =
            self.thread.take().expect("an opening is not polled after it ends").map_err(Error::Thread)?;
        let Ok(loaded) = loaded else {
            resume_unwind(thread.join().expect_err("the thread answers unless it panics"));
        };
        let worker = Worker(Some(thread));
        Poll::Ready(loaded.map(|loaded| Model::new(loaded, worker)))
    }
}

impl Drop for Opening {
    fn drop(&mut self) {
        self.stop.raise();
    }
}

/// Joins its thread when dropped, which must be after the engine's last handle.
pub(crate) struct Worker(Option<JoinHandle<()>>);

impl Drop for Worker {
    fn drop(&mut self) {
        // A logits hook can own the last handle, and is dropped on the thread itself.
        if let Some(thread) = self.0.take().filter(|thread| thread.thread().id() != thread::current().id()) {
            // A panic there has already been printed, and has failed every request.
            drop(thread.join());
        }
    }
}

/// Runs `side` on a thread of its own while `main` runs on this one.
pub(super) async fn beside<S: Send, M>(
    side: impl FnOnce() -> S + Send,
    main: impl Future<Output = M>,
) -> Result<(S, M)> {
    thread::scope(|scope| {
        let side = thread::Builder::new().spawn_scoped(scope, side).map_err(Error::Thread)?;
        let main = block_on(main);
        Ok((side.join().unwrap_or_else(|panic| resume_unwind(panic)), main))
    })
}
