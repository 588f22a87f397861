//! Translates `config.json`, in both its older and its newer forms, to GGUF metadata.

use std::f64::consts::TAU;

use serde_json::Value as Json;
use weftline_gguf::{Metadata, Value};
use weftline_kernels::{MAX_HEAD_SIZE, MAX_SIZE};

use super::files::parse;
use crate::model::blocks::rope::inv_freq;
use crate::model::blocks::yarn::yarn_mscale;
use crate::model::{ModelError, Result};

const FILE: &str = "config.json";

/// Each `model_type` and its GGUF architecture.
const MODEL_TYPES: &[(&str, &str)] = &[
    ("llama", "llama"),
    ("mistral", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3_5", "qwen35"),
    ("qwen3_5_text", "qwen35"),
];

/// The parsed `config.json`.
pub struct ModelConfig {
    pub architecture: &'static str,
    is_mistral: bool,
    /// The configuration, flattened. Keys in `text_config` override those at the top level, and RoPE
    /// parameters override both.
    json: Json,
}

/// GGUF keys and their values. The keys lack the architecture's prefix.
type MetadataEntries = Vec<(&'static str, Value)>;

/// The heads of a Gated DeltaNet layer.
pub struct LinearHeads {
    pub num_k_heads: u32,
    pub num_v_heads: u32,
    pub head_dim: u32,
}

impl ModelConfig {
    pub fn parse(text: &str) -> Result<Self> {
        let mut map: serde_json::Map<String, Json> = parse(FILE, text)?;
        let model_type = map.get("model_type").and_then(Json::as_str).unwrap_or("unnamed").to_owned();
        let Some(&(_, architecture)) = MODEL_TYPES.iter().find(|(known, _)| *known == model_type) else {
            let known: Vec<_> = MODEL_TYPES.iter().map(|&(known, _)| known).collect();
            let supported = format!("{} (or a GGUF file, for more families)", known.join(", "));
            return Err(ModelError::Architecture { name: model_type, supported });
        };
        for nested in ["text_config", "rope_parameters", "rope_scaling"] {
            if let Some(Json::Object(mut inner)) = map.remove(nested) {
                if inner.get("rope_type").is_none_or(Json::is_null) {
                    inner.insert("rope_type".into(), inner.get("type").cloned().unwrap_or_default());
                }
                map.extend(inner.into_iter().filter(|(_, value)| !value.is_null()));
            }
        }
        let config = Self { architecture, is_mistral: model_type == "mistral", json: map.into() };
        config.refuse_unsupported()?;
        Ok(config)
    }

    fn refuse_unsupported(&self) -> Result<()> {
        let harmless = |key, value: &Json| match key {
            "hidden_act" => value == "silu" || value == "swish",
            "truncate" | "attn_output_gate" | "is_causal" => value == true,
            "layer_types" => value.as_array().is_some_and(|types| {
                let linear = |kind| self.architecture == "qwen35" && kind == "linear_attention";
                types.iter().all(|kind| kind == "full_attention" || linear(kind))
            }),
            _ => value == false,
        };
        let keys = [
            "hidden_act",
            "truncate",
            "attn_output_gate",
            "layer_types",
            "use_sliding_window",
            "is_causal",
            "use_bidirectional_attention",
            "quantization_config",
            // RoPE parameters that are given for each type of layer.
            "full_attention",
            "sliding_attention",
        ];
        for key in keys {
            let value = &self.json[key];
            if !value.is_null() && !harmless(key, value) {
                return Err(ModelError::Unsupported(format!(
                    "`{key}` = {:.80} in {FILE}",
                    value.to_string()
                )));
            }
        }
        Ok(())
    }

    fn bad_value(&self, key: &str, expected: &str) -> ModelError {
        let problem =
            format!("gives `{key}` as {:.60}, but it should be {expected}", self.json[key].to_string());
        ModelError::CheckpointFile { file: FILE.into(), problem }
    }

    /// The integer under `key`, from 1 to `max`. Without a `default`, the key is required.
    fn integer(&self, key: &str, default: Option<u32>, max: u32) -> Result<u32> {
        let value = if self.json[key].is_null() { default.map(u64::from) } else { self.json[key].as_u64() };
        let value = value.filter(|value| (1..=max.into()).contains(value));
        value.map(|value| value as u32).ok_or_else(|| self.bad_value(key, &format!("from 1 to {max}")))
    }

    fn size(&self, key: &str) -> Result<u32> {
        self.integer(key, None, MAX_SIZE)
    }

    /// The positive number under `key`. Without a `default`, the key is required.
    fn number(&self, key: &str, default: Option<f64>) -> Result<f64> {
        let value = if self.json[key].is_null() { default } else { self.json[key].as_f64() };
        value.filter(|&value| value > 0.0).ok_or_else(|| self.bad_value(key, "a positive number"))
    }

    pub fn has_untied_lm_head(&self) -> bool {
        self.json["tie_word_embeddings"] == false
    }

    pub fn head_dim(&self) -> Result<u32> {
        let usual = match self.architecture {
            "qwen3" => 128,
            "qwen35" => 256,
            _ => self.size("hidden_size")? / self.size("num_attention_heads")?,
        };
        self.integer("head_dim", Some(usual), MAX_HEAD_SIZE)
    }

    pub fn linear_heads(&self) -> Result<LinearHeads> {
        let num_k_heads = self.size("linear_num_key_heads")?;
        let num_v_heads = self.size("linear_num_value_heads")?;
        let head_dim = self.integer("linear_key_head_dim", None, MAX_HEAD_SIZE)?;
        if self.size("linear_value_head_dim")? != head_dim {
            return Err(self.bad_value("linear_value_head_dim", "that of the keys"));
        }
        if !num_v_heads.is_multiple_of(num_k_heads) {
            return Err(self.bad_value("linear_num_value_heads", "a multiple of the key heads"));
        }
        Ok(LinearHeads { num_k_heads, num_v_heads, head_dim })
    }

    pub fn metadata(&self) -> Result<Metadata> {
        let heads = self.size("num_attention_heads")?;
        let head_dim = self.head_dim()?;
        let mut keys: MetadataEntries = vec![
            ("block_count", self.size("num_hidden_layers")?.into()),
            ("context_length", self.context()?.into()),
            ("embedding_length", self.size("hidden_size")?.into()),
            ("feed_forward_length", self.size("intermediate_size")?.into()),
            ("attention.head_count", heads.into()),
            ("attention.head_count_kv", self.integer("num_key_value_heads", Some(heads), MAX_SIZE)?.into()),
            ("attention.key_length", head_dim.into()),
            ("attention.value_length", head_dim.into()),
            ("attention.layer_norm_rms_epsilon", (self.number("rms_norm_eps", Some(1e-6))? as f32).into()),
            ("rope.dimension_count", self.rotary_dim()?.into()),
            ("rope.freq_base", self.rope_base()?.into()),
        ];
        keys.extend(self.rope_scaling()?);
        if let Some(window) = self.sliding_window()? {
            keys.push(("attention.sliding_window", window.into()));
        }
        if self.architecture == "qwen35" {
            keys.extend(self.delta_net()?);
        }
        let mut metadata = Metadata::new();
        metadata.insert("general.architecture", self.architecture);
        metadata.extend(keys.into_iter().map(|(key, value)| (format!("{}.{key}", self.architecture), value)));
        Ok(metadata)
    }

    /// Mistral has a window of 4,096 unless the key is null, or `layer_types` gives every layer full attention.
    fn sliding_window(&self) -> Result<Option<u32>> {
        let is_off = self.json.get("sliding_window").is_some_and(Json::is_null);
        if !self.is_mistral || is_off || !self.json["layer_types"].is_null() {
            return Ok(None);
        }
        self.integer("sliding_window", Some(4096), MAX_SIZE).map(Some)
    }

    fn delta_net(&self) -> Result<MetadataEntries> {
        let LinearHeads { num_k_heads, num_v_heads, head_dim } = self.linear_heads()?;
        let mut sections: Vec<i32> =
            serde_json::from_value(self.json["mrope_section"].clone()).unwrap_or(vec![11, 11, 10]);
        sections.resize(4, 0);
        let mut keys: MetadataEntries = vec![
            ("rope.dimension_sections", sections.into()),
            ("ssm.conv_kernel", self.integer("linear_conv_kernel_dim", Some(4), MAX_SIZE)?.into()),
            ("ssm.state_size", head_dim.into()),
            ("ssm.group_count", num_k_heads.into()),
            ("ssm.time_step_rank", num_v_heads.into()),
            ("ssm.inner_size", num_v_heads.saturating_mul(head_dim).into()),
            ("full_attention_interval", self.integer("full_attention_interval", Some(4), MAX_SIZE)?.into()),
        ];
        if let Some(types) = self.json["layer_types"].as_array() {
            let recurrent: Vec<bool> = types.iter().map(|kind| kind == "linear_attention").collect();
            keys.push(("attention.recurrent_layers", recurrent.into()));
        }
        Ok(keys)
    }

    fn context(&self) -> Result<u32> {
        self.integer("max_position_embeddings", None, u32::MAX)
    }

    fn original_context(&self) -> Result<u32> {
        self.integer("original_max_position_embeddings", Some(self.context()?), u32::MAX)
    }

    fn rope_base(&self) -> Result<f32> {
        Ok(self.number("rope_theta", Some(10_000.0))? as f32)
    }

    /// How many values of each head RoPE rotates. Of the supported families, only Qwen3.5 rotates less than a
    /// whole head.
    fn rotary_dim(&self) -> Result<u32> {
        let is_partial = self.architecture == "qwen35";
        match self.number("partial_rotary_factor", Some(if is_partial { 0.25 } else { 1.0 }))? {
            share if share == 1.0 || (is_partial && share < 1.0) => {
                Ok((f64::from(self.head_dim()?) * share) as u32)
            }
            share => Err(ModelError::Unsupported(format!("`partial_rotary_factor` = {share} in {FILE}"))),
        }
    }

    fn rope_type(&self) -> &str {
        self.json["rope_type"].as_str().unwrap_or("default")
    }

    fn rope_scaling(&self) -> Result<MetadataEntries> {
        let float = |value: f64| Value::from(value as f32);
        Ok(match self.rope_type() {
            "default" | "mrope" => vec![],
            "llama3" if self.architecture == "llama" => vec![],
            "linear" => {
                vec![
                    ("rope.scaling.type", "linear".into()),
                    ("rope.scaling.factor", float(self.number("factor", None)?)),
                ]
            }
            "yarn" => {
                let original = self.original_context()?;
                let factor = self.number("factor", Some(f64::from(self.context()?) / f64::from(original)))?;
                let gain = |key| {
                    self.json[key].as_f64().filter(|&weight| weight != 0.0).map(|w| yarn_mscale(factor, w))
                };
                let usual = yarn_mscale(factor, 1.0);
                let implied = gain("mscale").zip(gain("mscale_all_dim")).map_or(usual, |(a, b)| a / b);
                vec![
                    ("rope.scaling.type", "yarn".into()),
                    ("rope.scaling.factor", float(factor)),
                    ("rope.scaling.original_context_length", original.into()),
                    ("rope.scaling.yarn_beta_fast", float(self.number("beta_fast", Some(32.0))?)),
                    ("rope.scaling.yarn_beta_slow", float(self.number("beta_slow", Some(1.0))?)),
                    (
                        "rope.scaling.attn_factor",
                        float(self.number("attention_factor", Some(implied))? / usual),
                    ),
                ]
            }
            other => return Err(ModelError::Unsupported(format!("the RoPE scaling `{other}`"))),
        })
    }

    /// Llama 3's RoPE scaling, as a divisor for each frequency: 1 for the high frequencies, `factor` for the
    /// low frequencies, and a smooth blend between them.
    pub fn rope_divisors(&self) -> Result<Option<Vec<f32>>> {
        if self.rope_type() != "llama3" {
            return Ok(None);
        }
        let factor = self.number("factor", None)?;
        let context = f64::from(self.original_context()?);
        let low_freq_factor = self.number("low_freq_factor", None)?;
        let high_freq_factor = self.number("high_freq_factor", None)?;
        let divisor = |frequency: f64| {
            let smooth = ((context * frequency / TAU - low_freq_factor)
                / (high_freq_factor - low_freq_factor).max(1e-9))
            .clamp(0.0, 1.0);
            (smooth + (1.0 - smooth) / factor).recip() as f32
        };
        Ok(Some(inv_freq(self.rope_base()?, self.rotary_dim()?).into_iter().map(divisor).collect()))
    }
}
