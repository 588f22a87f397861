//! Fill in the middle (FIM): the special tokens of a code model, and the prompt that they make.

use crate::Tokenizer;
use crate::gguf::Metadata;
use crate::protocol::ContextFile;

/// The usual names of the prefix, suffix and middle tokens, for a model whose metadata does not give their ids.
const TOKEN_NAMES: [[&str; 3]; 7] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
    ["[PREFIX]", "[SUFFIX]", "[MIDDLE]"],
];
const REPOSITORY_NAMES: [&str; 3] = ["<|repo_name|>", "<repo_name>", "<reponame>"];
const FILE_SEPARATOR_NAMES: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<|file_separator|>"];

/// The tokens with which a model was trained to fill in the middle.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FimTokens {
    prefix: u32,
    suffix: u32,
    middle: u32,
    /// Comes before the name of the repository, in a prompt of several files.
    repository: Option<u32>,
    /// Comes before the name of each file, in a prompt of several files.
    file_separator: Option<u32>,
}

impl FimTokens {
    /// Finds the tokens by their GGUF keys, or else by their usual names.
    pub fn find(metadata: &Metadata, tokenizer: &Tokenizer) -> Option<Self> {
        let by_key = |key: &str| {
            let id: u32 = metadata.get(&format!("tokenizer.ggml.{key}_token_id")).ok()??;
            ((id as usize) < tokenizer.vocab_size()).then_some(id)
        };
        let by_name = |name: &str| tokenizer.special_token_id(name);
        let [prefix, suffix, middle] = all_three(["fim_pre", "fim_suf", "fim_mid"], by_key)
            .or_else(|| all_three(["prefix", "suffix", "middle"], by_key))
            .or_else(|| TOKEN_NAMES.into_iter().find_map(|names| all_three(names, by_name)))?;
        Some(Self {
            prefix,
            suffix,
            middle,
            repository: by_key("fim_rep").or_else(|| REPOSITORY_NAMES.into_iter().find_map(by_name)),
            file_separator: by_key("fim_sep").or_else(|| FILE_SEPARATOR_NAMES.into_iter().find_map(by_name)),
        })
    }

    /// The tokens that end the middle beside EOS, because each begins another part of a prompt.
    pub fn stop_tokens(&self) -> impl Iterator<Item = u32> {
        [self.prefix, self.suffix, self.middle].into_iter().chain(self.file_separator)
    }

    /// The prompt after which the model writes what belongs between `prefix` and `suffix`. Source code may
    /// mention special tokens, so no text becomes one.
    pub fn prompt(
        &self,
        tokenizer: &Tokenizer,
        files: &[ContextFile],
        prefix: &str,
        suffix: &str,
    ) -> Vec<u32> {
        let prefix_part = [vec![self.prefix], tokenizer.encode(prefix)].concat();
        let suffix_part = [vec![self.suffix], encode_without_space_prefix(tokenizer, suffix)].concat();
        let mut ids = self.context(tokenizer, files);
        // Mistral's models read the suffix first, and then simply continue the prefix.
        if tokenizer.token_bytes(self.prefix) == b"[PREFIX]" {
            ids.extend(suffix_part);
            ids.extend(prefix_part);
        } else {
            ids.extend(prefix_part);
            ids.extend(suffix_part);
            ids.push(self.middle);
        }
        tokenizer.with_bos(ids)
    }

    /// The part of a prompt that holds other files, in the repository format of Qwen2.5-Coder. Clients name
    /// neither the repository nor the file that is being edited, so those get placeholders.
    fn context(&self, tokenizer: &Tokenizer, files: &[ContextFile]) -> Vec<u32> {
        let mut ids = Vec::new();
        if files.is_empty() {
            return ids;
        }
        if let Some(repository) = self.repository {
            ids.push(repository);
            ids.extend(tokenizer.encode("project\n"));
        }
        for file in files {
            ids.extend(self.file_separator);
            ids.extend(tokenizer.encode(&format!("{}\n{}\n", file.name, file.text.trim_end_matches('\n'))));
        }
        if let Some(separator) = self.file_separator {
            ids.push(separator);
            ids.extend(tokenizer.encode("file\n"));
        }
        ids
    }
}

fn all_three(names: [&str; 3], find: impl Fn(&str) -> Option<u32>) -> Option<[u32; 3]> {
    Some([find(names[0])?, find(names[1])?, find(names[2])?])
}

/// Encodes `text` without the space that SentencePiece puts before a text, which would shift indentation.
fn encode_without_space_prefix(tokenizer: &Tokenizer, text: &str) -> Vec<u32> {
    let newline = tokenizer.encode("\n");
    let adds_space = newline.first().is_some_and(|&id| tokenizer.token_bytes(id).starts_with(b" "));
    if adds_space {
        let ids = tokenizer.encode(&format!("\n{text}"));
        if let Some(ids) = ids.strip_prefix(newline.as_slice()) {
            return ids.to_vec();
        }
    }
    tokenizer.encode(text)
}
