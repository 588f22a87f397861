//! Chooses the rows of the next step, and builds it.

use std::collections::BTreeMap;

use weftline_kernels::{Input, PlanId, Step};

use super::job::Phase;
use super::running::{Running, Want};
use crate::Stats;
use crate::runtime::inbox::JobId;
use crate::runtime::memory::Memory;
use crate::runtime::work::Work;

/// The bounds on a step, and the widths of its outputs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub plan: PlanId,
    pub lanes: u32,
    /// The rows that a step with prompts in it should have.
    pub chunk: u32,
    pub selected: u32,
    pub repeats: u32,
    pub vocabulary: u32,
    pub hidden_size: u32,
}

/// A step, and whose each of its sequences is.
pub(crate) struct Batch {
    pub step: Step,
    pub entries: Vec<Entry>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Entry {
    pub id: JobId,
    /// Whether its draw needs a mask, which depends on every token before it.
    pub masked: bool,
    /// The position after the last that the step can write.
    pub(super) end: u32,
    pub(super) selected: u32,
}

/// How many tokens each job consumes in a step.
pub(super) struct Choice {
    pub counts: Vec<(JobId, u32)>,
    repeats: u32,
}

/// Every job that wants a single row gets it, so replies keep flowing. Prompts fill the rest, oldest first.
pub(super) fn choose(running: &BTreeMap<JobId, Running>, limits: &Limits) -> Choice {
    let (mut counts, mut prompts, mut repeats) = (Vec::new(), Vec::new(), limits.repeats);
    for (&id, job) in running {
        let want = job.want();
        match want {
            Some(Want::Decode(_) | Want::Feed(1)) => counts.push((id, 1)),
            Some(Want::Feed(rows)) => prompts.push((id, job, rows)),
            None => {}
        }
        repeats = match want {
            _ if job.is_stepwise() => 1,
            Some(Want::Feed(_)) => 1,
            Some(Want::Decode(left)) => repeats.min(left),
            None => repeats,
        };
    }
    counts.iter_mut().for_each(|(_, count)| *count = repeats);

    let singles = counts.len() as u32;
    let mut rows_left = limits.chunk.saturating_sub(singles).max(limits.chunk.div_ceil(2));
    let mut selected_left = limits.selected - singles;
    for (id, job, wanted) in prompts {
        if rows_left == 0 {
            break;
        }
        let (rows, selected) = job.fit(wanted.min(rows_left), selected_left);
        counts.extend((rows > 0).then_some((id, rows)));
        (rows_left, selected_left) = (rows_left - rows, selected_left - selected);
    }
    Choice { counts, repeats }
}

/// Builds the step for a choice that the memory has room for, and books it as submitted.
pub(super) fn build(
    choice: &Choice,
    plan: PlanId,
    running: &mut BTreeMap<JobId, Running>,
    memory: &mut Memory,
    stats: &mut Stats,
) -> Batch {
    let (mut step, mut entries) = (Step::new(plan, Vec::new()), Vec::new());
    step.repeats = choice.repeats;
    for &(id, count) in &choice.counts {
        let running = running.get_mut(&id).expect("it was chosen from these");
        let sequence = running.sequence(count, memory, &mut step.copies);
        let (job, selected) = (&mut running.job, sequence.select.len() as u32);
        let (logits, hidden, constrained) = match &job.work {
            Work::Write(writer, _) => (writer.on_host, false, writer.is_constrained()),
            Work::Read(reader, _) => (reader.reads_logits(), reader.reads_hidden, false),
            Work::Pin(..) => (false, false, false),
        };
        step.read_logits |= logits && selected > 0;
        step.read_hidden |= hidden && selected > 0;
        if job.phase == Phase::Queued {
            job.enter(Phase::Prefill);
            stats.prompt_tokens += u64::from(job.usage.prompt_tokens);
            stats.cached_tokens += u64::from(job.usage.cached_tokens);
        }
        entries.push(Entry {
            id,
            masked: constrained && sequence.draw.is_some(),
            end: running.fed,
            selected,
        });
        step.sequences.push(sequence);
    }
    // Only now may pages be freed: this step still reads them, so none of its sequences may get them.
    for (entry, sequence) in entries.iter().zip(&step.sequences) {
        let running = running.get_mut(&entry.id).expect("it was chosen from these");
        if let Input::Tokens { ids, .. } = &sequence.input {
            running.share(ids.len() as u32, memory);
        }
        running.slide(memory);
    }
    stats.steps += 1;
    Batch { step, entries }
}
