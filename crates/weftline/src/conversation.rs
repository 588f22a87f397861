//! From messages to a prompt that fits the context.

use weftline_chat::Turn;
use weftline_tokenize::{Encoding, TokenKind};

use crate::{ChatRequest, Error, Grammar, Message, Model, Prompt, Result, Role, Template, Tokenizer, length};

/// What [`Model::chat`](crate::Model::chat) replies to. It converts from a string, which is one message
/// from the user, from a list of [`Message`]s, and from a [`ChatRequest`].
#[derive(Clone, Debug)]
pub struct Conversation {
    pub(crate) request: ChatRequest,
    /// The tokens to keep free for the reply, if turns may be dropped.
    pub(crate) room: Option<u32>,
}

impl From<ChatRequest> for Conversation {
    fn from(request: ChatRequest) -> Self {
        Self { request, room: None }
    }
}

macro_rules! convert {
    ($($type:ty),* => |$from:ident| $messages:expr) => {$(
        impl From<$type> for Conversation {
            fn from($from: $type) -> Self {
                ChatRequest::new($messages).into()
            }
        }
    )*};
}

convert!(&str, &String, String => |text| [Message::user(text)]);
convert!(&[Message], &Vec<Message> => |messages| messages.iter().cloned());
convert!(Vec<Message> => |messages| messages);

impl<const N: usize> From<[Message; N]> for Conversation {
    fn from(messages: [Message; N]) -> Self {
        ChatRequest::new(messages).into()
    }
}

impl Conversation {
    pub(crate) fn set_system(&mut self, instructions: String) {
        self.request.messages.splice(..opening(&self.request), [Message::system(instructions)]);
    }

    /// The prompt, how to constrain and read its reply, and how many messages were dropped to make it fit.
    pub(crate) fn prompt(self, model: &Model, answer: Option<&Grammar>) -> Result<(Prompt, Turn, usize)> {
        let whole = Encoded::new(&self.request, answer, model);
        let (encoded, dropped_messages) = match self.room {
            Some(room) if is_too_long(&whole, room, model) => self.drop_oldest_turns(room, answer, model)?,
            _ => (whole?, 0),
        };
        let prompt = encoded.prompt(model.template()?, model.tokenizer());
        Ok((prompt, encoded.turn, dropped_messages))
    }

    /// Drops the fewest turns that free `room` tokens and half the context, or else all but the last turn.
    /// It gives the rest, and the number of messages dropped.
    fn drop_oldest_turns(
        &self,
        room: u32,
        answer: Option<&Grammar>,
        model: &Model,
    ) -> Result<(Encoded, usize)> {
        let room = room.max(model.engine().max_length() / 2);
        let messages = &self.request.messages;
        let first = opening(&self.request);
        let encode_from = |cut: usize| {
            let mut request = self.request.clone();
            request.messages.drain(first..cut);
            Encoded::new(&request, answer, model)
        };
        // A turn begins with the user, so no tool's result is parted from its call.
        let cuts: Vec<usize> =
            (first + 1..messages.len()).filter(|&at| messages[at].role == Role::User).collect();
        let fitting = cuts.partition_point(|&cut| is_too_long(&encode_from(cut), room, model));
        let cut = cuts.get(fitting).or(cuts.last()).copied().unwrap_or(first);
        Ok((encode_from(cut)?, cut - first))
    }
}

/// Whether a conversation leaves less than `room` tokens of the context for its reply.
fn is_too_long(encoded: &Result<Encoded>, room: u32, model: &Model) -> bool {
    match encoded {
        Ok(encoded) => encoded.ids.len() > model.engine().max_length().saturating_sub(room) as usize,
        Err(error) => matches!(error, Error::ContextExceeded { .. }),
    }
}

/// The number of system messages that a conversation opens with.
fn opening(request: &ChatRequest) -> usize {
    request
        .messages
        .iter()
        .take_while(|message| matches!(message.role, Role::System | Role::Developer))
        .count()
}

/// A conversation that fits the context, rendered and tokenized.
struct Encoded {
    turn: Turn,
    encoding: Encoding,
    /// Those of the encoding, with exactly the BOS that the model wants.
    ids: Vec<u32>,
}

impl Encoded {
    fn new(request: &ChatRequest, answer: Option<&Grammar>, model: &Model) -> Result<Self> {
        let tokenizer = model.tokenizer();
        let turn = model.template()?.turn(request, answer.cloned(), tokenizer)?;
        length::check_text(model, turn.prompt.text())?;
        let encoding = turn.prompt.encoding(tokenizer)?;
        let ids = tokenizer.with_bos(encoding.ids.clone());
        length::check_ids(model, &ids)?;
        Ok(Self { turn, encoding, ids })
    }

    fn prompt(&self, template: &Template, tokenizer: &Tokenizer) -> Prompt {
        let boundaries = self.boundaries(template, tokenizer);
        Prompt::new(self.ids.clone()).boundaries(boundaries)
    }

    /// Where the likeliest later prompts part from this one: another conversation under the same system
    /// prompt, an edit of the last message, another question on its document, and the next turn. Templates
    /// rewrite earlier turns in ways of their own, so each is found by rendering such a prompt.
    fn boundaries(&self, template: &Template, tokenizer: &Tokenizer) -> Vec<u32> {
        const OTHER: &str = "\u{2042}";
        let messages = &self.turn.request.messages;
        let last_user = messages.iter().rposition(|message| message.role == Role::User).unwrap_or(0);
        let turn = [Message::assistant(OTHER), Message::user(OTHER)];
        let question = messages.get(last_user).and_then(document).map(|text| [Message::user(text + OTHER)]);
        let futures =
            [(opening(&self.turn.request), &turn[1..]), (last_user, &turn[1..]), (messages.len(), &turn[..])];
        let futures = futures.into_iter().chain(question.iter().map(|question| (last_user, &question[..])));

        let shared_with = |(kept, added): (usize, &[Message])| {
            let mut request = self.turn.request.clone();
            request.messages.splice(kept.., added.iter().cloned());
            self.shared_tokens(template.render(&request).ok()?.text(), tokenizer)
        };
        let mut boundaries: Vec<_> = futures.filter_map(shared_with).collect();
        boundaries.sort_unstable();
        boundaries.dedup();
        boundaries
    }

    /// How many of the ids the prompt of the text `other` would begin with, if any.
    fn shared_tokens(&self, other: &str, tokenizer: &Tokenizer) -> Option<u32> {
        let bytes = self.turn.prompt.text().bytes().zip(other.bytes()).take_while(|(a, b)| a == b).count();
        let Encoding { ids, offsets, .. } = &self.encoding;
        let last = offsets.partition_point(|token| token.end <= bytes).checked_sub(1)?;
        // A last token of text may merge with whatever follows it there.
        let tokens = last + usize::from(tokenizer.token_kind(ids[last]) != TokenKind::Text);
        let tokens = (tokens + self.ids.len()).saturating_sub(ids.len());
        (tokens > 0).then_some(tokens as u32)
    }
}

/// All of a message before its last paragraph, if that is long enough to be worth a checkpoint.
fn document(message: &Message) -> Option<String> {
    const LEAST_BYTES: usize = 1024;
    let text = message.content.as_deref()?.trim_end();
    let end = ["\n\n", "\n\r\n"].into_iter().filter_map(|gap| Some(text.rfind(gap)? + gap.len())).max()?;
    (end >= LEAST_BYTES).then(|| text[..end].to_owned())
}
