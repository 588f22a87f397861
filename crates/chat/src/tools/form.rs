//! The ways in which model families write a call.

/// A family's way of writing calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Form {
    /// `<tool_call>{"name": N, "arguments": {…}}</tool_call>`
    Hermes,
    /// `<tool_call><function=N><parameter=K>V</parameter></function></tool_call>`, a part to a line
    Qwen,
    /// `<function name="N"><param name="K">V</param></function>`
    MiniCpm,
    /// `<tool_call>N<arg_key>K</arg_key><arg_value>V</arg_value></tool_call>`
    Glm,
    /// `{"name": N, "parameters": {…}}`, as the whole reply
    Llama,
    /// `[TOOL_CALLS]N[ARGS]{…}`; with `ids`, `[CALL_ID]…` follows the name
    Mistral { ids: bool },
    /// `[TOOL_CALLS][{"name": N, "arguments": {…}}]`
    MistralList,
    /// `<|tool_call>call:N{K:<|"|>V<|"|>}<tool_call|>`
    Gemma,
    /// `<|tool_call_start|>[N(K="V")]<|tool_call_end|>`
    Lfm,
    /// `<|tool_call|>[{"name": N, "arguments": {…}}]`
    Granite,
}

/// What a template's source spells, and the form that this betrays. The first match counts.
const SIGNS: &[(&str, Form)] = &[
    ("<param name=", Form::MiniCpm),
    ("<parameter=", Form::Qwen),
    ("<arg_key>", Form::Glm),
    ("<|tool_call>", Form::Gemma),
    ("<|tool_call_start|>", Form::Lfm),
    ("[CALL_ID]", Form::Mistral { ids: true }),
    ("[ARGS]", Form::Mistral { ids: false }),
    ("[TOOL_CALLS]", Form::MistralList),
    ("<tool_call>", Form::Hermes),
    ("<|tool_call|>", Form::Granite),
    ("List of tools: ", Form::Lfm),
    ("Environment: ipython", Form::Llama),
];

/// Gemma's quotation mark.
pub(super) const GEMMA_QUOTE: &str = "<|\"|>";

impl Form {
    /// The form of a template that shows the model its tools.
    pub fn of_template(source: &str) -> Option<Self> {
        let (_, form) = SIGNS.iter().find(|(sign, _)| source.contains(sign))?;
        source.contains("tools").then_some(*form)
    }

    /// What can begin a call; the usual one first.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Hermes | Self::Qwen | Self::Glm => &["<tool_call>"],
            Self::MiniCpm => &["<function"],
            Self::Llama => &["{", "<|python_tag|>", ";"],
            Self::Mistral { .. } | Self::MistralList => &["[TOOL_CALLS]"],
            Self::Gemma => &["<|tool_call>"],
            Self::Lfm => &["<|tool_call_start|>"],
            Self::Granite => &["<|tool_call|>", "<tool_call>"],
        }
    }

    /// The rest of a call's fixed text, any part of which a vocabulary may have as a control token.
    pub fn delimiters(self) -> &'static [&'static str] {
        match self {
            Self::Hermes => &["</tool_call>"],
            Self::Qwen => &["<function=", "<parameter=", "</parameter>", "</function>", "</tool_call>"],
            Self::MiniCpm => {
                &["<function name=\"", "<param name=\"", "<![CDATA[", "]]>", "</param>", "</function>"]
            }
            Self::Glm => &["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"],
            Self::Mistral { .. } => &["[CALL_ID]", "[ARGS]"],
            Self::Gemma => &[GEMMA_QUOTE, "<tool_call|>"],
            Self::Lfm => &["<|tool_call_end|>"],
            Self::Llama | Self::MistralList | Self::Granite => &[],
        }
    }
}
