//! A request between its two stages: checked and tokenized, but not yet started.

use web_time::Instant;
use weftline_sampling::Matcher;

use super::event_stream::{EventStream, RunningChoice};
use super::log_probs::LogProbQueue;
use super::prompt_scores::PromptScores;
use super::{ApiError, Completion, CompletionInput, CompletionRequest, ContextFile, Encoder, TextOrIds};
use crate::input::{self, Resolved, Tokenized};
use crate::{Error, Grammar, Model, Request, Snapshot, length};

/// The most prompt tokens in all the choices of one request, since each choice has its own copy of its prompt.
const MAX_PROMPT_TOKENS: usize = 1 << 24;

/// A request that is within the limits, with its prompts tokenized.
///
/// Nothing has been copied for each choice yet, and the grammar is not compiled. A server can make the request
/// wait for a thread to compile on, and drop it if the client leaves.
#[derive(Debug)]
#[must_use = "nothing runs until `start`"]
pub struct Prepared {
    snapshot: Option<Snapshot>,
    model: Model,
    request: CompletionRequest,
    encoder: Box<dyn Encoder>,
    prompts: Vec<Tokenized>,
    /// The grammar of a whole chat reply: reasoning, and then tool calls or the constrained answer.
    reply_grammar: Option<Grammar>,
    grammar_bytes: Option<usize>,
    /// The compiled grammar, once [`compile_if_cheap`](Self::compile_if_cheap) has succeeded.
    matcher: Option<Matcher>,
}

impl Prepared {
    pub(super) fn new(
        model: Model,
        snapshot: Option<Snapshot>,
        mut request: CompletionRequest,
        encoder: Box<dyn Encoder>,
    ) -> Result<Self, ApiError> {
        request.check_limits()?;
        // This refusal is not `queue_full`, because trying again would never help.
        let max_requests = model.engine().max_requests();
        if request.choices() > max_requests {
            let limit = format!("the batch and the queue hold {max_requests} replies; ask for fewer");
            return Err(ApiError::invalid("n", limit));
        }

        let mut prompts = Vec::new();
        let mut reply_grammar = None;
        match &request.input {
            CompletionInput::Chat(chat) => {
                let (prompt, grammar) =
                    Tokenized::chat(&model, chat.clone().into(), request.constraint.as_ref())?;
                prompts.push(prompt);
                reply_grammar = grammar;
            }
            CompletionInput::Prompts { prompts: raw_prompts, .. } => {
                for prompt in raw_prompts {
                    prompts.push(match (prompt, &request.suffix) {
                        (TextOrIds::Text(text), None) => Tokenized::text(&model, text)?,
                        (TextOrIds::Ids(ids), None) => Tokenized::ids(&model, ids.clone().into())?,
                        (TextOrIds::Text(prefix), Some(suffix)) => {
                            fim_prompt(&model, &request.context_files, prefix, suffix)?
                        }
                        (TextOrIds::Ids(_), Some(_)) => {
                            return Err(ApiError::unsupported("suffix", " after token ids; send a text"));
                        }
                    });
                }
            }
        }
        if request.suffix.is_some()
            && !request.ignore_eos
            && let Some(fim_tokens) = model.fim_tokens()
        {
            request.stop_token_ids.extend(fim_tokens.stop_tokens());
        }

        let tokens: usize = prompts.iter().map(|tokenized| tokenized.prompt.ids().len()).sum();
        if tokens > MAX_PROMPT_TOKENS / request.n as usize {
            let limit =
                format!("the prompts' tokens times `n` may be at most {MAX_PROMPT_TOKENS}; ask for fewer");
            return Err(ApiError::invalid("n", limit));
        }
        let grammar_bytes = reply_grammar.as_ref().or(request.constraint.as_ref()).map(Grammar::source_len);
        Ok(Self { snapshot, model, request, encoder, prompts, reply_grammar, grammar_bytes, matcher: None })
    }

    /// The tokens of all prompts. A prompt counts once, however many choices it has.
    pub fn prompt_tokens(&self) -> usize {
        self.prompts.iter().map(|tokenized| tokenized.prompt.ids().len()).sum()
    }

    /// The size of the grammar that [`start`](Self::start) has to compile, if there is one.
    pub fn grammar_bytes(&self) -> Option<usize> {
        self.grammar_bytes
    }

