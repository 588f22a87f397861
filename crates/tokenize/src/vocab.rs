//! What each id stands for.

use crate::byte_level;
use crate::spec::{SPACE_MARK, Spec, Spelling, fallback_byte, token_type};

/// The part that a token plays.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TokenKind {
    /// A piece of text, or one byte of it.
    Text,
    /// Structure that readers see, such as `<think>`. Plain text never encodes to it.
    Marker,
    /// Structure that readers do not see, such as `<|im_end|>`. Plain text never encodes to it.
    Control,
    /// Padding, or an id beyond the vocabulary. It has no bytes.
    Unused,
}

/// Tokens that end a reply wherever a vocabulary has them; the listed EOS often does not.
const END_OF_REPLY: &[&str] = &[
    "<|im_end|>",
    "<|endoftext|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|end|>",
    "<end_of_turn>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|EOT|>",
    "<end_of_utterance>",
    "<|return|>",
    "<|call|>",
    "<|flush|>",
    "<|calls|>",
    // A code model writes these when it has finished one file.
    "<|fim_pad|>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<|file_sep|>",
];

/// Tokens that end a reply only where they are special tokens. Other vocabularies have them as text.
const END_OF_REPLY_IF_SPECIAL: &[&str] = &[
    "</s>",
    "<EOT>",
    "_<EOT>",
    "[EOT]",
    "[EOS]",
    "[e~[",
    "<fim-pad>",
    "<fim_pad>",
    "<PAD>",
    "[PAD]",
    "<fim-repo>",
    "<REPO>",
    "<reponame>",
];

/// With either pair in its vocabulary, a model writes `<|end|>` between the messages of one reply.
const HARMONY_ENDS: [[&str; 2]; 2] = [["<|return|>", "<|call|>"], ["<|flush|>", "<|calls|>"]];

/// Turn openers that some converters store as normal tokens.
const START_OF_TURN: &[&str] = &["<|im_start|>", "<start_of_turn>", "<|turn>"];

/// Gemma has these HTML tags as user-defined tokens. They are text, though they look like markers.
const GEMMA_HTML: &[&str] = &[
    "table",
    "caption",
    "thead",
    "tbody",
    "tfoot",
    "tr",
    "th",
    "td",
    "h1",
    "h2",
    "h3",
    "h4",
    "h5",
    "h6",
    "blockquote",
    "strong",
    "em",
    "b",
    "i",
    "u",
    "s",
    "sub",
    "sup",
    "code",
    "a",
    "html",
    "body",
    "img",
    "span",
    "bbox",
    "ul",
    "li",
    "div",
    "iframe",
    "footer",
];

pub(crate) struct Vocab {
    /// Token `i` is `bytes[bounds[i]..bounds[i + 1]]`.
    bytes: Vec<u8>,
    bounds: Vec<usize>,
    kinds: Vec<TokenKind>,
    /// Sorted.
    ends: Vec<u32>,
}

impl Vocab {
    pub fn new(spec: &Spec) -> Self {
        let entries = || spec.tokens.iter().zip(spec.types.iter().copied());
        let has_html =
            entries().any(|(token, stored)| stored == token_type::USER_DEFINED && token == "<blockquote>");
        let has_token = |name: &&str| spec.tokens.iter().any(|token| token == name);
        let is_harmony = HARMONY_ENDS.iter().any(|pair| pair.iter().all(has_token));
        let mut vocab = Self {
            bytes: Vec::new(),
            bounds: vec![0],
            kinds: Vec::with_capacity(spec.tokens.len()),
            ends: spec.eos.iter().chain(&spec.other_ends).copied().collect(),
        };
        for (id, (token, stored)) in (0..).zip(entries()) {
            let mut kind = classify(token, stored, has_html);
            if token.starts_with(['<', '[', '_']) && kind != TokenKind::Unused {
                let named_end = END_OF_REPLY.contains(&token.as_str());
                let special_end =
                    kind != TokenKind::Text && END_OF_REPLY_IF_SPECIAL.contains(&token.as_str());
                if (named_end || special_end) && !(is_harmony && token == "<|end|>") {
                    vocab.ends.push(id);
                }
                let is_bos_or_eos = token.starts_with('<') && [spec.bos, spec.eos].contains(&Some(id));
                let structural = named_end || is_bos_or_eos || START_OF_TURN.contains(&token.as_str());
                if structural && kind == TokenKind::Text {
                    kind = TokenKind::Control;
                }
            }
            vocab.push(token, stored, kind, spec.spelling);
        }
        vocab.ends.sort_unstable();
        vocab.ends.dedup();
        vocab
    }

    fn push(&mut self, token: &str, stored: i32, kind: TokenKind, spelling: Spelling) {
        match (kind, spelling) {
            (TokenKind::Unused, _) => {}
            (TokenKind::Text, Spelling::SpaceMark(_)) => match fallback_byte(token) {
                Some(byte) => self.bytes.push(byte),
                None => {
                    for (index, word) in token.split(SPACE_MARK).enumerate() {
                        self.bytes.extend((index > 0).then_some(b' '));
                        self.bytes.extend_from_slice(word.as_bytes());
                    }
                }
            },
            (TokenKind::Text, Spelling::ByteLevel) if stored != token_type::USER_DEFINED => {
                byte_level::unspell(token, &mut self.bytes);
            }
            _ => self.bytes.extend_from_slice(token.as_bytes()),
        }
        self.bounds.push(self.bytes.len());
        self.kinds.push(kind);
    }

    pub fn len(&self) -> usize {
        self.kinds.len()
    }

    pub fn kind(&self, id: u32) -> TokenKind {
        self.kinds.get(id as usize).copied().unwrap_or(TokenKind::Unused)
    }

    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.bounds.get(id as usize..) {
            Some(&[start, end, ..]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    pub fn ends(&self) -> &[u32] {
        &self.ends
    }
}

/// User-defined tokens are a mixture: markers, but also runs of spaces and words added by a
/// fine-tune. The ones with a bracket are the markers.
fn classify(token: &str, stored: i32, has_html: bool) -> TokenKind {
    match stored {
        _ if token.is_empty() => TokenKind::Unused,
        token_type::UNUSED => TokenKind::Unused,
        token_type::CONTROL | token_type::UNKNOWN => TokenKind::Control,
        token_type::USER_DEFINED if has_html && is_gemma_html(token) => TokenKind::Text,
        token_type::USER_DEFINED if token.len() > 1 && token.contains(['<', '>', '[', ']']) => {
            TokenKind::Marker
        }
        _ => TokenKind::Text,
    }
}

fn is_gemma_html(token: &str) -> bool {
    let name = token.strip_prefix('<').and_then(|rest| rest.strip_suffix('>'));
    name.is_some_and(|name| GEMMA_HTML.contains(&name.trim_start_matches('/')))
}
