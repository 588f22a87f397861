//! The recordings that a runner keeps. At the limit, the least recently used one is evicted.

use std::collections::HashMap;
use std::ops::Index;
use std::sync::Arc;

use web_time::Instant;
use weftline_kernels::{Pool, Result};

use crate::lower::{Bucket, Lowered};
use crate::record::Recording;

/// A part of a step that has a recording of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Part {
    /// The copies within one pool.
    Copies(Pool),
    /// The plan.
    Plan(Bucket),
}

/// A step's index in its submission, and a part of the step.
type Key = (usize, Part);

struct Entry {
    recording: Recording,
    /// Holding the dispatches keeps them in the lowerer's cache.
    _lowered: Arc<Lowered>,
    last_use: u64,
}

pub struct Recordings {
    entries: HashMap<Key, Entry>,
    limit: usize,
    /// Counts the calls of [`ensure`](Self::ensure), which orders the entries by their last use.
    uses: u64,
}

impl Recordings {
    pub fn new(limit: usize) -> Self {
        Self { entries: HashMap::new(), limit, uses: 0 }
    }

    pub fn contains(&self, key: Key) -> bool {
        self.entries.contains_key(&key)
    }

    /// Marks the recording of `key` as used. If there is none, `record` makes it from `lowered`.
    pub fn ensure(
        &mut self,
        key: Key,
        lowered: &Arc<Lowered>,
        record: impl FnOnce() -> Result<Recording>,
    ) -> Result<()> {
        self.uses += 1;
        if let Some(entry) = self.entries.get_mut(&key) {
            entry.last_use = self.uses;
            return Ok(());
        }
        let began = Instant::now();
        self.entries
            .insert(key, Entry { recording: record()?, _lowered: lowered.clone(), last_use: self.uses });
        if let Part::Plan(Bucket { rows, sequences, depth, .. }) = key.1 {
            tracing::debug!(rows, sequences, depth, elapsed = ?began.elapsed(), "recorded a step");
        }

        // Dropping a recording may wait for the device. It comes last, so that the device works during recording.
        if self.entries.len() > self.limit
            && let Some((&oldest, _)) = self.entries.iter().min_by_key(|(_, entry)| entry.last_use)
        {
            self.entries.remove(&oldest);
        }
        Ok(())
    }

    /// Drops every recording. Later steps record again what they need.
    pub fn clear(&mut self, reason: &'static str) {
        if !self.entries.is_empty() {
            tracing::debug!(count = self.entries.len(), reason, "dropping recordings");
            self.entries.clear();
        }
    }
}

impl Index<Key> for Recordings {
    type Output = Recording;

    fn index(&self, key: Key) -> &Recording {
        &self.entries[&key].recording
    }
}
