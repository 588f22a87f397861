//! Separates a reply into reasoning, text and tool calls as it streams.

mod reasoning;
mod turn;

use serde_json::Value;

use self::reasoning::Tags;
pub use self::turn::Turn;
use crate::tools::{Form, Stuck, Toolset};
use crate::{ToolCall, fresh_id};

/// Mistral's templates take ids of nine letters and digits, and no others.
const CALL_ID_LENGTH: usize = 9;

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Part {
    /// More of the reasoning, without its tags.
    Reasoning(String),
    /// More of the answer.
    Text(String),
    /// A whole call.
    ToolCall(ToolCall),
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Section {
    /// Reasoning may yet begin.
    Start,
    Reasoning,
    #[default]
    Answer,
}

/// What was read last, which decides the white space that is only layout.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum Last {
    #[default]
    Nothing,
    Tag,
    Words,
    Call,
}

/// Parses one reply. The parts join to the same reasoning, text and calls however the reply is cut, and
/// a call that is malformed or unfinished stays text. Get one from [`Template::turn`](crate::Template::turn);
/// the default takes everything as text.
#[derive(Clone, Debug, Default)]
pub struct ReplyParser {
    tags: Option<Tags>,
    toolset: Option<Toolset>,
    /// Whether a grammar holds the answer, which may then quote any delimiter.
    is_structured: bool,
    section: Section,
    last: Last,
    /// Delimiters around the answer, which some models write after they have reasoned.
    wrappers: &'static [&'static str],
    has_called: bool,
    /// Text whose meaning depends on what follows.
    held: String,
    parts: Vec<Part>,
}

impl ReplyParser {
    /// Takes more of the reply, and gives the parts that became certain.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.held.push_str(text);
        self.advance(false)
    }

    /// Ends the reply, and gives what was held back.
    pub fn finish(&mut self) -> Vec<Part> {
        self.advance(true)
    }

    fn advance(&mut self, is_whole: bool) -> Vec<Part> {
        loop {
            let goes_on = match (self.section, self.tags) {
                (Section::Start, Some(tags)) => self.start(tags, is_whole),
                (Section::Reasoning, Some(tags)) => self.reasoning(tags, is_whole),
                _ => self.answer(is_whole),
            };
            if !goes_on {
                return std::mem::take(&mut self.parts);
            }
        }
    }

    fn start(&mut self, tags: Tags, is_whole: bool) -> bool {
        let text = self.held.trim_start();
        if let Some(rest) = text.strip_prefix(tags.open) {
            (self.held, self.section) = (rest.to_owned(), Section::Reasoning);
        } else if is_whole || !tags.open.starts_with(text) {
            self.section = Section::Answer;
        }
        self.section != Section::Start
    }

    fn reasoning(&mut self, tags: Tags, is_whole: bool) -> bool {
        if self.last != Last::Words {
            self.held.drain(..self.held.len() - self.held.trim_start().len());
        }
        let (at, close) = find(&self.held, &[tags.close], is_whole);
        let blank = self.emit_words(at, Part::Reasoning);
        if close.is_some() {
            self.held.drain(..blank + tags.close.len());
            (self.section, self.last) = (Section::Answer, Last::Tag);
            self.wrappers = if self.is_structured { &[] } else { tags.wrappers };
        }
        close.is_some()
    }

    fn answer(&mut self, is_whole: bool) -> bool {
        if self.last == Last::Tag {
            self.held.drain(..self.held.len() - self.held.trim_start_matches('\n').len());
        }
        let delimiters = [self.openers(), self.wrappers].concat();
        let (at, delimiter) = find(&self.held, &delimiters, is_whole);
        if delimiters.is_empty() {
            self.emit(at, Part::Text);
            return false;
        }
        let blank = self.emit_words(at, Part::Text);
        match delimiter {
            Some(wrapper) if self.wrappers.contains(&wrapper) => {
                drop(self.held.drain(..blank + wrapper.len()))
            }
            Some(opener) if self.openers().contains(&opener) => return self.calls(blank, opener, is_whole),
            Some(_) => {}
            None if is_whole && self.last != Last::Call => self.emit(blank, Part::Text),
            None => {}
        }
        delimiter.is_some()
    }

    /// What could begin a call here.
    fn openers(&self) -> &'static [&'static str] {
        let Some(Toolset { form, .. }) = self.toolset else { return &[] };
        let must_lead = self.is_structured || form == Form::Llama;
        if must_lead && self.last == Last::Words { &[] } else { form.openers() }
    }

    /// Reads the calls that `opener` begins, after `blank` bytes of white space.
    fn calls(&mut self, blank: usize, opener: &str, is_whole: bool) -> bool {
        let Some(toolset) = &self.toolset else { return false };
        match toolset.read(&self.held[blank..], opener, is_whole) {
            Err(Stuck::NeedsMore) => return false,
            Err(Stuck::Malformed) => self.emit(blank + opener.len(), Part::Text),
            Ok((calls, length)) => {
                for (name, arguments) in calls {
                    if toolset.is_parallel || !self.has_called {
                        let arguments = Value::Object(arguments).to_string();
                        self.parts.push(Part::ToolCall(ToolCall::new(
                            fresh_id(CALL_ID_LENGTH),
                            name,
                            arguments,
                        )));
                    }
                    self.has_called = true;
                }
                self.held.drain(..blank + length);
                self.last = Last::Call;
            }
        }
        true
    }

    /// Emits the first `length` bytes but for their final white space, and gives the length of that.
    fn emit_words(&mut self, length: usize, part: fn(String) -> Part) -> usize {
        let words = self.held[..length].trim_end().len();
        self.emit(words, part);
        length - words
    }

    fn emit(&mut self, length: usize, part: fn(String) -> Part) {
        if length > 0 {
            self.parts.push(part(self.held.drain(..length).collect()));
            self.last = Last::Words;
        }
    }
}

/// Where the first delimiter is, and which. With none, where one could still begin, or else the end.
fn find(text: &str, delimiters: &[&'static str], is_whole: bool) -> (usize, Option<&'static str>) {
    let found = text.char_indices().find_map(|(at, _)| {
        let whole = delimiters.iter().copied().find(|delimiter| text[at..].starts_with(delimiter));
        let is_begun = !is_whole && delimiters.iter().any(|delimiter| delimiter.starts_with(&text[at..]));
        (whole.is_some() || is_begun).then_some((at, whole))
    });
    found.unwrap_or((text.len(), None))
}
