//! Just enough of Jinja's lexical rules to edit a template's source.

use std::ops::Range;

/// Of the words and operators in one tag, and of the `elif` tags in a template. Each makes the syntax
/// tree deeper, and the parser does not bound that: it would overflow the stack.
const MAX_LINKS: usize = 400;

/// Where a source has block tags and string literals, in order.
#[derive(Default)]
pub(super) struct Layout {
    /// The inside of each `{% … %}`.
    blocks: Vec<Range<usize>>,
    /// The inside of each pair of quotes in a tag.
    pub literals: Vec<Range<usize>>,
    /// The most words and operators in any tag.
    longest_tag: usize,
}

/// Unifies line ends as Jinja does, and turns transformers' `generation` block, which only marks
/// text for training, into a plain scope.
pub(super) fn prepare(source: &str) -> Result<String, String> {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    let Layout { blocks, longest_tag, .. } = scan(&source);
    let branches = blocks.iter().filter(|&block| keyword(&source[block.clone()]).starts_with("elif"));
    if longest_tag.max(branches.count()) > MAX_LINKS {
        return Err(format!(
            "it has over {MAX_LINKS} words and operators in one tag, or as many `elif` tags"
        ));
    }
    for block in blocks.into_iter().rev() {
        if matches!(keyword(&source[block.clone()]), "generation" | "endgeneration") {
            let scope = source[block.clone()].replace("generation", "with");
            source.replace_range(block, &scope);
        }
    }
    Ok(source)
}

fn keyword(block: &str) -> &str {
    block.trim_matches(['-', '+']).trim()
}

/// Where the `endraw` tag begins, in the text after a `raw` tag.
fn raw_length(text: &str) -> usize {
    let is_end = |&at: &usize| {
        let rest = text[at + 2..].trim_start_matches(['-', '+']).trim_start().strip_prefix("endraw");
        rest.is_some_and(|rest| rest.trim_start().trim_start_matches(['-', '+']).starts_with("%}"))
    };
    text.match_indices("{%").map(|(at, _)| at).find(is_end).unwrap_or(text.len())
}

pub(super) fn scan(source: &str) -> Layout {
    let find = |from: usize, what: &str| source[from..].find(what).map_or(source.len(), |at| from + at);
    let mut layout = Layout::default();
    let mut at = find(0, "{");
    while at + 2 < source.len() {
        let resume = match source.as_bytes()[at + 1] {
            b'#' => find(at + 2, "#}"),
            b'{' => scan_tag(source, at + 2, b"}}", &mut layout),
            b'%' => {
                let end = scan_tag(source, at + 2, b"%}", &mut layout);
                layout.blocks.push(at + 2..end);
                if keyword(&source[at + 2..end]) == "raw" { end + raw_length(&source[end..]) } else { end }
            }
            _ => at + 1,
        };
        at = find(resume, "{");
    }
    layout
}

/// Notes the literals of the tag whose inside starts at `at`, and returns where it closes.
fn scan_tag(source: &str, mut at: usize, closer: &[u8], layout: &mut Layout) -> usize {
    let bytes = source.as_bytes();
    let is_in_word =
        |at: usize| bytes[at].is_ascii_alphabetic() || bytes[at] == b'_' || !bytes[at].is_ascii();
    let (mut open_braces, mut links) = (0usize, 0);
    while at < bytes.len() && !(open_braces == 0 && bytes[at..].starts_with(closer)) {
        let is_link =
            if is_in_word(at) { !is_in_word(at - 1) } else { b"([.|+-*/%~<>=".contains(&bytes[at]) };
        links += usize::from(is_link);
        match bytes[at] {
            b'{' => open_braces += 1,
            b'}' => open_braces = open_braces.saturating_sub(1),
            quote @ (b'\'' | b'"') => {
                let start = at + 1;
                at = start;
                while at < bytes.len() && bytes[at] != quote {
                    at += if bytes[at] == b'\\' { 2 } else { 1 };
                }
                layout.literals.push(start..at.min(bytes.len()));
            }
            _ => {}
        }
        at += 1;
    }
    layout.longest_tag = layout.longest_tag.max(links);
    at.min(bytes.len())
}
