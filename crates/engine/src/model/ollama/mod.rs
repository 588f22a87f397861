//! Presents a GGUF file from Ollama's converter as the file that llama.cpp's converter writes.
//!
//! Ollama's files hold their vision and audio towers beside the text model, name some keys and tensors
//! differently, and leave out what Ollama has built in, such as RoPE parameters and chat templates. No key says
//! which converter wrote a file, so each family is recognised by its own signs. The rest of the engine sees only
//! llama.cpp's names.

#[cfg(not(target_arch = "wasm32"))]
mod templates;

use weftline_gguf::{Array, Metadata, Value};

use super::Tensor;

const ARCHITECTURE: &str = "general.architecture";
const PRE_TOKENIZER: &str = "tokenizer.ggml.pre";
/// This key marks a file whose `attn_q` and `attn_k` keep the rows of `transformers`, where llama.cpp's converter
/// reorders them. The model computes the same, but a LoRA adapter of those matrices does not fit.
pub const UNPERMUTED_QK: &str = "ollama.unpermuted_qk";

/// The architectures whose files may hold more than the text model.
const WITH_TOWERS: &[&str] = &[
    "gemma3",
    "gemma4",
    "mistral3",
    "nemotron_h_moe",
    "nemotron_h_omni",
    "qwen35",
    "qwen35moe",
    "qwen3next",
    "qwen3vl",
    "qwen3vlmoe",
];
/// The tensors of the vision and audio towers, their projectors, and the multi-token prediction head.
const TOWER_PREFIXES: &[&str] = &["v.", "a.", "mm.", "model.vision_tower.", "mtp."];

/// Ollama's names for keys, and then the usual names. Both lack the architecture's prefix.
const KEY_NAMES: &[(&str, &str)] = &[
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.mrope_section", "rope.dimension_sections"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
];

/// Rewrites the `metadata` and the names of the `tensors`, and drops the tensors that are not part of the text
/// model. Returns each remaining tensor with its index in the file. A file from llama.cpp stays as it is.
pub fn translate(metadata: &mut Metadata, tensors: Vec<Tensor>) -> Vec<(usize, Tensor)> {
    let architecture = text(metadata, ARCHITECTURE).to_owned();
    let mut file = File { metadata, architecture, tensors: tensors.into_iter().enumerate().collect() };
    let had_towers = file.drop_towers();
    let has_signs = match file.architecture.as_str() {
        "gemma2" => file.gemma2(),
        "gemma3" if file.tensor("dense.0.weight").is_some() => file.embedding_gemma(),
        "gemma3" => file.gemma3(had_towers),
        "gemma4" => file.gemma4(),
        "glm4moelite" | "deepseek2" => file.glm(),
        "gptoss" => file.gpt_oss(),
        "lfm2" | "lfm2moe" => file.lfm2(),
        "llama" => file.llama(),
        "mistral3" => file.mistral3(),
        "nemotron_h" | "nemotron_h_moe" | "nemotron_h_omni" => file.nemotron_h(had_towers),
        "qwen2" | "qwen3" | "qwen3moe" | "qwen3vl" | "qwen3vlmoe" => file.qwen(),
        "qwen35" | "qwen35moe" | "qwen3next" => file.qwen_hybrid(),
        _ => false,
    };
    let has_own_keys = file.rename_keys();
    // A file from llama.cpp that has no chat template is a base model, and must not get one.
    if had_towers || has_signs || has_own_keys {
        tracing::debug!(architecture = file.architecture, "the file is from Ollama's converter");
        #[cfg(not(target_arch = "wasm32"))]
        templates::add_if_missing(&mut file);
    }
    file.tensors
}

/// The string under `key`, or an empty one.
fn text<'a>(metadata: &'a Metadata, key: &str) -> &'a str {
    metadata.get(key).ok().flatten().unwrap_or_default()
}

/// The header of a file while it is translated. A method that is named after a family translates that family's
/// files, and returns whether it found a sign of Ollama's converter. A value of the wrong type is left for planning
/// to refuse.
struct File<'a> {
    metadata: &'a mut Metadata,
    architecture: String,
    tensors: Vec<(usize, Tensor)>,
}

