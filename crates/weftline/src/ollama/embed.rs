//! Answers `/api/embed` and the older `/api/embeddings`.

use std::time::Instant;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use weftline_decide::{EmbedRequest, Embeddings, Error as DecideError};

use super::encoder::nanoseconds;
use super::keep_alive::KeepAlive;
use crate::Error;
use crate::protocol::{ApiError, Evaluated, Job, JsonRequest, ServedModel};

/// The most texts in one request.
const MAX_INPUTS: usize = 2048;

#[derive(Deserialize)]
struct BatchFields {
    input: Option<Input>,
    truncate: Option<bool>,
    /// 0 stands for all.
    dimensions: Option<usize>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a text or a list of texts")]
enum Input {
    One(String),
    Many(Vec<String>),
}

#[derive(Deserialize)]
struct SingleFields {
    #[serde(default)]
    prompt: String,
}

/// The texts to embed, and how.
struct Batch {
    texts: Vec<String>,
    /// Whether a text that exceeds the context is cut, instead of being refused.
    truncate: bool,
    normalize: bool,
    dimensions: Option<usize>,
}

fn texts_of(input: Option<Input>) -> Vec<String> {
    match input {
        Some(Input::Many(texts)) => texts,
        Some(Input::One(text)) if !text.is_empty() => vec![text],
        _ => Vec::new(),
    }
}

/// Checks a request to `/api/embed` for a model that is not loaded, and answers it if it only unloads that model.
pub(super) fn check_batch(model: &str, body: Value) -> Result<Option<Value>, ApiError> {
    let (fields, keep_alive): (BatchFields, _) = read(body)?;
    let only_unloads = texts_of(fields.input).is_empty() && keep_alive.unloads();
    Ok(only_unloads.then(|| json!({"model": model, "embeddings": []})))
}

/// Like [`check_batch`], for `/api/embeddings`.
pub(super) fn check_single(_model: &str, body: Value) -> Result<Option<Value>, ApiError> {
    let (fields, keep_alive): (SingleFields, _) = read(body)?;
    Ok((fields.prompt.is_empty() && keep_alive.unloads()).then(|| json!({"embedding": []})))
}

/// Answers `/api/embed`, whose vectors have length 1. A request without texts only loads the model.
/// Vectors from the wrong model would go unnoticed, so both routes check the model's name.
pub(super) fn answer_batch(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    let started = Instant::now();
    served.check_name(body["model"].as_str())?;
    let (fields, keep_alive): (BatchFields, _) = read(body)?;
    let texts = texts_of(fields.input);
    if texts.is_empty() {
        return Ok(keep_alive.apply(Job::Respond(json!({"model": served.name(), "embeddings": []}))));
    }
    if texts.len() > MAX_INPUTS {
        return Err(ApiError::invalid("input", format!("it may hold {MAX_INPUTS} texts")));
    }
    let batch = Batch {
        texts,
        truncate: fields.truncate.unwrap_or(true),
        normalize: true,
        dimensions: fields.dimensions.filter(|&dimensions| dimensions > 0),
    };
    let served = served.clone();
    Ok(keep_alive.apply(Job::Await(Box::pin(async move {
        let embeddings = batch.embed(&served).await?;
        let response = json!({
            "model": served.name(),
            "embeddings": embeddings.vectors,
            "total_duration": nanoseconds(started.elapsed()),
            "load_duration": 0,
            "prompt_eval_count": embeddings.tokens,
        });
        Ok(Evaluated { response, prompt_tokens: embeddings.tokens as u64 })
    }))))
}

/// Answers `/api/embeddings`, whose one vector is not normalized.
pub(super) fn answer_single(served: &ServedModel, body: Value) -> Result<Job, ApiError> {
    served.check_name(body["model"].as_str())?;
    let (fields, keep_alive): (SingleFields, _) = read(body)?;
    if fields.prompt.is_empty() {
        return Ok(keep_alive.apply(Job::Respond(json!({"embedding": []}))));
    }
    let batch = Batch { texts: vec![fields.prompt], truncate: true, normalize: false, dimensions: None };
    let served = served.clone();
    Ok(keep_alive.apply(Job::Await(Box::pin(async move {
        let embeddings = batch.embed(&served).await?;
        let response = json!({"embedding": embeddings.vectors[0]});
        Ok(Evaluated { response, prompt_tokens: embeddings.tokens as u64 })
    }))))
}

/// Reads a route's own fields.
fn read<T: DeserializeOwned>(body: Value) -> Result<(T, KeepAlive), ApiError> {
    let mut json = JsonRequest::new(body)?;
    json.limit_values(&[])?;
    let fields = json.take()?;
    let keep_alive = KeepAlive::read(&mut json)?;
    // The options are for loading and for sampling, so none of them changes a vector.
    json.take_value("options");
    json.ignore_unread()?;
    Ok((fields, keep_alive))
}

impl Batch {
    async fn embed(mut self, served: &ServedModel) -> Result<Embeddings, ApiError> {
        let mut max_tokens = served.model().context() as usize;
        loop {
            // A model adds tokens of its own to each text, and only a refusal tells how many. A refused request
            // runs nothing.
            let refusal = match served.decider().embed(&self.request()).await {
                Ok(embeddings) => return Ok(embeddings),
                Err(refusal) => refusal,
            };
            let excess = match &refusal {
                DecideError::TooLong { tokens, context, .. } => tokens - *context as usize,
                DecideError::FarTooLong { .. } => 1,
                _ => return Err(Error::from(refusal).into()),
            };
            if !self.truncate {
                return Err(Error::from(refusal).into());
            }
            if !self.cut_texts(served, max_tokens) {
                if excess >= max_tokens {
                    return Err(Error::from(refusal).into());
                }
                max_tokens -= excess;
                self.cut_texts(served, max_tokens);
            }
        }
    }

    fn request(&self) -> EmbedRequest {
        let mut request = EmbedRequest::new(&self.texts);
        request.normalize = Some(self.normalize);
        request.dimensions = self.dimensions;
        request
    }

    /// Cuts each text to its first `max_tokens` tokens. Returns whether any text became shorter.
    fn cut_texts(&mut self, served: &ServedModel, max_tokens: usize) -> bool {
        let tokenizer = served.model().tokenizer();
        let mut has_cut = false;
        for text in &mut self.texts {
            let ids = tokenizer.encode(text);
            if ids.len() > max_tokens {
                let start = tokenizer.decode(&ids[..max_tokens]);
                // The cut may fall inside a character.
                let start = start.trim_end_matches(char::REPLACEMENT_CHARACTER);
                has_cut |= start.len() < text.len();
                *text = start.to_owned();
            }
        }
        has_cut
    }
}
