//! Reads a LoRA adapter from a GGUF file, as llama.cpp's `convert_lora_to_gguf.py` writes it.

use std::path::Path;

use futures_lite::future::block_on;
use weftline_gguf::{Gguf, Metadata};

use super::{FloatMatrix, LoraLayer, LoraLayers, problem};
use crate::model::Result;

pub(super) fn read(path: &Path, model: &Metadata) -> Result<LoraLayers> {
    let file = Gguf::open(path)?;
    check_metadata(file.metadata(), model)?;
    let alpha: f32 = file.metadata().get("adapter.lora.alpha")?.unwrap_or(0.0);

    let mut layers = LoraLayers::new();
    for tensor in file.tensors() {
        let name = tensor.name();
        let Some(target) = name.strip_suffix(".lora_a").or(name.strip_suffix(".lora_b")) else {
            return Err(problem(format!("it replaces the tensor `{name}`, which is not supported")));
        };
        if !layers.contains_key(target) {
            let a = read_matrix(&file, &format!("{target}.lora_a"))?;
            let b = read_matrix(&file, &format!("{target}.lora_b"))?;
            // An alpha of 0 means that the adapter has no scale of its own.
            let scale = if alpha == 0.0 { 1.0 } else { alpha / b.columns as f32 };
            layers.insert(target.into(), LoraLayer { a, b, scale });
        }
    }
    Ok(layers)
}

fn check_metadata(adapter: &Metadata, model: &Metadata) -> Result<()> {
    for (key, expected) in [("general.type", "adapter"), ("adapter.type", "lora")] {
        if adapter.get(key)? != Some(expected) {
            return Err(problem(format!(
                "it is not a LoRA adapter, because its `{key}` is not `{expected}`"
            )));
        }
    }
    let made_for: &str = adapter.require("general.architecture")?;
    let architecture: &str = model.require("general.architecture")?;
    if made_for != architecture {
        return Err(problem(format!(
            "it was made for `{made_for:.60}`, and the model is `{architecture:.60}`"
        )));
    }
    let key = "adapter.alora.invocation_tokens";
    if adapter.iter().any(|(found, _)| found == key) {
        return Err(problem(format!("it has `{key}`, and activated LoRA is not supported")));
    }
    Ok(())
}

fn read_matrix(file: &Gguf, name: &str) -> Result<FloatMatrix> {
    let tensor = file.tensor(name).ok_or_else(|| problem(format!("it lacks the tensor `{name}`")))?;
    let dims = tensor.dims();
    if dims.iter().skip(2).any(|&dim| dim > 1) {
        let layers = if name.contains("_exps.") { "MoE experts" } else { "the matrices of single heads" };
        return Err(problem(format!("it has `{name}`, and adapters for {layers} are not supported")));
    }
    if dims.is_empty() || dims.contains(&0) {
        return Err(problem(format!("its tensor `{name}` is empty")));
    }
    let bytes = block_on(file.read_rows(tensor, 0..tensor.rows()))?;
    Ok(FloatMatrix { values: tensor.format()?.decode(&bytes)?, columns: dims[0] as usize })
}
