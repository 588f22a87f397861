//! The ways in which model families set their reasoning apart.

#[derive(Clone, Copy, Debug)]
pub(super) struct Tags {
    pub open: &'static str,
    pub close: &'static str,
    /// Tags around the answer that follows.
    pub wrappers: &'static [&'static str],
}

/// What a template's source spells, and the tags that this betrays. The first match counts.
const SIGNS: &[(&str, Tags)] = &[
    ("<|channel>", Tags { open: "<|channel>thought", close: "<channel|>", wrappers: &[] }),
    ("[THINK]", Tags { open: "[THINK]", close: "[/THINK]", wrappers: &[] }),
    (
        "<response></response>",
        Tags { open: "<think>", close: "</think>", wrappers: &["<response>", "</response>"] },
    ),
    ("think>", Tags { open: "<think>", close: "</think>", wrappers: &[] }),
];

impl Tags {
    pub fn of_template(source: &str) -> Option<Self> {
        SIGNS.iter().find(|(sign, _)| source.contains(sign)).map(|&(_, tags)| tags)
    }
}
