//! A tokenizer described as plain data: what both file formats are read into.

use std::borrow::Cow;
use std::collections::HashSet;

/// The values of `tokenizer.ggml.token_type`.
pub(crate) mod token_type {
    pub const NORMAL: i32 = 1;
    pub const UNKNOWN: i32 = 2;
    pub const CONTROL: i32 = 3;
    pub const USER_DEFINED: i32 = 4;
    pub const UNUSED: i32 = 5;
    pub const BYTE: i32 = 6;
}

/// How SentencePiece vocabularies spell a space.
pub(crate) const SPACE_MARK: char = '▁';

pub(crate) struct Spec<'a> {
    /// Each token as the vocabulary spells it, by id.
    pub tokens: Cow<'a, [String]>,
    /// One [`token_type`] per token.
    pub types: Vec<i32>,
    pub spelling: Spelling,
    pub merging: Merging<'a>,
    /// Regular expressions applied in turn; each match and each gap becomes a piece.
    pub splits: Vec<String>,
    pub nfc: bool,
    /// Tokens that swallow the whitespace before them.
    pub strip_before: HashSet<u32>,
    /// Tokens that swallow the whitespace after them.
    pub strip_after: HashSet<u32>,
    pub bos: Option<u32>,
    pub adds_bos: bool,
    pub eos: Option<u32>,
    /// The tokens that follow a whole text, usually EOS or none.
    pub appended: Vec<u32>,
    /// Further ids that the files list as ending a reply.
    pub other_ends: Vec<u32>,
    pub suppressed: Vec<u32>,
}

/// The alphabet of a vocabulary.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Spelling {
    /// One printable character per byte.
    ByteLevel,
    /// Text with spaces as [`SPACE_MARK`], and `<0xAB>` tokens for everything else.
    SpaceMark(SpacePrefix),
}

/// Where a space is put before the text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SpacePrefix {
    Never,
    /// At the start and after every added token.
    Always,
    /// The same, unless the text already starts with one.
    IfAbsent,
    /// At the start only, unless the text already starts with one.
    FirstIfAbsent,
}

pub(crate) enum Merging<'a> {
    /// Pairs merge in the order listed.
    Ranked {
        merges: Vec<(Cow<'a, str>, Cow<'a, str>)>,
        /// A piece that is a vocabulary entry is taken whole.
        whole_pieces: bool,
    },
    /// The pair that forms the best-scoring token merges first.
    Scored(Vec<f32>),
}

/// The byte that a token such as `<0x0A>` stands for.
pub(crate) fn fallback_byte(token: &str) -> Option<u8> {
    let digits = token.strip_prefix("<0x")?.strip_suffix('>')?;
    u8::from_str_radix(digits, 16).ok().filter(|_| digits.len() == 2)
}

/// Parts a merge written as `left right`. The left token may itself be a space.
pub(crate) fn split_merge(merge: &str) -> crate::Result<(&str, &str)> {
    let space = merge.bytes().skip(1).position(|byte| byte == b' ');
    space
        .map(|at| (&merge[..at + 1], &merge[at + 2..]))
        .ok_or_else(|| crate::Error::Damaged(format!("the merge `{merge:.60}` is not a pair")))
}
