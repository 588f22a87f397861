//! Checks and rewrites a template's source before it is parsed.

use std::ops::Range;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Error, ErrorKind};

/// The most words and operators in one tag, and the most `elif` tags in a template. Each makes the syntax
/// tree deeper. The parser has no limit on that depth, and would overflow the stack.
const MAX_LINKS: usize = 400;
/// The longest identifier. A lookup counts as one step, however long the name is.
const MAX_NAME_BYTES: usize = 256;

pub(super) fn syntax() -> Result<SyntaxConfig, Error> {
    SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()
}

pub(super) fn refuse<T>(why: impl Into<String>) -> Result<T, Error> {
    Err(Error::new(ErrorKind::SyntaxError, why.into()))
}

fn tokens(source: &str) -> Result<Vec<(Token<'_>, Range<usize>)>, Error> {
    let placed = tokenize(source, false, syntax()?)
        .map(|next| next.map(|(token, span)| (token, span.start_offset as usize..span.end_offset as usize)));
    placed.collect()
}

/// The byte range of each string literal, without its quotes, in source order.
pub(super) fn literals(source: &str) -> Result<Vec<Range<usize>>, Error> {
    let quoted = tokens(source)?.into_iter().filter(|(it, _)| matches!(it, Token::Str(_) | Token::String(_)));
    Ok(quoted.map(|(_, place)| place.start + 1..place.end - 1).collect())
}

/// Checks the source against the limits, and returns the text to give minijinja's parser.
pub(super) fn prepare(source: &str) -> Result<String, Error> {
    use Token::*;
    let mut prepared = std::string::String::new();
    let mut copied = 0;
    let mut links = 0;
    let mut branches = 0;
    for pair in tokens(source)?.windows(2) {
        let (previous, _) = &pair[0];
        let (token, place) = &pair[1];
        links = match token {
            VariableStart | BlockStart | VariableEnd | BlockEnd | TemplateData(_) => 0,
            Str(_) | String(_) | Int(_) | Int128(_) | Float(_) => links,
            Comma | Colon | ParenClose | BracketClose | BraceOpen | BraceClose => links,
            Mul => links + 2,
            _ => links + 1,
        };
        branches += usize::from(matches!((previous, token), (BlockStart, Ident("elif"))));
        if links.max(branches) > MAX_LINKS {
            return refuse(format!(
                "it has over {MAX_LINKS} words and operators in one tag, or as many `elif` tags"
            ));
        }
        let replacement = match (previous, token) {
            (_, Ident(name)) if name.len() > MAX_NAME_BYTES => {
                return refuse(format!("it has a name of over {MAX_NAME_BYTES} bytes"));
            }
            // transformers' `generation` block only marks text for training.
            (BlockStart, Ident("generation")) => "with",
            (BlockStart, Ident("endgeneration")) => "endwith",
            (ParenOpen | Comma, Mul) => continue,
            // The compiler works out constant products, however long, with no limit on its steps. A factor
            // that it cannot work out leaves them to the interpreter.
            (_, Mul) => "* (1 | abs) *",
            _ => continue,
        };
        prepared.extend([&source[copied..place.start], replacement]);
        copied = place.end;
    }
    Ok(prepared + &source[copied..])
}
