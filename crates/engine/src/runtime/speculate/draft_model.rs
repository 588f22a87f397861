//! Drafts from a smaller model. The draft model runs in an engine of its own, so its prefix cache rolls back
//! rejected drafts.

use std::time::Duration;

use futures_lite::future;
use weftline_kernels::{BoxFuture, PAGE_TOKENS};
use weftline_sampling::Settings;

use crate::runtime::kv_cache::common_prefix;
use crate::runtime::schedule::StepLimits;
use crate::{Engine, Prompt, Reply, Request};

pub(crate) struct DraftModel {
    pub engine: Engine,
    /// The draft engine's loop, which runs only while a draft is awaited. It is `None` once it has ended.
    engine_loop: Option<BoxFuture<'static, ()>>,
    /// The tokens of the draft model's last prompt.
    seen: Vec<u32>,
    target_chunk: u32,
    target_vocabulary: u32,
}

impl DraftModel {
    pub fn new(engine: Engine, engine_loop: BoxFuture<'static, ()>, target: &StepLimits) -> Self {
        Self {
            engine,
            engine_loop: Some(engine_loop),
            seen: Vec::new(),
            target_chunk: target.chunk,
            target_vocabulary: target.vocabulary,
        }
    }

    /// How many of `tokens` the draft model has yet to prefill.
    pub fn lag(&self, tokens: &[u32]) -> u32 {
        tokens.len() as u32 - common_prefix(&self.seen, tokens)
    }

    /// Prefills one more chunk of `tokens`. Gives how many tokens that computed and how long it took, or
    /// `None` if it failed.
    pub async fn catch_up(&mut self, tokens: &[u32]) -> Option<(u32, Duration)> {
        let done = common_prefix(&self.seen, tokens);
        // The first chunks are short, so that their cost is known before much time is spent.
        let chunk = done.max(PAGE_TOKENS).min(self.target_chunk);
        let end = tokens.len().min((done + chunk) as usize);
        let usage = self.generate(&tokens[..end], Settings::greedy(), 0).await?.usage;
        Some((usage.prompt_tokens - usage.cached_tokens, usage.prefill))
    }

    /// Up to `length` tokens to follow `tokens`. There are none if the draft model failed.
    pub async fn draft(&mut self, tokens: &[u32], settings: Settings, length: u32) -> Vec<u32> {
        let Some(reply) = self.generate(tokens, settings, length).await else { return Vec::new() };
        reply.ids.into_iter().take_while(|&token| token < self.target_vocabulary).collect()
    }

    pub fn clear_cache(&mut self) {
        self.seen.clear();
        drop(self.engine.clear_cache());
    }

    async fn generate(&mut self, tokens: &[u32], settings: Settings, max_tokens: u32) -> Option<Reply> {
        // A recurrent or sliding-window model needs a checkpoint before the drafts, in order to resume there.
        let prompt = Prompt::new(tokens).boundaries([tokens.len() as u32]);
        let request = Request::new(prompt).settings(settings).max_tokens(max_tokens);
        let generation = self.engine.generate(request).ok()?;
        let run_engine = async {
            self.engine_loop.as_mut()?.await;
            self.engine_loop = None;
            None
        };
        let reply = future::or(async { generation.reply().await.ok() }, run_engine).await?;
        self.seen = tokens.to_vec();
        Some(reply)
    }
}
