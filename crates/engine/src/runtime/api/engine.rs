use std::fmt;
use std::sync::Arc;

use futures_channel::oneshot;
use weftline_kernels::{Device, PlanId, Program};
use weftline_tokenize::Tokenizer;

use crate::runtime::channel::Channel;
use crate::runtime::inbox::{Command, Inbox, JobId};
use crate::runtime::schedule::Job;
use crate::runtime::work::{Answer, Reader, Work, Writer};
use crate::{
    EngineBuilder, Error, Generation, Prompt, Readout, ReadoutRequest, Request, Result, Snapshot, Stats, Task,
};

/// A handle to a running model. Clones share it, and their calls are batched together.
///
/// Every call checks its request at once, so a refusal comes before any output.
#[derive(Clone)]
pub struct Engine(Arc<Link>);

/// Ends the loop when the last handle, task or generation lets go of it.
struct Link {
    inbox: Arc<Inbox>,
    model: Model,
}

/// What requests are checked against.
pub(crate) struct Model {
    /// The most tokens in a sequence.
    pub context: u32,
    /// In endless mode, how many of them attention sees.
    pub kept: Option<u32>,
    pub vocabulary: u32,
    /// 0 if the plan has no hidden states.
    pub hidden_size: u32,
    pub tokenizer: Option<Tokenizer>,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.inbox.send(Command::Exit);
    }
}

impl Engine {
    /// Prepares an engine for `plan` of `program`, whose model has `context_length` positions, on `device`.
    /// This is for a program of your own making; [`Blueprint::engine`](crate::Blueprint::engine) is for a model's.
    pub fn builder(
        program: Arc<Program>,
        plan: PlanId,
        context_length: u32,
        device: &Device,
    ) -> EngineBuilder {
        EngineBuilder::new(program, plan, context_length, device.clone())
    }

    pub(super) fn new(inbox: Arc<Inbox>, model: Model) -> Self {
        Self(Arc::new(Link { inbox, model }))
    }

    /// Starts a reply.
    pub fn generate(&self, request: Request) -> Result<Generation> {
        let (job, generation) = self.generation(request)?;
        self.inbox().submit(vec![job]).map(|()| generation)
    }

    /// Starts all of `requests` in the same step, or none. A prefix that they share is evaluated once.
    pub fn generate_all(&self, requests: impl IntoIterator<Item = Request>) -> Result<Vec<Generation>> {
        let (jobs, generations) = requests.into_iter().map(|r| self.generation(r)).collect::<Result<_>>()?;
        self.inbox().submit(jobs).map(|()| generations)
    }

    /// Starts a pass that reads logits, hidden states or scores.
    pub fn readout(&self, request: ReadoutRequest) -> Result<Task<Readout>> {
        let (job, task) = self.reading(request)?;
        self.inbox().submit(vec![job]).map(|()| task)
    }

    /// Starts all of `requests` in the same step, or none.
    pub fn readout_all(
        &self,
        requests: impl IntoIterator<Item = ReadoutRequest>,
    ) -> Result<Vec<Task<Readout>>> {
        let (jobs, tasks) = requests.into_iter().map(|r| self.reading(r)).collect::<Result<_>>()?;
        self.inbox().submit(jobs).map(|()| tasks)
    }

    /// Evaluates `prompt` and keeps its state for as long as the snapshot lives.
    pub fn snapshot(&self, prompt: impl Into<Prompt>) -> Result<Task<Snapshot>> {
        let prompt = prompt.into();
        self.check(&prompt)?;
        let (job, task) = self.job(1, |id, answer| {
            let snapshot = Snapshot::new(id, prompt.ids.clone(), self.inbox().clone());
            Ok((prompt, Work::Pin(snapshot, answer)))
        })?;
        self.inbox().submit(vec![job]).map(|()| task)
    }

