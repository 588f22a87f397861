//! Reads a LoRA adapter from a PEFT folder, with the tensor names and the order of rows that GGUF has.

use std::collections::BTreeMap;
use std::path::Path;

use futures_lite::future::block_on;
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::{Value as Json, json};
use weftline_gguf::{Format, LocalFile, Metadata, Source};

use super::config::ModelConfig;
use super::files::{self, Shard};
use super::model_types::MODEL_TYPES;
use super::tensors::{self, GgufTensor};
use crate::model::Result;
use crate::model::lora::{FloatMatrix, LoraLayer, LoraLayers, problem};

pub const CONFIG: &str = "adapter_config.json";
pub const WEIGHTS: &str = "adapter_model.safetensors";

/// The options that do not change what a trained adapter computes, or that the names of its tensors repeat.
const HARMLESS_OPTIONS: &[&str] = &[
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "exclude_modules",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
];

/// The endings of the names of A and B, for a linear layer and then for an embedding.
const SUFFIXES: [[&str; 2]; 2] =
    [[".lora_A.weight", ".lora_B.weight"], [".lora_embedding_A", ".lora_embedding_B"]];

/// The parsed `adapter_config.json`.
#[derive(Deserialize)]
struct PeftConfig {
    r: Option<usize>,
    lora_alpha: Option<f32>,
    use_rslora: Option<bool>,
    #[serde(flatten)]
    others: BTreeMap<String, Json>,
}

impl PeftConfig {
    /// PEFT keeps gaining options, so an unknown one is refused unless it is switched off.
    fn refuse_unsupported(&self) -> Result<()> {
        for (key, value) in &self.others {
            let is_supported = match key.as_str() {
                "peft_type" => value == "LORA",
                "bias" => value == "none",
                // The other ways, such as PiSSA and LoftQ, also change the model's own weights.
                "init_lora_weights" => {
                    value.is_boolean() || matches!(value.as_str(), Some("gaussian" | "eva" | "orthogonal"))
                }
                _ => {
                    let is_off = [Json::Null, json!(false), json!([]), json!({})].contains(value);
                    is_off || HARMLESS_OPTIONS.contains(&key.as_str())
                }
            };
            if !is_supported {
                let value = value.to_string();
                return Err(problem(format!("`{key:.60}` = {value:.80} in {CONFIG} is not supported")));
            }
        }
        Ok(())
    }

    /// The factor of a layer of `rank`.
    fn scale(&self, rank: usize) -> Result<f32> {
        let (Some(r), Some(alpha)) = (self.r, self.lora_alpha) else {
            return Err(problem(format!("{CONFIG} must give `r` and `lora_alpha`")));
        };
        if r != rank {
            return Err(problem(format!("{CONFIG} gives `r` as {r}, but a layer has rank {rank}")));
        }
        Ok(if self.use_rslora == Some(true) { alpha / (r as f32).sqrt() } else { alpha / r as f32 })
    }
}

/// Reads the adapter in `folder`, for the model that has the metadata `model`.
pub fn read(folder: &Path, model: &Metadata) -> Result<LoraLayers> {
    let open = |name: &str| -> Result<Box<dyn Source>> {
        let path = folder.join(name);
        if !path.exists() {
            return Err(problem(format!("the folder lacks `{name}`")));
        }
        Ok(Box::new(LocalFile::open(path)?))
    };
    let text = block_on(files::read_text(&mut |name: &str| open(name).map(Some), CONFIG))?;
    let config: PeftConfig = files::parse(CONFIG, &text.unwrap_or_default())?;
    config.refuse_unsupported()?;
    let shard = block_on(files::read_shard(WEIGHTS, open(WEIGHTS)?))?;
    let model = model_config(model)?;

    let mut layers = LoraLayers::new();
    for name in shard.header.offset_keys() {
        let Some((module, [a_suffix, b_suffix])) = split_name(&name)? else { continue };
        let a_name = format!("{module}{a_suffix}");
        if name != a_name && shard.header.info(&a_name).is_some() {
            continue;
        }
        let a = read_matrix(&shard, &a_name)?;
        let b = read_matrix(&shard, &format!("{module}{b_suffix}"))?;
        let scale = config.scale(b.columns)?;
        let Some(tensor) = gguf_tensor(module, [b.rows(), a.columns], &model)? else { continue };
        let layer = if a_suffix == SUFFIXES[0][0] {
            LoraLayer { a: permute_columns(a, &tensor), b: permute_rows(b, &tensor), scale }
        } else {
            LoraLayer { a: transpose(&a), b, scale }
        };
        if layers.insert(tensor.name, layer).is_some() {
            return Err(problem(format!("it adapts `{module}` twice")));
        }
    }
    Ok(layers)
}

