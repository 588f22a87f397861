//! The handle to an open model.

use std::fmt;
use std::sync::{Arc, OnceLock};

use weftline_engine::Engine;
use weftline_sampling::{GrammarCompiler, Matcher};

use crate::input::Input;
use crate::open::{Loaded, Worker};
use crate::{
    Builder, Conversation, Device, Error, Generation, Grammar, Prompt, Readout, ReadoutRequest, Request,
    Result, Settings, Snapshot, Stats, Task, Template, Tokenizer,
};

/// An open model. Clones share it, and their calls are batched together. When the last clone, request and
/// generation are dropped, so are its memory and threads.
#[derive(Clone)]
pub struct Model(Arc<Shared>);

struct Shared {
    /// Before the worker, so that the engine is told to stop before its thread is joined.
    loaded: Loaded,
    _worker: Worker,
    /// Built by the first constrained request.
    grammars: OnceLock<Result<GrammarCompiler, weftline_sampling::Error>>,
}

impl Model {
    /// Opens a model with the default options, downloading it first if need be.
    #[cfg(not(target_family = "wasm"))]
    pub fn open(source: impl Into<crate::ModelSource>) -> Result<Self> {
        Self::builder().open(source)
    }

    /// The options for opening a model.
    pub fn builder() -> Builder {
        Builder::default()
    }

    pub(crate) fn new(loaded: Loaded, worker: Worker) -> Self {
        Self(Arc::new(Shared { loaded, _worker: worker, grammars: OnceLock::new() }))
    }

    /// A reply to a string or a history, through the chat template.
    pub fn chat(&self, conversation: impl Into<Conversation>) -> Request {
        Request::new(self, Input::Chat(conversation.into()))
    }

    /// A continuation of `text`, with no template. Names of control tokens in it become those tokens, so
    /// give text from strangers to [`chat`](Self::chat). BOS is added if the model wants it.
    pub fn complete(&self, text: impl Into<String>) -> Request {
        Request::new(self, Input::Text(text.into()))
    }

    /// A continuation of exactly these token ids.
    pub fn generate(&self, ids: impl Into<Prompt>) -> Request {
        Request::new(self, Input::Ids(ids.into()))
    }

    /// Starts all of `requests` in the same step, or none. A prefix that they share is evaluated once.
    /// Each must have been made by this model or a clone of it.
    pub fn stream_all(&self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Generation>> {
        let prepared = requests.into_iter().map(|request| {
            if !Arc::ptr_eq(&request.model.0, &self.0) {
                let fault = "the request was made by another model; start it with that one";
                return Err(Error::Engine(weftline_engine::Error::Invalid(fault.into())));
            }
            request.prepare()
        });
        let (requests, origins): (Vec<_>, Vec<_>) = prepared.collect::<Result<_>>()?;
        let started = self.engine().generate_all(requests)?.into_iter().zip(origins);
        Ok(started.map(|(generation, origin)| Generation::new(generation, origin, self.clone())).collect())
    }

    /// The logits and final-norm hidden states at `positions` of `ids`, from one pass.
    #[cfg(not(target_family = "wasm"))]
    pub fn readout(&self, ids: &[u32], positions: &[u32]) -> Result<Readout> {
        self.readout_async(ReadoutRequest::new(ids, positions.iter().copied()))?.wait()
    }

    /// Starts a pass that reads logits, hidden states or the scores of given tokens.
    pub fn readout_async(&self, request: ReadoutRequest) -> Result<Task<Readout>> {
        Ok(Task::new(self.engine().readout(request)?, self.clone()))
    }

    /// Evaluates `ids` once, so that any number of later calls can continue from there.
    #[cfg(not(target_family = "wasm"))]
    pub fn snapshot(&self, ids: impl Into<Prompt>) -> Result<Snapshot> {
        self.snapshot_async(ids)?.wait()
    }

    /// Starts to take a snapshot.
    pub fn snapshot_async(&self, ids: impl Into<Prompt>) -> Result<Task<Snapshot>> {
        Ok(Task::new(self.engine().snapshot(ids)?, self.clone()))
    }

    /// Forgets earlier prompts and replies before any later request starts. Snapshots stay.
    pub fn clear_cache(&self) {
        drop(self.engine().clear_cache());
    }

    /// Turns text into token ids and back.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.0.loaded.text.tokenizer
    }

    /// The chat template, or why there is none.
    pub fn template(&self) -> Result<&Template> {
        self.0.loaded.text.template()
    }

    /// The sampling settings that its makers recommend, and the usual ones where they are silent.
    pub fn sampling_defaults(&self) -> &Settings {
        &self.0.loaded.defaults
    }

    /// Where it runs, and why.
    pub fn device(&self) -> &Device {
        &self.0.loaded.device
    }

    /// The most tokens in a prompt and its reply together, or if it is endless, how many of them it sees.
    pub fn context(&self) -> u32 {
        self.engine().context()
    }

    /// Whether prompts and replies may run past the context; see [`Builder::endless`].
    pub fn is_endless(&self) -> bool {
        self.engine().is_endless()
    }

    /// The longest context that it was made for.
    pub fn trained_context(&self) -> u32 {
        self.0.loaded.trained_context
    }

    /// The number of logits.
    pub fn vocabulary(&self) -> u32 {
        self.0.loaded.vocabulary
    }

    /// The width of a hidden state.
    pub fn hidden_size(&self) -> u32 {
        self.0.loaded.hidden_size
    }

    /// Its load and memory.
    pub fn stats(&self) -> Stats {
        self.engine().stats()
    }

    /// The error that every call now fails with, if the device is lost.
    pub fn health(&self) -> Result<()> {
        Ok(self.engine().health()?)
    }

    /// The time of each GPU kernel since the last call. Empty without [`Builder::time_kernels`].
    #[cfg(feature = "gpu")]
    pub fn take_timings(&self) -> Vec<crate::Timing> {
        self.0.loaded.gpu.as_ref().map(|gpu| gpu.take_timings()).unwrap_or_default()
    }

    pub(crate) fn compile(&self, grammar: &Grammar) -> Result<Matcher> {
        let compiler =
            self.0.grammars.get_or_init(|| crate::constraint::compiler(self.tokenizer(), self.vocabulary()));
        let matcher = compiler.as_ref().map_err(Clone::clone).and_then(|compiler| compiler.compile(grammar));
        matcher.map_err(|error| Error::Constraint(error.to_string()))
    }

    pub(crate) fn info(&self) -> &crate::decide::ModelInfo {
        &self.0.loaded.info
    }

    pub(crate) fn decides_exactly(&self) -> bool {
        self.0.loaded.decides_exactly
    }

    pub(crate) fn engine(&self) -> &Engine {
        &self.0.loaded.engine
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut model = f.debug_struct("Model");
        model.field("device", &self.device().name).field("context", &self.context()).finish_non_exhaustive()
    }
}