impl File<'_> {
    /// The first files of Gemma 2 lack keys whose values are the same in the whole family.
    fn gemma2(&mut self) -> bool {
        self.add_if_missing(&self.key("attention.sliding_window"), 4096_u32);
        self.add_if_missing(&self.key("attn_logit_softcapping"), 50_f32);
        self.add_if_missing(&self.key("final_logit_softcapping"), 30_f32);
        self.add_if_missing("tokenizer.ggml.add_space_prefix", false);
        false
    }

    fn gemma3(&mut self, had_towers: bool) -> bool {
        const EPSILON: &str = "attention.layer_norm_rms_epsilon";
        let has_signs = had_towers
            || self.has_key("rope.local.freq_base")
            || !self.has_key("rope.freq_base")
            || !self.has_key(EPSILON);
        self.add_if_missing("tokenizer.ggml.add_space_prefix", false);
        if !has_signs {
            return false;
        }
        self.add_if_missing(&self.key(EPSILON), 1e-6_f32);
        // The models with a context of 128K scale RoPE linearly by 8.
        if self.integer("context_length") >= 131_072 && !self.has_key("rope.scaling.type") {
            self.add_if_missing(&self.key("rope.scaling.factor"), 8_f32);
        }
        // The converter that wrote this key also wrote Gemma 2's soft cap, which Gemma 3 lacks.
        if self.has_key("rope.global.freq_base") {
            self.metadata.remove(&self.key("final_logit_softcapping"));
        }
        self.drop_tokens_without_embedding();
        true
    }

    /// Only its dense layers tell EmbeddingGemma from Gemma 3. It needs no chat template, so this returns false.
    fn embedding_gemma(&mut self) -> bool {
        self.gemma3(true);
        self.rename_architecture("gemma-embedding");
        self.metadata.remove(&self.key("attention.sliding_window_pattern"));
        for (_, tensor) in &mut self.tensors {
            match tensor.name.as_str() {
                "dense.0.weight" => tensor.name = "dense_2.weight".into(),
                "dense.1.weight" => tensor.name = "dense_3.weight".into(),
                "norm.weight" => tensor.name = "output_norm.weight".into(),
                _ => {}
            }
        }
        false
    }

    fn gemma4(&mut self) -> bool {
        const MODEL: &str = "tokenizer.ggml.model";
        self.rename_tensors(".ffn_gate_inp.per_expert_scale", ".ffn_down_exps.scale");
        let misnames_bpe = text(self.metadata, MODEL) == "llama" && self.has("tokenizer.ggml.merges");
        if misnames_bpe {
            self.metadata.insert(MODEL, "gemma4");
        }
        misnames_bpe
    }

    /// The first files of GLM-4.7-Flash have an architecture of their own, in which the lengths of a head and of the
    /// latent have each other's keys.
    fn glm(&mut self) -> bool {
        if self.architecture == "glm4moelite" {
            self.rename_architecture("deepseek2");
            let rank = self.integer("attention.kv_lora_rank");
            let latent_length = rank.saturating_add(self.integer("rope.dimension_count"));
            for (name, length) in [("attention.key_length", latent_length), ("attention.value_length", rank)]
            {
                self.metadata.insert(self.key(&format!("{name}_mla")), self.integer(name));
                self.metadata.insert(self.key(name), length);
            }
            self.metadata.insert(self.key("attention.head_count_kv"), 1_u32);
            self.name_pre_tokenizer("glm4");
            return true;
        }
        // Unlike llama.cpp's converter, Ollama's lists the EOS tokens.
        self.has("tokenizer.ggml.eos_token_ids")
    }

    fn gpt_oss(&mut self) -> bool {
        self.rename_architecture("gpt-oss");
        self.add_if_missing(&self.key("rope.scaling.type"), "yarn");
        self.metadata.insert(PRE_TOKENIZER, "gpt-4o");
        self.rename_tensors(".attn_out.weight", ".attn_output.weight");
        self.rename_tensors(".attn_out.bias", ".attn_output.bias");
        self.rename_tensors(".attn_sinks", ".attn_sinks.weight");
        self.rename_tensors(".ffn_norm.weight", ".post_attention_norm.weight");
        true
    }

    fn lfm2(&mut self) -> bool {
        let has_own_norm = self.rename_tensors("output_norm.weight", "token_embd_norm.weight");
        if has_own_norm {
            self.metadata.insert(PRE_TOKENIZER, "lfm2");
        }
        has_own_norm
    }

    /// Early files of Llama 3 name no pre-tokenizer.
    fn llama(&mut self) -> bool {
        const EOT_ID: usize = 128_009;
        self.tokens().get(EOT_ID).is_some_and(|token| token == "<|eot_id|>")
            && self.name_pre_tokenizer("llama-bpe")
    }

    fn mistral3(&mut self) -> bool {
        self.name_pre_tokenizer("tekken")
    }

    fn nemotron_h(&mut self, had_towers: bool) -> bool {
        let is_omni = self.architecture == "nemotron_h_omni";
        if is_omni {
            let has_experts = self.integer("expert_count") > 0;
            self.rename_architecture(if has_experts { "nemotron_h_moe" } else { "nemotron_h" });
        }
        let has_own_latents = self.rename_tensors(".ffn_latent_in.weight", ".ffn_latent_down.weight");
        self.rename_tensors(".ffn_latent_out.weight", ".ffn_latent_up.weight");
        // llama.cpp needs this key in a converted file.
        let latent_down =
            self.tensors.iter().find(|(_, tensor)| tensor.name.ends_with(".ffn_latent_down.weight"));
        if let Some(latent_size) = latent_down.map(|(_, tensor)| tensor.rows() as u32) {
            self.add_if_missing(&self.key("moe_latent_size"), latent_size);
        }
        // Unlike llama.cpp's converter, Ollama's lists the EOS tokens.
        let lists_eos = self.has("tokenizer.ggml.eos_token_ids");
        let has_signs =
            self.name_pre_tokenizer("pixtral") || had_towers || is_omni || has_own_latents || lists_eos;
        if has_signs {
            self.metadata.insert(UNPERMUTED_QK, true);
        }
        has_signs
    }

    /// YaRN in Qwen2 and Qwen3 starts from a context of 32,768 tokens. A file whose own context does not agree with
    /// that must state its original context, and planning refuses it otherwise.
    fn qwen(&mut self) -> bool {
        const ORIGINAL_CONTEXT: u32 = 32_768;
        if let Ok(Some(layers)) = self.metadata.get::<Vec<u32>>(&self.key("vision.deepstack_visual_indexes"))
        {
            self.add_if_missing(&self.key("n_deepstack_layers"), layers.len() as u32);
        }
        if text(self.metadata, &self.key("rope.scaling.type")) == "yarn" {
            let factor = self.metadata.get::<f32>(&self.key("rope.scaling.factor")).ok().flatten();
            let stretch = self.integer("context_length") as f32 / ORIGINAL_CONTEXT as f32;
            if (1.0..=factor.unwrap_or(1.0)).contains(&stretch) {
                self.add_if_missing(&self.key("rope.scaling.original_context_length"), ORIGINAL_CONTEXT);
            }
        }
        false
    }

    fn qwen_hybrid(&mut self) -> bool {
        let kv_heads = self.metadata.get::<Vec<u32>>(&self.key("attention.head_count_kv")).ok().flatten();
        if let Some(kv_heads) = kv_heads.filter(|heads| heads.contains(&0)) {
            let is_recurrent: Vec<bool> = kv_heads.iter().map(|&heads| heads == 0).collect();
            self.add_if_missing(&self.key("attention.recurrent_layers"), is_recurrent);
        }
        self.name_pre_tokenizer(if self.architecture == "qwen3next" { "qwen2" } else { "qwen35" });
        self.rename_tensors(".ssm_dt", ".ssm_dt.bias") || self.has_key("ssm.v_head_reordered")
    }

    /// Returns whether the file had any tower.
    fn drop_towers(&mut self) -> bool {
        let count = self.tensors.len();
        if WITH_TOWERS.contains(&self.architecture.as_str()) {
            let is_tower = |name: &str| TOWER_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
            self.tensors.retain(|(_, tensor)| !is_tower(&tensor.name));
        }
        self.tensors.len() < count
    }

    /// Gemma 3's vocabulary ends with an image token, for which the embedding may have no row.
    fn drop_tokens_without_embedding(&mut self) {
        let Some(embedding) = self.tensor("token_embd.weight") else { return };
        let rows = embedding.rows() as usize;
        for key in ["tokenizer.ggml.tokens", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"] {
            let Some(mut value) = self.metadata.remove(key) else { continue };
            match &mut value {
                Value::Array(Array::String(tokens)) => tokens.truncate(rows),
                Value::Array(Array::F32(scores)) => scores.truncate(rows),
                Value::Array(Array::I32(types)) => types.truncate(rows),
                _ => {}
            }
            self.metadata.insert(key, value);
        }
    }

    /// Gives the file, and each key of its architecture, the architecture's usual `name`.
    fn rename_architecture(&mut self, name: &str) {
        let old_prefix = self.key("");
        self.architecture = name.into();
        for (key, value) in std::mem::take(self.metadata) {
            let key = key.strip_prefix(&old_prefix).map_or(key.clone(), |name| self.key(name));
            self.metadata.insert(key, value);
        }
        self.metadata.insert(ARCHITECTURE, name);
    }

    /// Returns whether any key had Ollama's name.
    fn rename_keys(&mut self) -> bool {
        let mut has_renamed = false;
        for (ollamas, usual) in KEY_NAMES {
            if let Some(value) = self.metadata.remove(&self.key(ollamas)) {
                self.add_if_missing(&self.key(usual), value);
                has_renamed = true;
            }
        }
        has_renamed
    }

    /// Replaces the ending `ollamas` of tensor names with `usual`, and returns whether any name had it. A file that
    /// also has the usual ending is left alone, so that no two tensors get one name.
    fn rename_tensors(&mut self, ollamas: &str, usual: &str) -> bool {
        if self.tensors.iter().any(|(_, tensor)| tensor.name.ends_with(usual)) {
            return false;
        }
        let mut has_renamed = false;
        for (_, tensor) in &mut self.tensors {
            if let Some(start) = tensor.name.strip_suffix(ollamas) {
                tensor.name = format!("{start}{usual}");
                has_renamed = true;
            }
        }
        has_renamed
    }

    /// Names the family's pre-tokenizer if the file names none, and returns whether that was so.
    fn name_pre_tokenizer(&mut self, name: &str) -> bool {
        let is_unnamed = matches!(text(self.metadata, PRE_TOKENIZER), "" | "default");
        if is_unnamed {
            self.metadata.insert(PRE_TOKENIZER, name);
        }
        is_unnamed
    }

    fn add_if_missing(&mut self, key: &str, value: impl Into<Value>) {
        if !self.has(key) {
            self.metadata.insert(key, value);
        }
    }

    /// The key `name` with the architecture's prefix.
    fn key(&self, name: &str) -> String {
        format!("{}.{name}", self.architecture)
    }

    fn has(&self, key: &str) -> bool {
        matches!(self.metadata.get::<&Value>(key), Ok(Some(_)))
    }

    /// Whether the file has the architecture's key `name`.
    fn has_key(&self, name: &str) -> bool {
        self.has(&self.key(name))
    }

    /// The value of the architecture's key `name`, or 0.
    fn integer(&self, name: &str) -> u32 {
        self.metadata.get(&self.key(name)).ok().flatten().unwrap_or(0)
    }

    fn tokens(&self) -> &[String] {
        self.metadata.get("tokenizer.ggml.tokens").ok().flatten().unwrap_or_default()
    }

    fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.iter().map(|(_, tensor)| tensor).find(|tensor| tensor.name == name)
    }
}
