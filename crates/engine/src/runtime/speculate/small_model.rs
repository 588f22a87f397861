//! Drafts from a smaller model. It is an engine of its own, so its prefix cache does its rolling back.

use std::time::Duration;

use futures_lite::future;
use weftline_kernels::{BoxFuture, PAGE_TOKENS};
use weftline_sampling::Settings;

use crate::runtime::memory::common_prefix;
use crate::runtime::schedule::Limits;
use crate::{Engine, Prompt, Reply, Request};

pub(crate) struct SmallModel {
    pub engine: Engine,
    /// Its loop, which runs only while it is waited for. `None` once it has ended.
    work: Option<BoxFuture<'static, ()>>,
    /// The tokens that it last went through.
    seen: Vec<u32>,
    /// The target's limits.
    chunk: u32,
    vocabulary: u32,
}

impl SmallModel {
    pub fn new(engine: Engine, work: BoxFuture<'static, ()>, target: &Limits) -> Self {
        Self {
            engine,
            work: Some(work),
            seen: Vec::new(),
            chunk: target.chunk,
            vocabulary: target.vocabulary,
        }
    }

    /// How many of `tokens` it has yet to see.
    pub fn lag(&self, tokens: &[u32]) -> u32 {
        tokens.len() as u32 - common_prefix(&self.seen, tokens)
    }

    /// Evaluates one more chunk of `tokens`. It gives how many were new and their time, or `None` if it failed.
    pub async fn catch_up(&mut self, tokens: &[u32]) -> Option<(u32, Duration)> {
        // The first chunks are short, so that their price is known before much is spent.
        let lag = self.lag(tokens);
        let chunk = (tokens.len() as u32 - lag).max(PAGE_TOKENS).min(self.chunk);
        let end = tokens.len() - lag.saturating_sub(chunk) as usize;
        let usage = self.run(&tokens[..end], Settings::greedy(), 0).await?.usage;
        Some((usage.prompt_tokens - usage.cached_tokens, usage.prefill))
    }

    /// Up to `count` tokens to follow `tokens`; none if it failed.
    pub async fn draft(&mut self, tokens: &[u32], settings: Settings, count: u32) -> Vec<u32> {
        let drafts = self.run(tokens, settings, count).await.into_iter().flat_map(|reply| reply.ids);
        drafts.take_while(|&token| token < self.vocabulary).collect()
    }

    pub fn clear_cache(&mut self) {
        self.seen.clear();
        drop(self.engine.clear_cache());
    }

    async fn run(&mut self, tokens: &[u32], settings: Settings, count: u32) -> Option<Reply> {
        // A recurrent or windowed model must be able to resume before the drafts.
        let prompt = Prompt::new(tokens).boundaries([tokens.len() as u32]);
        let generation =
            self.engine.generate(Request::new(prompt).settings(settings).max_tokens(count)).ok()?;
        let work = async {
            self.work.as_mut()?.await;
            self.work = None;
            None
        };
        let reply = future::or(async { generation.reply().await.ok() }, work).await?;
        self.seen = tokens.to_vec();
        Some(reply)
    }
}