    /// Empties the prefix cache before any later request starts. Snapshots stay. The future need not be
    /// awaited; it is ready once [`stats`](Self::stats) shows this call and all before it.
    pub fn clear_cache(&self) -> impl Future<Output = ()> + use<> {
        let (done, cleared) = oneshot::channel();
        self.inbox().send(Command::ClearCache(done));
        // A loop that has stopped holds no cache either.
        async { cleared.await.unwrap_or(()) }
    }

    /// The most tokens in a prompt and its reply together, or if it is endless, how many of them it sees.
    pub fn context(&self) -> u32 {
        self.0.model.kept.unwrap_or(self.0.model.context)
    }

    /// Whether prompts and replies may run past the [`context`](Self::context).
    pub fn is_endless(&self) -> bool {
        self.0.model.kept.is_some()
    }

    /// The most tokens in a prompt and its reply together, even if it is endless.
    pub fn max_length(&self) -> u32 {
        self.0.model.context
    }

    /// How many requests may be running or waiting before calls fail with [`Error::QueueFull`].
    pub fn max_requests(&self) -> usize {
        self.inbox().limit
    }

    /// Its load and memory.
    pub fn stats(&self) -> Stats {
        self.inbox().stats()
    }

    /// The error that every call now fails with, if the device is lost or the loop has stopped.
    pub fn health(&self) -> Result<()> {
        self.inbox().health()
    }

    pub(super) fn inbox(&self) -> &Arc<Inbox> {
        &self.0.inbox
    }

    fn generation(&self, request: Request) -> Result<(Job, Generation)> {
        self.check(&request.prompt)?;
        let (job, task) = self.job(request.buffer, |_, answer| {
            let (prompt, writer) = Writer::new(request, &self.0.model)?;
            Ok((prompt, Work::Write(Box::new(writer), answer)))
        })?;
        Ok((job, Generation::new(task)))
    }

    fn reading(&self, request: ReadoutRequest) -> Result<(Job, Task<Readout>)> {
        self.check(&request.prompt)?;
        self.job(1, |_, answer| {
            let (prompt, reader) = Reader::new(request, &self.0.model)?;
            Ok((prompt, Work::Read(Box::new(reader), answer)))
        })
    }

    fn job<T>(
        &self,
        buffer: usize,
        work: impl FnOnce(JobId, Answer<T>) -> Result<(Prompt, Work)>,
    ) -> Result<(Job, Task<T>)> {
        let (id, (answer, result)) = (self.inbox().next_id(), oneshot::channel());
        let (prompt, work) = work(id, answer)?;
        let channel = Arc::new(Channel::new(buffer, prompt.ids.len() as u32));
        Ok((Job::new(id, prompt, work, channel.clone()), Task::new(id, self.clone(), channel, result)))
    }

    fn check(&self, prompt: &Prompt) -> Result<()> {
        self.health()?;
        let (ids, Model { context, vocabulary, .. }) = (&prompt.ids, &self.0.model);
        if ids.is_empty() {
            return Err(Error::EmptyPrompt);
        }
        if ids.len() > *context as usize {
            return Err(Error::PromptTooLong { tokens: ids.len(), context: *context });
        }
        if let Some(&token) = ids.iter().find(|&token| token >= vocabulary) {
            return Err(Error::Token { token, vocabulary: *vocabulary });
        }
        if let Some(&position) = prompt.boundaries.iter().find(|&&length| length as usize > ids.len()) {
            return Err(Error::Position { position, end: ids.len() as u32 + 1 });
        }
        match &prompt.snapshot {
            Some(snapshot) if !snapshot.belongs_to(self.inbox()) => Err(Error::ForeignSnapshot),
            Some(snapshot) if ids.strip_prefix(snapshot.ids()).is_none_or(<[u32]>::is_empty) => {
                Err(Error::SnapshotMismatch { tokens: snapshot.ids().len() })
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Engine {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Engine").field("context", &self.context()).finish_non_exhaustive()
    }
}
