//! The sentence-transformers pipeline of an embedding model, as metadata that survives conversion to GGUF.
//!
//! A pooling mode that GGUF has a number for goes under `ARCHITECTURE.pooling_type`. Everything else goes
//! under `sentence_transformers.`: `pooling_mode`, `prompt`, `truncate_dim` and `unsupported`. The last names
//! a step that is not implemented. A model with such a step still generates text, and only embedding with it
//! is refused.

use serde::Deserialize;
use serde_json::Value;
use weftline_gguf::Metadata;

use super::files::{OpenFile, parse, read_text};
use crate::model::Result;

const MODULES: &str = "modules.json";

/// Each pooling mode, and the flag that selects it in older files.
const MODE_FLAGS: &[(&str, &str)] = &[
    ("cls", "pooling_mode_cls_token"),
    ("max", "pooling_mode_max_tokens"),
    ("mean", "pooling_mode_mean_tokens"),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    ("weightedmean", "pooling_mode_weightedmean_tokens"),
    ("lasttoken", "pooling_mode_lasttoken"),
];

/// The values of GGUF's `pooling_type`.
const POOLING_TYPES: &[(&str, u32)] = &[("mean", 1), ("cls", 2), ("lasttoken", 3)];

/// One step of the pipeline in `modules.json`.
#[derive(Deserialize)]
struct Module {
    /// The module's Python class, such as `sentence_transformers.models.Pooling`.
    r#type: String,
    /// The subfolder that holds the module's `config.json`.
    #[serde(default)]
    path: String,
}

impl Module {
    /// The name of the class, if it is one of sentence-transformers' own.
    fn builtin(&self) -> Option<&str> {
        self.r#type.strip_prefix("sentence_transformers.")?.rsplit('.').next()
    }
}

/// Adds the keys for a checkpoint that has `modules.json`.
pub async fn add_pipeline(
    open: &mut impl OpenFile,
    architecture: &str,
    metadata: &mut Metadata,
) -> Result<()> {
    let Some(text) = read_text(open, MODULES).await? else { return Ok(()) };
    let modules: Vec<Module> = parse(MODULES, &text)?;
    let mut unsupported = Vec::new();
    let is_known =
        |module: &&Module| matches!(module.builtin(), Some("Transformer" | "Pooling" | "Normalize"));
    if let Some(module) = modules.iter().find(|module| !is_known(module)) {
        unsupported.push(format!("the module `{:.100}` in {MODULES}", module.r#type));
    }

    let mut pooling = Value::Null;
    if let Some(module) = modules.iter().find(|module| module.builtin() == Some("Pooling")) {
        let file = format!("{}/config.json", module.path);
        let is_subfolder = !module.path.contains(['/', '\\', ':']) && !["", ".."].contains(&&*module.path);
        if is_subfolder {
            pooling = read_json(open, &file).await?;
        }
        if pooling.is_null() {
            unsupported.push(format!("a pooling module whose `{file:.100}` is missing"));
        } else {
            add_pooling_mode(&pooling_modes(&pooling).join("+"), architecture, metadata);
        }
    }

    let settings = read_json(open, "config_sentence_transformers.json").await?;
    let prompt = settings["default_prompt_name"].as_str().and_then(|name| settings["prompts"][name].as_str());
    if let Some(prompt) = prompt.filter(|prompt| !prompt.is_empty()) {
        metadata.insert("sentence_transformers.prompt", prompt);
        if pooling["include_prompt"] == false {
            unsupported.push("a default prompt with `include_prompt` = false".into());
        }
    }
    if let Some(dimensions) = settings["truncate_dim"].as_u64() {
        metadata.insert("sentence_transformers.truncate_dim", dimensions);
    }
    if read_json(open, "sentence_bert_config.json").await?["do_lower_case"] == true {
        unsupported.push("`do_lower_case` = true in sentence_bert_config.json".into());
    }
    if !unsupported.is_empty() {
        metadata.insert("sentence_transformers.unsupported", unsupported.join(" and "));
    }
    Ok(())
}

/// The file's JSON, or null if the checkpoint lacks it.
async fn read_json(open: &mut impl OpenFile, name: &str) -> Result<Value> {
    parse(name, read_text(open, name).await?.as_deref().unwrap_or("null"))
}

/// The modes of a pooling module, whose vectors it concatenates. There is nearly always one.
fn pooling_modes(config: &Value) -> Vec<&str> {
    let modes: Vec<&str> = match &config["pooling_mode"] {
        Value::String(mode) => vec![mode],
        Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
        _ => MODE_FLAGS.iter().filter(|(_, flag)| config[flag] == true).map(|&(mode, _)| mode).collect(),
    };
    if modes.is_empty() { vec!["mean"] } else { modes }
}

fn add_pooling_mode(mode: &str, architecture: &str, metadata: &mut Metadata) {
    match POOLING_TYPES.iter().find(|(known, _)| *known == mode) {
        Some(&(_, number)) => metadata.insert(format!("{architecture}.pooling_type"), number),
        None => metadata.insert("sentence_transformers.pooling_mode", mode),
    };
}
