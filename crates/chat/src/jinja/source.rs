//! Just enough of Jinja's lexical rules to edit a template's source.

use std::ops::Range;

/// Where a source has block tags and string literals, in order.
#[derive(Default)]
pub(super) struct Layout {
    /// The inside of each `{% … %}`.
    blocks: Vec<Range<usize>>,
    /// The inside of each pair of quotes in a tag.
    pub literals: Vec<Range<usize>>,
}

/// Unifies line ends as Jinja does, and turns transformers' `generation` block, which only marks
/// text for training, into a plain scope.
pub(super) fn prepare(source: &str) -> String {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    for block in scan(&source).blocks.into_iter().rev() {
        if matches!(keyword(&source[block.clone()]), "generation" | "endgeneration") {
            let scope = source[block.clone()].replace("generation", "with");
            source.replace_range(block, &scope);
        }
    }
    source
}

fn keyword(block: &str) -> &str {
    block.trim_matches(['-', '+']).trim()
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
                if keyword(&source[at + 2..end]) == "raw" { find(end, "endraw") } else { end }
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
    let mut open_braces = 0usize;
    while at < bytes.len() && !(open_braces == 0 && bytes[at..].starts_with(closer)) {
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
    at.min(bytes.len())
}
