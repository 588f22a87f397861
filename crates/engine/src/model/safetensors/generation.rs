//! The chat templates and sampling defaults of a safetensors checkpoint, under GGUF's keys.

use serde_json::Value;
use weftline_gguf::Metadata;

use super::files::{OpenFile, parse, read_text};
use crate::model::Result;

/// Adds the sampling defaults from the text of `generation_config.json`.
pub fn add_sampling(generation_config: Option<&str>, metadata: &mut Metadata) -> Result<()> {
    let config: Value = parse("generation_config.json", generation_config.unwrap_or("null"))?;
    let numbers = [
        ("temperature", "temp"),
        ("top_p", "top_p"),
        ("min_p", "min_p"),
        ("repetition_penalty", "penalty_repeat"),
    ];
    for (name, key) in numbers {
        if let Some(value) = config[name].as_f64() {
            metadata.insert(format!("general.sampling.{key}"), value as f32);
        }
    }
    if let Some(top_k) = config["top_k"].as_i64().and_then(|k| i32::try_from(k).ok()) {
        metadata.insert("general.sampling.top_k", top_k);
    }
    if config["do_sample"] == false {
        metadata.insert("general.sampling.temp", 0.0_f32);
    }
    Ok(())
}

/// Adds the chat templates from the first of these files that has any: `chat_template.jinja`,
/// `tokenizer_config.json` and `chat_template.json`.
pub async fn add_templates(
    open: &mut impl OpenFile,
    tokenizer_config: Option<&str>,
    metadata: &mut Metadata,
) -> Result<()> {
    const KEY: &str = "tokenizer.chat_template";
    if let Some(template) = read_text(open, "chat_template.jinja").await? {
        metadata.insert(KEY, template);
        return Ok(());
    }
    let mut config: Value = parse("tokenizer_config.json", tokenizer_config.unwrap_or("null"))?;
    if config["chat_template"].is_null()
        && let Some(text) = read_text(open, "chat_template.json").await?
    {
        config = parse("chat_template.json", &text)?;
    }
    if let Some(template) = config["chat_template"].as_str() {
        metadata.insert(KEY, template);
    }
    for named in config["chat_template"].as_array().into_iter().flatten() {
        if let (Some(name), Some(template)) = (named["name"].as_str(), named["template"].as_str()) {
            metadata.insert(if name == "default" { KEY.into() } else { format!("{KEY}.{name}") }, template);
        }
    }
    Ok(())
}
