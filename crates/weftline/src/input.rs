//! Tokenizes a request's input, and prepares the grammar and the parser for its reply.

use weftline_chat::ReplyParser;
use weftline_sampling::Matcher;

use crate::{Conversation, Grammar, Markers, Model, Prompt, Result, length};

/// What a request continues.
#[derive(Debug)]
pub(crate) enum RequestInput {
    Chat(Conversation),
    Text(String),
    Ids(Prompt),
    /// An input that is already tokenized and compiled, as when several replies share that work.
    Resolved(Box<Resolved>),
}

/// An input whose tokens fit the context.
#[derive(Clone, Debug)]
pub(crate) struct Tokenized {
    pub prompt: Prompt,
    pub dropped_messages: usize,
    pub parser: ReplyParser,
    /// Special tokens that the parser must see.
    pub delimiters: Vec<u32>,
}

/// All that a reply needs from its input.
#[derive(Debug)]
pub(crate) struct Resolved {
    pub input: Tokenized,
    pub matcher: Option<Matcher>,
}

impl RequestInput {
    /// Tokenizes the input and compiles its grammar. `answer` is what the text of the reply must follow.
    pub fn resolve(self, model: &Model, answer: Option<&Grammar>) -> Result<Resolved> {
        let (input, whole_reply) = match self {
            Self::Resolved(resolved) => return Ok(*resolved),
            Self::Chat(conversation) => Tokenized::chat(model, conversation, answer)?,
            Self::Text(text) => (Tokenized::text(model, &text)?, None),
            Self::Ids(prompt) => (Tokenized::ids(model, prompt)?, None),
        };
        Ok(Resolved { input, matcher: compile(model, answer, whole_reply.as_ref())? })
    }
}

impl Tokenized {
    /// Tokenizes a conversation. Also returns the grammar of the whole reply, if there is one:
    /// reasoning, and then tool calls or `answer`.
    pub fn chat(
        model: &Model,
        conversation: Conversation,
        answer: Option<&Grammar>,
    ) -> Result<(Self, Option<Grammar>)> {
        let (prompt, turn, dropped_messages) = conversation.prompt(model, answer)?;
        Ok((
            Self { prompt, dropped_messages, parser: turn.parser, delimiters: turn.delimiters },
            turn.grammar,
        ))
    }

    pub fn text(model: &Model, text: &str) -> Result<Self> {
        length::check_text(model, text)?;
        let ids = model.tokenizer().encode_with(text, Markers::Anywhere).ids;
        Self::ids(model, model.tokenizer().with_bos(ids).into())
    }

    pub fn ids(model: &Model, prompt: Prompt) -> Result<Self> {
        length::check_ids(model, prompt.ids())?;
        Ok(Self { prompt, dropped_messages: 0, parser: ReplyParser::default(), delimiters: Vec::new() })
    }
}

/// Compiles what a reply must follow: the grammar of the whole reply if it has one, or else `answer`.
pub(crate) fn compile(
    model: &Model,
    answer: Option<&Grammar>,
    whole_reply: Option<&Grammar>,
) -> Result<Option<Matcher>> {
    if let (Some(answer), Some(whole_reply)) = (answer, whole_reply)
        && answer != whole_reply
    {
        // An answer grammar that allows no first token would go unnoticed behind the reasoning.
        model.compile(answer)?;
    }
    whole_reply.or(answer).map(|grammar| model.compile(grammar)).transpose()
}
