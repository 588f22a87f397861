//! Cancellation of a load or a request, from any thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// Cancels one opening or one request, from any thread. The handle keeps no model alive.
#[derive(Clone, Debug)]
pub struct CancelHandle(Target);

#[derive(Clone, Debug)]
enum Target {
    Opening(CancelFlag),
    Request(weftline_engine::CancelHandle),
}

impl CancelHandle {
    pub(crate) fn of_request(handle: weftline_engine::CancelHandle) -> Self {
        Self(Target::Request(handle))
    }

    /// Cancels the work within one step or chunk. A generation then ends with
    /// [`Finish::Cancelled`](crate::Finish::Cancelled) and the text so far, and anything else with
    /// [`Error::Cancelled`](crate::Error::Cancelled). Work that has ended is not affected.
    pub fn cancel(&self) {
        match &self.0 {
            Target::Opening(flag) => flag.raise(),
            Target::Request(handle) => handle.cancel(),
        }
    }
}

/// Tells a model that is being loaded to stop.
#[derive(Clone, Debug, Default)]
pub(crate) struct CancelFlag(Arc<AtomicBool>);

impl CancelFlag {
    pub fn raise(&self) {
        self.0.store(true, Ordering::Relaxed);
    }

    pub fn is_raised(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn handle(&self) -> CancelHandle {
        CancelHandle(Target::Opening(self.clone()))
    }
}
