//! Opening and inspecting a model.

use js_sys::{Function, Promise};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;
use wasm_bindgen_futures::{JsFuture, spawn_local};
use weftline::chat::openai::{ApiError, Fields};
use weftline::gguf::Gguf;
use weftline::{
    BackendKind, Builder, CacheType, Device, Format, GpuFeatures, LoadProgress, Precision, Speculate,
};

use crate::bridge::{Result, parse, spawn, text};
use crate::model::Model;
use crate::source::{Bytes, gguf};

/// Resolves to a [`Model`]. `progress` is given bytes done and in all; `pause` yields to the event loop.
#[wasm_bindgen]
pub fn open(
    files: Vec<Bytes>,
    own_files: usize,
    options: String,
    progress: Function,
    pause: Function,
    stop: Promise,
) -> Promise {
    let report = move |step| {
        if let LoadProgress::Upload { done, total, .. } = step {
            let _ = progress.call2(&JsValue::NULL, &(done as f64).into(), &(total as f64).into());
        }
    };
    spawn(stop, async move {
        let (builder, model) = prepare(files, own_files, &options).await?;
        let builder = builder.on_progress(report).between_steps(move || {
            let turn = pause.call0(&JsValue::NULL).unwrap_or_default();
            Box::pin(async { drop(JsFuture::from(turn.unchecked_into::<Promise>()).await) })
        });
        let (model, engine_loop) = builder.open_local(model).1.await?;
        spawn_local(engine_loop);
        Ok(Model::new(model).into())
    })
}

/// Resolves to what the headers tell, as JSON. A model that is not supported is an error.
#[wasm_bindgen]
pub fn inspect(files: Vec<Bytes>, own_files: usize, options: String, stop: Promise) -> Promise {
    spawn(stop, async move {
        let (builder, model) = prepare(files, own_files, &options).await?;
        let mut inspection = builder.inspect(model)?;
        let memory = inspection.memory()?;
        let fixed = memory.total().saturating_sub(memory.per_token * u64::from(memory.context));
        let key = |key| inspection.metadata().get::<&str>(key).ok().flatten();
        let mut found = json!({
            "name": key("general.name"),
            "architecture": key("general.architecture"),
            "memory": {"fixed": fixed, "perToken": memory.per_token},
        });
        match inspection.place().await {
            Ok(place) => (found["device"], found["context"]) = (device(&place.device), place.context.into()),
            Err(error) => {
                found["error"] = JsValue::from(crate::bridge::Failure::from(error)).as_string().into()
            }
        }
        text(&found)
    })
}

/// Refuses wrong options before anything is downloaded.
#[wasm_bindgen(js_name = checkOptions)]
pub fn check_options(options: &str) -> Result<(), JsValue> {
    Ok(builder(options).map(drop)?)
}

pub fn device(device: &Device) -> Value {
    let is_gpu = device.backend == Some(BackendKind::Gpu);
    let reason = device.reason.as_ref().filter(|_| !is_gpu);
    json!({"backend": if is_gpu { "gpu" } else { "cpu" }, "name": device.name, "fallbackReason": reason})
}

/// The files after the model's own are its draft's.
async fn prepare(mut files: Vec<Bytes>, own_files: usize, options: &str) -> Result<(Builder, Gguf)> {
    let builder = builder(options)?;
    let draft = files.split_off(own_files);
    let builder = if draft.is_empty() { builder } else { builder.draft_model(gguf(draft).await?) };
    Ok((builder, gguf(files).await?))
}

fn builder(options: &str) -> Result<Builder> {
    let mut fields = Fields::new(parse(options)?)?;
    let mut builder = weftline::Model::builder();
    macro_rules! set {
        ($setter:ident, $value:expr) => {
            builder = $value?.into_iter().fold(builder, Builder::$setter)
        };
    }
    let backends = [
        ("auto", BackendKind::Auto),
        ("gpu", BackendKind::Gpu),
        ("cpu", BackendKind::Cpu),
        ("reference", BackendKind::Reference),
    ];
    let caches = [
        ("f32", CacheType::F32),
        ("f16", CacheType::F16),
        ("q8_0", CacheType::Q8_0),
        ("q4_0", CacheType::Q4_0),
        ("tiered", CacheType::Tiered),
        ("basis", CacheType::Basis),
    ];
    let occasions = [("auto", Speculate::Auto), ("on", Speculate::On), ("off", Speculate::Off)];
    let features = [("all", GpuFeatures::Native), ("minimal", GpuFeatures::Minimal)];
    let precisions = [("fast", Precision::Fast), ("exact", Precision::Exact)];
    set!(backend, one_of(&mut fields, "backend", &backends));
    set!(gpu_features, one_of(&mut fields, "gpuFeatures", &features));
    set!(cache_type, one_of(&mut fields, "cacheType", &caches));
    set!(quantize, one_of(&mut fields, "quantize", &[("q8_0", Format::Q8_0), ("q4_0", Format::Q4_0)]));
    set!(precision, one_of(&mut fields, "precision", &precisions));
    set!(context, fields.within("context", 1..=u32::MAX));
    set!(endless, fields.optional("endless"));
    set!(speculate, one_of(&mut fields, "speculate", &occasions));
    if one_of(&mut fields, "draft", &[("lookup", ())])?.is_some() {
        builder = builder.draft_lookup();
    }
    set!(parallel, fields.within("parallel", 1..=u32::MAX));
    set!(queue, fields.optional("queue"));
    set!(cache_budget, fields.optional("cacheBudget"));
    set!(chat_template, fields.optional::<String>("chatTemplate"));
    fields.finish()?;
    Ok(builder)
}

fn one_of<T: Copy>(fields: &mut Fields, field: &str, choices: &[(&str, T)]) -> Result<Option<T>, ApiError> {
    let Some(wanted) = fields.optional::<String>(field)? else { return Ok(None) };
    let found = choices.iter().find(|(name, _)| *name == wanted).map(|&(_, choice)| Some(choice));
    let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
    found.ok_or_else(|| ApiError::invalid(field, format!("it must be one of {}", names.join(", "))))
}
