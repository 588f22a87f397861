//! The calls on an open model. Each takes a promise, `stop`, that cancels it by settling.

use futures_lite::StreamExt;
use js_sys::{Array, Float32Array, Function, Promise};
use serde_json::{Value, json};
use wasm_bindgen::prelude::*;
use weftline::chat::openai::Fields;
use weftline::decide::{self, Decider, EmbedRequest, Head, Profile, ScanRequest};
use weftline::openai::{Completion, OpenAi};
use weftline::{Prompt, ReadoutRequest};

use crate::bridge::{Failure, Result, parse, spawn, text};

/// An open model. Its memory is freed with the last of it and its calls.
#[wasm_bindgen]
#[derive(Clone)]
pub struct Model {
    api: OpenAi,
    decider: Decider,
    snapshot: Option<weftline::Snapshot>,
}

/// Evaluated tokens, kept until this is freed.
#[wasm_bindgen]
pub struct Snapshot(weftline::Snapshot);

impl Model {
    pub fn new(model: weftline::Model) -> Self {
        let decider = model.decider();
        Self { api: OpenAi::new(model, &decider.info().name), decider, snapshot: None }
    }

    fn prompt(&self, fields: &mut Fields) -> Result<Prompt> {
        Ok(self.snapshot.iter().fold(Prompt::new(fields.required::<Vec<u32>>("ids")?), Prompt::snapshot))
    }
}

#[wasm_bindgen]
impl Model {
    /// What does not change, as JSON.
    pub fn describe(&self) -> String {
        let model = self.api.model();
        let facts = json!({
            "name": self.api.name(),
            "device": crate::open::device(model.device()),
            "context": model.context(),
            "vocabulary": model.vocabulary(),
            "hiddenSize": model.hidden_size(),
        });
        facts.to_string()
    }

    /// Another handle, whose prompts continue from `snapshot`.
    pub fn continuing(&self, snapshot: &Snapshot) -> Self {
        let Snapshot(snapshot) = snapshot;
        Self { api: self.api.clone().snapshot(snapshot), snapshot: Some(snapshot.clone()), ..self.clone() }
    }

    /// Loads a head file.
    #[wasm_bindgen(js_name = addHead)]
    pub fn add_head(&mut self, name: &str, file: &[u8]) -> Result<(), JsValue> {
        let with_head = Head::from_bytes(file).and_then(|head| self.decider.clone().head(name, head));
        self.decider = with_head.map_err(Failure::from)?;
        Ok(())
    }

    /// Takes the name of a built-in profile, or a profile's JSON.
    #[wasm_bindgen(js_name = setProfile)]
    pub fn set_profile(&mut self, profile: &str) -> Result<(), JsValue> {
        let profile = Profile::built_in(profile).map_or_else(|| Profile::from_json(profile), Ok);
        self.decider = self.decider.clone().profile(profile.map_err(Failure::from)?);
        Ok(())
    }

    /// Resolves to the reply's JSON. Before that, `emit` is given the JSON of each chunk or step of progress.
    pub fn call(&self, method: String, body: String, emit: Function, stop: Promise) -> Promise {
        let Self { api, decider, .. } = self.clone();
        let emit = move |event: Value| drop(emit.call1(&JsValue::NULL, &event.to_string().into()));
        spawn(stop, async move {
            let body = parse(&body)?;
            match &*method {
                "chat" => reply(api.chat(body)?, emit).await,
                "complete" => reply(api.complete(body)?, emit).await,
                "tokenize" => text(&api.tokenize(body)?["tokens"]),
                "detokenize" => {
                    text(&api.model().tokenizer().decode(&Fields::new(body)?.required::<Vec<u32>>("ids")?))
                }
                "ask" => text(&decider.ask(&decide::Request::from_value(body)?).await?),
                "scan" => {
                    let progress = |done, total| emit(json!({"done": done, "total": total}));
                    text(&decider.scan_with_progress(&ScanRequest::from_value(body)?, progress).await?)
                }
                "embed" => {
                    let request = EmbedRequest::from_value(body)?;
                    text(&decider.embed(&request).await?.to_openai(request.base64))
                }
                "stats" => {
                    let stats = api.model().stats();
                    text(&json!({
                        "running": stats.running,
                        "waiting": stats.waiting,
                        "snapshots": stats.snapshots,
                        "steps": stats.steps,
                        "speculation": stats.speculation,
                        "deviceBytes": stats.device_bytes,
                        "heapBytes": core::arch::wasm32::memory_size::<0>() as u64 * 65536,
                    }))
                }
                "forget" => {
                    api.model().clear_cache();
                    text(&())
                }
                other => Err(Failure::new("internal_error", format!("there is no method `{other}`"))),
            }
        })
    }

    /// Resolves to `[logits, hidden states, cached tokens]`, the first two with a `Float32Array` for each position.
    pub fn readout(&self, body: String, stop: Promise) -> Promise {
        let this = self.clone();
        spawn(stop, async move {
            let mut fields = Fields::new(parse(&body)?)?;
            let request =
                ReadoutRequest::new(this.prompt(&mut fields)?, fields.required::<Vec<u32>>("positions")?)
                    .logits(fields.optional("logits")?.unwrap_or(true))
                    .hidden(fields.optional("hidden")?.unwrap_or(true));
            fields.finish()?;
            let found = this.api.model().readout_async(request)?.await?;
            let rows =
                |rows: &[Vec<f32>]| rows.iter().map(|row| Float32Array::from(&row[..])).collect::<Array>();
            Ok(Array::of3(&rows(&found.logits), &rows(&found.hidden), &found.usage.cached_tokens.into())
                .into())
        })
    }

    /// Resolves to a [`Snapshot`].
    pub fn snapshot(&self, body: String, stop: Promise) -> Promise {
        let this = self.clone();
        spawn(stop, async move {
            let prompt = this.prompt(&mut Fields::new(parse(&body)?)?)?;
            Ok(Snapshot(this.api.model().snapshot_async(prompt)?.await?).into())
        })
    }
}

/// A stream begins with `null`, which tells that the request was accepted.
async fn reply(mut completion: Completion, emit: impl Fn(Value)) -> Result<JsValue> {
    if !completion.is_stream() {
        return text(&completion.response().await?);
    }
    emit(Value::Null);
    while let Some(chunk) = completion.next().await {
        emit(chunk?);
    }
    text(&())
}
