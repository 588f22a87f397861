//! The requests that are timed.

use std::hash::{BuildHasher, RandomState};
use std::num::NonZero;
use std::task::Poll;
use std::time::Instant;

use anyhow::{Result, ensure};
use futures_lite::StreamExt;
use futures_lite::future::{block_on, poll_fn};
use weftline::{Event, Generation, Model, Prompt, Settings, Snapshot, Usage};

use super::phase::TimedRun;

/// The length of each sequence's own prompt when several decode together.
const PARALLEL_PROMPT: u32 = 128;

#[derive(Clone, Copy, clap::Args)]
pub struct Sizes {
    /// Prompt tokens to prefill; 0 skips prefill
    #[arg(short, long, value_name = "N", default_value_t = 512)]
    pub prompt: u32,
    /// Tokens to decode in each sequence; 0 skips decode
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    pub generate: u32,
    /// Tokens that are already in the KV cache
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: u32,
    /// Decode N sequences together, each after a prompt of 128 tokens, and give their total speed
    #[arg(long, value_name = "N", default_value = "1")]
    pub parallel: NonZero<u32>,
}

impl Sizes {
    /// The context that the longest sequence needs.
    pub fn context(&self) -> u32 {
        let decode = if self.generate > 0 { self.generate.saturating_add(self.decode_prompt()) } else { 0 };
        self.prompt.saturating_add(1).max(decode).saturating_add(self.depth)
    }

    pub fn without_prefill(self) -> Self {
        Self { prompt: 0, ..self }
    }

    fn decode_prompt(&self) -> u32 {
        if self.parallel.get() > 1 { PARALLEL_PROMPT } else { 1 }
    }
}

pub struct Workload<'a> {
    model: &'a Model,
    sizes: Sizes,
    /// The tokens that are already in the KV cache, which are evaluated once for all runs.
    prefix: Option<Snapshot>,
}

impl<'a> Workload<'a> {
    pub fn new(model: &'a Model, sizes: Sizes) -> Result<Self> {
        let mut workload = Self { model, sizes, prefix: None };
        workload.prefix = workload.evaluate(sizes.depth)?;
        Ok(workload)
    }

    /// Times one prefill, from the request to its first token.
    pub fn prefill(&self) -> Result<TimedRun> {
        let prompt = self.fresh_after(self.prefix.as_ref(), self.sizes.prompt);
        self.time(vec![prompt], self.sizes.prompt, 1, f64::from(self.sizes.prompt))
    }

    /// A prompt for each sequence, already evaluated except for its last token. Each generated token then costs
    /// one token of one step, and the prompts cost nothing.
    pub fn decode_prompts(&self) -> Result<Vec<Prompt>> {
        let prompt = |_| Ok(self.fresh_after(self.evaluate(self.sizes.decode_prompt() - 1)?.as_ref(), 1));
        (0..self.sizes.parallel.get()).map(prompt).collect()
    }

    /// Times the decode of all sequences, from the requests to the last token.
    pub fn decode(&self, prompts: &[Prompt]) -> Result<TimedRun> {
        let tokens = f64::from(self.sizes.generate) * prompts.len() as f64;
        self.time(prompts.to_vec(), 1, self.sizes.generate, tokens)
    }

    /// Times replies to `prompts`. Each must evaluate exactly `evaluated` prompt tokens and generate exactly
    /// `generated`. The speed counts `tokens` for all replies together.
    fn time(&self, prompts: Vec<Prompt>, evaluated: u32, generated: u32, tokens: f64) -> Result<TimedRun> {
        let request = |prompt| {
            let request = self.model.generate(prompt).max_tokens(generated).ignore_eos(true);
            // The default sampling settings are used, whatever the model's own are.
            request.sampling(|settings| *settings = Settings::default()).seed(RandomState::new().hash_one(()))
        };
        let requests: Vec<_> = prompts.into_iter().map(request).collect();
        let began = Instant::now();
        let usages = read_all(self.model.stream_all(requests)?)?;
        let seconds = began.elapsed().as_secs_f64();
        for usage in &usages {
            let computed = usage.prompt_tokens - usage.cached_tokens;
            ensure!(
                computed == evaluated && usage.generated_tokens == generated,
                "a run evaluated {computed} tokens and generated {}, in place of {evaluated} and {generated}; \
                 memory may be short, so try a smaller -d or --parallel",
                usage.generated_tokens
            );
        }
        Ok(TimedRun { tokens_per_second: tokens / seconds, usages })
    }

    /// A snapshot of the prefix followed by `count` random tokens.
    fn evaluate(&self, count: u32) -> Result<Option<Snapshot>> {
        match count {
            0 => Ok(self.prefix.clone()),
            _ => Ok(Some(self.model.snapshot(self.fresh_after(self.prefix.as_ref(), count))?)),
        }
    }

    /// A prompt of `count` random tokens after `prefix`, which bypasses the prefix cache.
    fn fresh_after(&self, prefix: Option<&Snapshot>, count: u32) -> Prompt {
        let random = RandomState::new();
        let vocabulary = u64::from(self.model.vocabulary());
        let ids: Vec<_> = (0..count).map(|index| (random.hash_one(index) % vocabulary) as u32).collect();
        prefix.map_or_else(|| Prompt::new(&ids[..]), |prefix| prefix.extend(&ids)).cached(false)
    }
}

/// Reads all the generations at once, since one that is left unread pauses.
fn read_all(mut generations: Vec<Generation>) -> Result<Vec<Usage>> {
    let mut usages = Vec::new();
    block_on(poll_fn(|context| {
        for generation in &mut generations {
            while let Poll::Ready(Some(event)) = generation.poll_next(context) {
                if let Event::Done(reply) = event? {
                    usages.push(reply.usage);
                }
            }
        }
        if usages.len() == generations.len() { Poll::Ready(anyhow::Ok(())) } else { Poll::Pending }
    }))?;
    Ok(usages)
}