    /// Compiles the grammar now if that takes little work, which a short source does not guarantee. Returns
    /// false if the grammar is left for [`start`](Self::start) to compile.
    pub fn compile_if_cheap(&mut self) -> Result<bool, ApiError> {
        // As in `start`, the constraint is also compiled alone, because its faults could hide behind the
        // reasoning. The last grammar is the one that the choices follow.
        let mut grammars: Vec<&Grammar> = self.request.constraint.iter().chain(&self.reply_grammar).collect();
        grammars.dedup();
        let mut matcher = None;
        for grammar in grammars {
            match self.model.grammar_compiler()?.compile_cheaply(grammar) {
                Ok(compiled) => matcher = Some(compiled),
                Err(weftline_sampling::Error::GrammarTooCostly) => return Ok(false),
                Err(error) => return Err(Error::Constraint(error.to_string()).into()),
            }
        }
        self.matcher = matcher;
        Ok(true)
    }

    /// Compiles the grammar once for all the choices, unless that has been done, and starts them together.
    pub fn start(mut self) -> Result<Completion, ApiError> {
        let matcher = match self.matcher.take() {
            Some(matcher) => Some(matcher),
            None => {
                input::compile(&self.model, self.request.constraint.as_ref(), self.reply_grammar.as_ref())?
            }
        };
        let mut requests = Vec::new();
        for prompt in &self.prompts {
            for seed_offset in 0..self.request.n {
                requests.push(self.choice_request(prompt, matcher.clone(), seed_offset));
            }
        }

        let prompt_scores = PromptScores::start(&self.model, &self.request, &self.prompts)?;
        let choices_per_prompt = self.request.n as usize;
        let submitted_at = Instant::now();
        let mut choices = Vec::new();
        for (index, generation) in self.model.stream_all(requests)?.into_iter().enumerate() {
            let prompt_index = index / choices_per_prompt;
            let shown_tokens = &self.prompts[prompt_index].delimiters;
            let mut log_probs = LogProbQueue::new(&self.request, self.model.tokenizer(), shown_tokens);
            let echo = self.echo(prompt_index);
            if let Some(prompt) = &echo {
                log_probs.follow_echo(prompt);
            }
            let choice = RunningChoice::new(index, generation, log_probs, echo);
            choices.push(choice.streaming_calls(self.request.stream, self.encoder.as_ref()));
        }
        Ok(Completion::new(
            &self.request,
            EventStream::new(choices, choices_per_prompt, prompt_scores),
            self.encoder,
            submitted_at,
        ))
    }

    /// The library's request for one choice. `seed_offset` makes the choices of one prompt differ.
    fn choice_request(&self, prompt: &Tokenized, matcher: Option<Matcher>, seed_offset: u32) -> Request {
        let request = &self.request;
        let resolved = Box::new(Resolved { input: prompt.clone(), matcher });
        let mut choice = Request::new(&self.model, input::RequestInput::Resolved(resolved))
            .sampling(|settings| request.sampling.apply(settings))
            .sampling(|settings| settings.seed = settings.seed.wrapping_add(seed_offset.into()))
            .stop_tokens(request.stop_token_ids.iter().copied())
            .ignore_eos(request.ignore_eos);
        for stop in &request.stop {
            choice = choice.stop(stop);
        }
        if let Some(snapshot) = &self.snapshot {
            choice = choice.snapshot(snapshot);
        }
        if let Some(count) = request.max_tokens {
            choice = choice.max_tokens(count);
        }
        if let Some(alternatives) = request.log_probs {
            choice = choice.log_probs(alternatives);
        }
        choice
    }

    /// The text of a prompt, if the request wants its choices to begin with that text.
    fn echo(&self, prompt_index: usize) -> Option<String> {
        let CompletionInput::Prompts { prompts, echo: true } = &self.request.input else { return None };
        Some(match &prompts[prompt_index] {
            TextOrIds::Text(text) => text.clone(),
            TextOrIds::Ids(ids) => self.model.tokenizer().decode(ids),
        })
    }
}

/// The prompt that makes the model fill in the middle between `prefix` and `suffix`.
fn fim_prompt(
    model: &Model,
    files: &[ContextFile],
    prefix: &str,
    suffix: &str,
) -> Result<Tokenized, ApiError> {
    let Some(fim_tokens) = model.fim_tokens() else {
        let remedy = " by this model, which has no tokens to fill in the middle (FIM); use a code model";
        return Err(ApiError::unsupported("suffix", remedy));
    };
    let mut whole_text = [prefix, suffix].concat();
    for file in files {
        whole_text.extend([file.name.as_str(), file.text.as_str(), "\n"]);
    }
    length::check_text(model, &whole_text)?;
    Ok(Tokenized::ids(model, fim_tokens.prompt(model.tokenizer(), files, prefix, suffix).into())?)
}
