//! A request between its two stages: checked and tokenized, and not yet started.

use weftline_chat::openai::{ApiError, Input, Request, TextOrIds};
use weftline_sampling::Matcher;

use super::completion::Completion;
use crate::input::{self, Resolved, Tokenized};
use crate::{Grammar, Model, Snapshot};

/// The most prompt tokens in all the replies to one request, each of which has its own copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 1 << 24;

/// A request that is within the limits, with its prompts tokenized. Nothing has been copied for each of its
/// `n` replies yet, and its grammar is not compiled. A server can make it wait for a thread to compile on, and
/// drop it if the client leaves.
#[derive(Debug)]
#[must_use = "nothing runs until `start`"]
pub struct Prepared {
    snapshot: Option<Snapshot>,
    model: Model,
    model_name: String,
    request: Request,
    /// One for each prompt.
    inputs: Vec<Tokenized>,
    /// The grammar of a whole chat reply: reasoning, and then tool calls or the request's answer.
    whole_reply: Option<Grammar>,
    grammar_bytes: Option<usize>,
}

impl Prepared {
    pub(super) fn new(
        model: Model,
        model_name: String,
        snapshot: Option<Snapshot>,
        request: Request,
    ) -> Result<Self, ApiError> {
        // Not `queue_full`, since trying again would never help.
        let places = model.engine().max_requests();
        if request.choices() > places {
            let limit = format!("the batch and the queue hold {places} replies; ask for fewer");
            return Err(ApiError::invalid("n", limit));
        }
        let (inputs, whole_reply) = tokenize(&model, &request)?;
        let tokens: usize = inputs.iter().map(|input| input.prompt.ids().len()).sum();
        if tokens > MAX_PROMPT_TOKENS / request.n as usize {
            let limit =
                format!("the prompts' tokens times `n` may be at most {MAX_PROMPT_TOKENS}; ask for fewer");
            return Err(ApiError::invalid("n", limit));
        }
        let grammar_bytes = whole_reply.as_ref().or(request.answer.as_ref()).map(Grammar::source_len);
        Ok(Self { snapshot, model, model_name, request, inputs, whole_reply, grammar_bytes })
    }

    /// The size of the grammar that [`start`](Self::start) has to compile, if there is one.
    pub fn grammar_bytes(&self) -> Option<usize> {
        self.grammar_bytes
    }

    /// Compiles the grammar, once for all the replies, and starts them together.
    pub fn start(self) -> Result<Completion, ApiError> {
        let matcher = input::compile(&self.model, self.request.answer.as_ref(), self.whole_reply.as_ref())?;
        let mut replies = Vec::new();
        for input in &self.inputs {
            replies.extend((0..self.request.n).map(|index| self.reply(input, matcher.clone(), index)));
        }
        let generations = self.model.stream_all(replies)?;
        Ok(Completion::new(
            &self.request,
            &self.model_name,
            self.model.tokenizer(),
            &self.inputs,
            generations,
        ))
    }

    /// The library's request for reply `index` to one prompt.
    fn reply(&self, input: &Tokenized, matcher: Option<Matcher>, index: u32) -> crate::Request {
        let request = &self.request;
        let resolved = Box::new(Resolved { input: input.clone(), matcher });
        let mut reply = crate::Request::new(&self.model, input::Input::Resolved(resolved))
            .sampling(|settings| request.sampling.apply(settings))
            .sampling(|settings| settings.seed = settings.seed.wrapping_add(index.into()))
            .stop_tokens(request.stop_token_ids.iter().copied())
            .ignore_eos(request.ignore_eos);
        for stop in &request.stop {
            reply = reply.stop(stop);
        }
        if let Some(snapshot) = &self.snapshot {
            reply = reply.snapshot(snapshot);
        }
        if let Some(count) = request.max_tokens {
            reply = reply.max_tokens(count);
        }
        if let Some(top) = request.logprobs {
            reply = reply.log_probs(top);
        }
        reply
    }
}

/// The request's prompts, and for a chat the grammar of the whole reply.
fn tokenize(model: &Model, request: &Request) -> crate::Result<(Vec<Tokenized>, Option<Grammar>)> {
    match &request.input {
        Input::Chat(chat) => {
            let (input, whole_reply) = Tokenized::chat(model, chat.clone().into(), request.answer.as_ref())?;
            Ok((vec![input], whole_reply))
        }
        Input::Prompts { prompts, .. } => {
            let inputs = prompts.iter().map(|prompt| match prompt {
                TextOrIds::Text(text) => Tokenized::text(model, text),
                TextOrIds::Ids(ids) => Tokenized::ids(model, ids.clone().into()),
            });
            Ok((inputs.collect::<crate::Result<_>>()?, None))
        }
    }
}
