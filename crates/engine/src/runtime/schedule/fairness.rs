//! Shares the sequence slots among groups of jobs, so that one request with many choices cannot shut out
//! other requests. A group is the jobs that were submitted in one call.

use std::collections::{BTreeMap, HashMap};

use super::job::Job;
use super::running::RunningJob;
use crate::runtime::inbox::JobId;

/// How many sequence slots each group holds.
pub(super) struct Shares(HashMap<JobId, u32>);

impl Shares {
    pub fn count(running: &BTreeMap<JobId, RunningJob>) -> Self {
        let mut slots = HashMap::new();
        for running in running.values() {
            *slots.entry(running.job.group).or_default() += 1;
        }
        Self(slots)
    }

    fn of_group(&self, job: &Job) -> u32 {
        self.0.get(&job.group).copied().unwrap_or(0)
    }

    /// The job to admit next: among the groups that hold the fewest slots, the first in the queue.
    pub fn next_to_admit<'a>(&self, waiting: &'a BTreeMap<JobId, Job>) -> Option<&'a Job> {
        waiting.values().min_by_key(|job| (self.of_group(job), job.ticket))
    }

    /// The job to preempt first: the youngest of the groups that hold the most slots.
    pub fn next_to_preempt<'a>(&self, running: &'a BTreeMap<JobId, RunningJob>) -> Option<&'a RunningJob> {
        running.values().max_by_key(|running| (self.of_group(&running.job), running.job.id))
    }

    /// The job that should give its slot to a waiting one. Its group must hold at least two slots more
    /// than the waiting job's, or the two groups would only trade places.
    pub fn over_its_share<'a>(
        &self,
        running: &'a BTreeMap<JobId, RunningJob>,
        waiting: &BTreeMap<JobId, Job>,
    ) -> Option<&'a RunningJob> {
        let holder = self.next_to_preempt(running)?;
        let held = self.of_group(&holder.job);
        // The first test spares a search of the queue at every step of a server that is merely full.
        let is_unfair = held >= 2 && held >= self.of_group(self.next_to_admit(waiting)?) + 2;
        is_unfair.then_some(holder)
    }
}