/// The module that the tensor `name` adapts, and the endings of that module's A and B. The result is `None` for the
/// unchanged copy that PEFT saves of an adapted embedding or LM head.
fn split_name(name: &str) -> Result<Option<(&str, [&'static str; 2])>> {
    if name.contains(".experts.") {
        return Err(problem(format!("it has `{name}`, and adapters for MoE experts are not supported")));
    }
    // Latent attention applies this matrix head by head, and to other inputs than in training.
    if name.contains(".kv_b_proj.") {
        return Err(problem(format!("it has `{name}`, and adapters for `kv_b_proj` are not supported")));
    }
    for pair in SUFFIXES {
        if let Some(module) = pair.iter().find_map(|suffix| name.strip_suffix(suffix)) {
            return Ok(Some((module, pair)));
        }
    }
    if name.ends_with(".base_layer.weight") {
        return Ok(None);
    }
    Err(problem(format!("it has the tensor `{name}`, which is not supported; only LoRA's A and B are")))
}

/// The GGUF tensor that has the weight of `module`, unless a text model does not use that module.
fn gguf_tensor(module: &str, shape: [usize; 2], model: &ModelConfig) -> Result<Option<GgufTensor>> {
    let module = module.strip_prefix("base_model.").unwrap_or(module);
    Ok(tensors::translate(&format!("{module}.weight"), &shape, model)?.pop())
}

/// As much of a `config.json` as it takes to translate the linear layers of the model with this metadata.
fn model_config(metadata: &Metadata) -> Result<ModelConfig> {
    let name: &str = metadata.require("general.architecture")?;
    let Some(family) = MODEL_TYPES.iter().find(|family| family.architecture == name) else {
        return Err(problem(format!("a `{name:.60}` model takes only GGUF adapters; convert this one")));
    };
    let number = |key: &str| metadata.get::<u32>(&format!("{name}.{key}")).ok().flatten();
    let json = json!({
        "hidden_size": number("embedding_length"),
        "num_attention_heads": number("attention.head_count"),
        "head_dim": number("attention.key_length"),
        "linear_num_key_heads": number("ssm.group_count"),
        "linear_num_value_heads": number("ssm.time_step_rank"),
        "linear_key_head_dim": number("ssm.state_size"),
        "linear_value_head_dim": number("ssm.state_size"),
    });
    Ok(ModelConfig { architecture: family.architecture, model_type: name.into(), json })
}

fn read_matrix(shard: &Shard, name: &str) -> Result<FloatMatrix> {
    let info = shard.header.info(name).ok_or_else(|| problem(format!("it lacks the tensor `{name}`")))?;
    let format = match info.dtype {
        Dtype::F32 => Format::F32,
        Dtype::F16 => Format::F16,
        Dtype::BF16 => Format::BF16,
        other => {
            return Err(problem(format!("its tensor `{name}` is {other}, but should be F32, F16 or BF16")));
        }
    };
    if info.shape.len() != 2 || info.shape.contains(&0) {
        return Err(problem(format!("its tensor `{name}` has the shape {:?}, and is no matrix", info.shape)));
    }
    let (start, end) = info.data_offsets;
    let range = shard.data_start + start as u64..shard.data_start + end as u64;
    let bytes = block_on(files::read(&*shard.source, range))?;
    Ok(FloatMatrix { values: format.decode(&bytes)?, columns: info.shape[1] })
}

/// Orders the rows of B as GGUF orders the outputs of `tensor`.
fn permute_rows(b: FloatMatrix, tensor: &GgufTensor) -> FloatMatrix {
    let Some(permutation) = tensor.transform.rows else { return b };
    let rows = (0..b.rows() as u64).map(|row| b.row(permutation.source(row) as usize));
    FloatMatrix { values: rows.flatten().copied().collect(), columns: b.columns }
}

/// Orders the columns of A as GGUF orders the inputs of `tensor`.
fn permute_columns(a: FloatMatrix, tensor: &GgufTensor) -> FloatMatrix {
    let Some(permutation) = tensor.transform.columns else { return a };
    let mut values = Vec::new();
    for row in a.values.chunks(a.columns) {
        values.extend((0..a.columns as u64).map(|column| row[permutation.source(column) as usize]));
    }
    FloatMatrix { values, columns: a.columns }
}

fn transpose(matrix: &FloatMatrix) -> FloatMatrix {
    let columns = (0..matrix.columns).map(|column| matrix.values[column..].iter().step_by(matrix.columns));
    FloatMatrix { values: columns.flatten().copied().collect(), columns: matrix.rows() }
}
