use std::fmt;
use std::sync::Arc;

use crate::runtime::inbox::{Command, Inbox, JobId};

/// The tokens that a request starts from, and how they may be cached. A `Vec<u32>` converts into one.
#[derive(Clone, Debug)]
pub struct Prompt {
    pub(crate) ids: Vec<u32>,
    pub(crate) boundaries: Vec<u32>,
    pub(crate) snapshot: Option<Snapshot>,
    pub(crate) cached: bool,
}

impl Prompt {
    /// A prompt of exactly these tokens; no BOS is added.
    pub fn new(ids: impl Into<Vec<u32>>) -> Self {
        Self { ids: ids.into(), boundaries: Vec::new(), snapshot: None, cached: true }
    }

    /// The lengths of prefixes that later prompts are likely to share, such as the ends of messages.
    /// Recurrent and windowed layers can resume only where their state was kept, and it is kept here.
    #[must_use]
    pub fn boundaries(mut self, lengths: impl IntoIterator<Item = u32>) -> Self {
        self.boundaries = lengths.into_iter().collect();
        self
    }

    /// Continues from `snapshot`. The prompt must begin with its tokens, and add at least one.
    #[must_use]
    pub fn snapshot(mut self, snapshot: &Snapshot) -> Self {
        self.snapshot = Some(snapshot.clone());
        self
    }

    /// Whether to read and fill the prefix cache, as by default.
    #[must_use]
    pub fn cached(mut self, cached: bool) -> Self {
        self.cached = cached;
        self
    }

    /// Its tokens.
    pub fn ids(&self) -> &[u32] {
        &self.ids
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self::new(ids)
    }
}

impl From<&[u32]> for Prompt {
    fn from(ids: &[u32]) -> Self {
        Self::new(ids)
    }
}

/// An evaluated prefix that any number of requests can continue from, at once. Dropping the last clone
/// frees it.
#[derive(Clone)]
pub struct Snapshot(Arc<Pinned>);

struct Pinned {
    id: JobId,
    ids: Vec<u32>,
    inbox: Arc<Inbox>,
}

impl Snapshot {
    pub(crate) fn new(id: JobId, ids: Vec<u32>, inbox: Arc<Inbox>) -> Self {
        Self(Arc::new(Pinned { id, ids, inbox }))
    }

    /// The tokens that it holds.
    pub fn ids(&self) -> &[u32] {
        &self.0.ids
    }

    /// A prompt of its tokens and then `more`, which continues from it.
    pub fn extend(&self, more: &[u32]) -> Prompt {
        Prompt::new([self.ids(), more].concat()).snapshot(self)
    }

    pub(crate) fn id(&self) -> JobId {
        self.0.id
    }

    pub(crate) fn belongs_to(&self, inbox: &Arc<Inbox>) -> bool {
        Arc::ptr_eq(&self.0.inbox, inbox)
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.inbox.send(Command::Unpin(self.id));
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Snapshot").field("tokens", &self.ids().len()).finish_non_exhaustive()
    }
}
