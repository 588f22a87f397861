//! Turns drawn tokens into a reply, and draws them itself where the device cannot.

use std::sync::Arc;

use weftline_kernels::{Draw, MAX_STOP_TOKENS, MAX_TOP_K};
use weftline_sampling::Sampler;
use weftline_tokenize::{Decoder, StopMatcher};

use super::logits::{check_finite, log_probs, mask_bans};
use crate::runtime::api::{Hook, Model};
use crate::{Constraint, Error, Finish, LogProbs, Prompt, Reply, Request, Result, Token, Usage};

pub(crate) struct Writer {
    /// It observes every token, so that a lane can take over at any point.
    sampler: Sampler,
    /// The most tokens in prompt and reply together.
    pub limit: u32,
    /// Whether it needs the logits of each token.
    pub on_host: bool,
    ends: Vec<u32>,
    log_probs: Option<u32>,
    hook: Option<Box<dyn Hook>>,
    constraint: Option<Box<dyn Constraint>>,
    decoder: Option<Decoder>,
    stop: StopMatcher,
    text: String,
    ids: Vec<u32>,
    finish: Option<Finish>,
}

impl Writer {
    pub fn new(request: Request, model: &Model) -> Result<(Prompt, Self)> {
        let Request { prompt, mut settings, end_tokens: mut ends, log_probs, hook, constraint, .. } = request;
        let &Model { context, vocabulary, .. } = model;
        if let Some(&token) = ends.iter().find(|&&token| token >= vocabulary) {
            return Err(Error::Token { token, vocabulary });
        }
        if let Some(tokenizer) = &model.tokenizer {
            let drawable = |token: &&u32| **token < vocabulary;
            settings.banned.extend(tokenizer.suppressed_ids().iter().filter(drawable));
            if !request.ignore_end {
                ends.extend(tokenizer.end_ids().iter().filter(drawable));
            }
        } else if !request.stop.is_empty() {
            return Err(Error::Invalid("stop strings need a tokenizer; stop on end tokens instead".into()));
        }
        let writer = Self {
            limit: request
                .max_tokens
                .map_or(context, |most| most.saturating_add(prompt.ids.len() as u32).min(context)),
            on_host: hook.is_some() || log_probs.is_some() || settings.candidates(vocabulary) > MAX_TOP_K,
            sampler: Sampler::new(settings, vocabulary, &prompt.ids)?,
            ends,
            log_probs,
            hook,
            constraint,
            decoder: model.tokenizer.as_ref().map(|t| t.decoder().show_tokens(request.shown_tokens)),
            stop: StopMatcher::new(request.stop),
            text: String::new(),
            ids: Vec::new(),
            finish: None,
        };
        Ok((prompt, writer))
    }

    /// Hands the reply over to a lane.
    pub fn start(&self) -> Draw {
        Draw::Start { sampler: Arc::new(self.sampler.clone()), stop: self.lane_stops().to_vec() }
    }

    /// What a draft should draw with, so that it draws what this will.
    pub fn draft_sampler(&self) -> Sampler {
        self.sampler.for_drafts()
    }

    /// The end tokens at which the lane stops by itself. It runs past the others, and past stop strings.
    pub fn lane_stops(&self) -> &[u32] {
        &self.ends[..self.ends.len().min(MAX_STOP_TOKENS)]
    }

    /// Whether each draw waits for the host.
    pub fn needs_host(&self) -> bool {
        self.on_host || self.is_constrained()
    }

    pub fn is_constrained(&self) -> bool {
        self.constraint.is_some()
    }

    pub fn mask(&mut self) -> Result<Option<Arc<[u32]>>> {
        self.constraint.as_mut().map_or(Ok(None), |constraint| constraint.mask().map_err(Error::Constraint))
    }

    /// Draws the token after `tokens` on the host.
    pub fn draw(&mut self, tokens: &[u32], logits: &[f32]) -> Result<(u32, Option<LogProbs>)> {
        let mask = self.mask()?;
        let token = match &mut self.hook {
            None => self.sampler.draw(logits, mask.as_deref())?,
            Some(hook) => {
                check_finite(logits)?;
                let mut changed = logits.to_vec();
                hook(tokens, &mut changed);
                let mask = mask_bans(&mut changed, mask.as_deref());
                let fault =
                    "the logits hook gave NaN or positive infinity; only negative infinity is allowed";
                check_finite(&changed).map_err(|_| Error::Invalid(fault.into()))?;
                self.sampler.draw(&changed, Some(&mask))?
            }
        };
        Ok((token, self.log_probs.map(|top| log_probs(logits, token, top))))
    }

    /// Adds a token to a reply that has not finished.
    pub fn push(&mut self, id: u32, log_probs: Option<LogProbs>) -> Result<Token> {
        self.sampler.observe(id);
        self.ids.push(id);
        let is_end = self.ends.contains(&id);
        if !is_end && let Some(constraint) = &mut self.constraint {
            constraint.accept(id).map_err(Error::Constraint)?;
        }
        let is_last = is_end || self.sampler.position() >= self.limit;
        let mut text = String::new();
        if let Some(decoder) = &mut self.decoder {
            if !is_end {
                text = self.stop.push(&decoder.push(id));
            }
            if is_last {
                text += &self.stop.push(&decoder.finish());
                text += &self.stop.finish();
            }
        }
        self.text += &text;
        self.finish = match self.stop.matched() {
            Some(stop) => Some(Finish::Stop(stop.into())),
            None if is_end => Some(Finish::End),
            None => is_last.then_some(Finish::Length),
        };
        Ok(Token { id, text, log_probs })
    }

    pub fn finish(&self) -> Option<&Finish> {
        self.finish.as_ref()
    }

    pub fn into_reply(self, finish: Finish, usage: Usage) -> Reply {
        Reply { text: self.text, ids: self.ids, finish, usage }
    }
}
