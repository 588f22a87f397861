//! From messages to a prompt that fits the context.

use weftline_chat::Turn;
use weftline_tokenize::{Encoding, TokenKind};

use crate::{ChatRequest, Grammar, Message, Model, Prompt, Result, Role, Template, Tokenizer};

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
    pub(crate) fn prompt(self, model: &Model, answer: Option<Grammar>) -> Result<(Prompt, Turn, usize)> {
        let (template, tokenizer, context) =
            (model.template()?, model.tokenizer(), model.engine().max_length());
        let encode = |request| Encoded::new(request, answer.clone(), template, tokenizer);
        let whole = encode(self.request)?;
        let leaves =
            |encoded: &Encoded, room: u32| encoded.ids.len() <= context.saturating_sub(room) as usize;
        let Some(room) = self.room.filter(|&room| !leaves(&whole, room)) else {
            return Ok((whole.prompt(template, tokenizer), whole.turn, 0));
        };

        // A turn begins with the user, so no tool's result is parted from its call.
        let (first, messages) = (opening(&whole.request), &whole.request.messages);
        let cuts: Vec<_> =
            (first + 1..messages.len()).filter(|&at| messages[at].role == Role::User).collect();
        let from = |cut| {
            let mut request = whole.request.clone();
            request.messages.drain(first..cut);
            encode(request)
        };
        let too_long = |&cut: &usize| from(cut).is_ok_and(|rest| !leaves(&rest, room.max(context / 2)));
        let cut = cuts.get(cuts.partition_point(too_long)).or(cuts.last()).copied().unwrap_or(first);
        let rest = from(cut)?;
        Ok((rest.prompt(template, tokenizer), rest.turn, cut - first))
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

struct Encoded {
    request: ChatRequest,
    turn: Turn,
    encoding: Encoding,
    /// Those of the encoding, with exactly the BOS that the model wants.
    ids: Vec<u32>,
}

impl Encoded {
    fn new(
        request: ChatRequest,
        answer: Option<Grammar>,
        template: &Template,
        tokenizer: &Tokenizer,
    ) -> Result<Self> {
        let turn = template.turn(&request, answer, tokenizer)?;
        let encoding = turn.prompt.encoding(tokenizer)?;
        Ok(Self { request, turn, ids: tokenizer.with_bos(encoding.ids.clone()), encoding })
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
