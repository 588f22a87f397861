//! Computes a grammar's masks on a thread of its own, so that a slow grammar delays only its own request.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use weftline_engine::{Constraint, ResumeHandle};
use weftline_sampling::Matcher;

/// A grammar whose last mask took longer than this counts as slow.
const SLOW_MASK: Duration = Duration::from_millis(2);

/// Slow grammars take turns under this lock. However many there are, they occupy one core together.
static SLOW_GRAMMARS: Mutex<()> = Mutex::new(());

type MaskResult = Result<Arc<[u32]>, String>;

/// The token masks that make one reply follow a grammar.
pub(crate) struct Masks {
    /// The matcher, until the thread starts. A request that is still queued has no thread.
    idle: Option<(Matcher, Receiver<u32>)>,
    /// Sends each sampled token to the thread. Dropping the sender ends the thread.
    tokens: Sender<u32>,
    handover: Arc<Handover>,
}

/// Passes each mask from the thread to the engine loop.
#[derive(Default)]
struct Handover {
    state: Mutex<HandoverState>,
    filled: Condvar,
}

#[derive(Default)]
struct HandoverState {
    mask: Option<MaskResult>,
    /// Wakes the engine. This is present if the engine has stopped waiting for the mask.
    resume: Option<ResumeHandle>,
}

impl Masks {
    pub fn new(matcher: Matcher) -> Self {
        let (tokens, received) = mpsc::channel();
        Self { idle: Some((matcher, received)), tokens, handover: Arc::default() }
    }

    fn start_thread(&mut self) {
        let Some((matcher, tokens)) = self.idle.take() else { return };
        let handover = self.handover.clone();
        let thread = std::thread::Builder::new().name("weftline-grammar".into());
        if let Err(error) = thread.spawn(move || compute_masks(matcher, &tokens, &handover)) {
            self.handover.put(Err(format!("its thread could not start: {error}")));
        }
    }
}

impl Constraint for Masks {
    fn wait_for_mask(&mut self, timeout: Duration, resume: &ResumeHandle) -> bool {
        self.start_thread();
        let waited = self
            .handover
            .filled
            .wait_timeout_while(self.handover.lock(), timeout, |state| state.mask.is_none());
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if state.mask.is_none() {
            state.resume = Some(resume.clone());
        }
        state.mask.is_some()
    }

    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String> {
        let mask = self.handover.lock().mask.take();
        mask.expect("the engine waits for a mask before it takes it").map(Some)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.tokens.send(token).map_err(|_| "its thread has stopped".into())
    }
}

impl Handover {
    fn put(&self, mask: MaskResult) {
        let mut state = self.lock();
        state.mask = Some(mask);
        let resume = state.resume.take();
        drop(state);
        self.filled.notify_one();
        if let Some(resume) = resume {
            resume.resume();
        }
    }

    fn lock(&self) -> MutexGuard<'_, HandoverState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Computes the first mask, and then the mask after each token. The matcher reports its own panics as errors.
fn compute_masks(mut matcher: Matcher, tokens: &Receiver<u32>, handover: &Arc<Handover>) {
    handover.put(matcher.mask().map_err(|error| error.to_string()));
    let mut is_slow = false;
    for token in tokens {
        let turn = is_slow.then(|| SLOW_GRAMMARS.lock());
        // The request may have ended while this thread waited for its turn.
        if Arc::strong_count(handover) == 1 {
            return;
        }
        let began = Instant::now();
        let mask = matcher.accept(token).and_then(|()| matcher.mask());
        is_slow = began.elapsed() > SLOW_MASK;
        drop(turn);
        handover.put(mask.map_err(|error| error.to_string()));
    }
}
