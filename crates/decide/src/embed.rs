//! Embeddings: hidden states, pooled.

use std::ops::Range;

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use weftline_engine::{Checkpoint, Prompt, ReadoutRequest};

use crate::error::refuse;
use crate::math::{add_scaled, dot, widen};
use crate::{Decider, Error, Result};

/// How a text's hidden states become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Pooling {
    /// The last token's.
    Last,
    /// The mean of all.
    Mean,
    /// The first token's (CLS pooling).
    First,
    /// The largest value in each dimension.
    Max,
    /// The mean in which the nth token has the weight n.
    WeightedMean,
    /// The sum of all, divided by the square root of their number.
    MeanSqrtLen,
}

impl Pooling {
    /// The positions whose hidden states it needs, in a text of `length` tokens.
    fn positions(self, length: u32) -> Range<u32> {
        match self {
            Self::Last => length - 1..length,
            Self::First => 0..1,
            _ => 0..length,
        }
    }

    /// Pools the first `dimensions` values of the hidden states at those positions.
    fn pool(self, rows: &[Vec<f32>], dimensions: usize) -> Vec<f64> {
        if self == Self::Max {
            let largest = |column: usize| rows.iter().map(|row| row[column]).fold(f32::MIN, f32::max);
            return (0..dimensions).map(|column| largest(column).into()).collect();
        }
        let count = rows.len() as f64;
        let mut sum = vec![0.0; dimensions];
        for (index, row) in rows.iter().enumerate() {
            let weight = match self {
                Self::WeightedMean => (index + 1) as f64 / (count * (count + 1.0) / 2.0),
                Self::MeanSqrtLen => count.sqrt().recip(),
                _ => count.recip(),
            };
            add_scaled(&mut sum, weight, &widen(row));
        }
        sum
    }
}

/// How a model's files say that it embeds a text.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Embedder {
    /// The model's pooling, or the name of one that is not supported.
    pooling: Result<Pooling, String>,
    /// Goes before every text.
    prompt: String,
    /// How many leading values a vector keeps by default.
    dimensions: Option<u32>,
    /// A step of the model's pipeline that cannot be done, such as a dense layer after pooling.
    unsupported: Option<String>,
}

impl Embedder {
    pub(crate) fn read(checkpoint: &Checkpoint) -> Self {
        let metadata = checkpoint.metadata();
        let text = |key: &str| metadata.get::<&str>(key).ok().flatten();
        let number = |key: &str| metadata.get::<u32>(key).ok().flatten();
        let architecture = text("general.architecture").unwrap_or_default();
        let pooling = match text("sentence_transformers.pooling_mode") {
            Some("max") => Ok(Pooling::Max),
            Some("weightedmean") => Ok(Pooling::WeightedMean),
            Some("mean_sqrt_len_tokens") => Ok(Pooling::MeanSqrtLen),
            Some(other) => Err(format!("`{other:.100}`")),
            None => match number(&format!("{architecture}.pooling_type")) {
                None | Some(0 | 3) => Ok(Pooling::Last),
                Some(1) => Ok(Pooling::Mean),
                Some(2) => Ok(Pooling::First),
                Some(other) => Err(format!("type {other}")),
            },
        };
        Self {
            pooling,
            prompt: text("sentence_transformers.prompt").unwrap_or_default().into(),
            dimensions: number("sentence_transformers.truncate_dim"),
            unsupported: text("sentence_transformers.unsupported").map(String::from),
        }
    }

    /// The pooling that a request asks for, or else the model's own.
    fn pooling(&self, requested: Option<Pooling>) -> Result<Pooling> {
        if let Some(step) = &self.unsupported {
            return refuse(
                "pooling",
                format!("cannot be done: the model has {step}, which is not supported"),
            );
        }
        match (requested, &self.pooling) {
            (Some(pooling), _) | (None, &Ok(pooling)) => Ok(pooling),
            (None, Err(name)) => {
                refuse("pooling", format!("must be given: the model's own, {name}, is not supported"))
            }
        }
    }
}

/// The texts or token ids to embed.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct EmbedRequest {
    inputs: Vec<Input>,
    /// By default what the model's metadata says, or else [`Pooling::Last`].
    pub pooling: Option<Pooling>,
    /// Whether to scale each vector to length 1, as by default.
    pub normalize: Option<bool>,
    /// Keeps only this many leading values, which suits models trained for it.
    pub dimensions: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
enum Input {
    Text(String),
    Ids(Vec<u32>),
}

/// A vector for each input.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Embeddings {
    /// The model's name.
    pub model: String,
    /// In the order of the inputs.
    pub vectors: Vec<Vec<f32>>,
    /// How they were pooled.
    pub pooling: Pooling,
    /// The tokens of all inputs.
    pub tokens: usize,
}

impl EmbedRequest {
    /// Plain texts. They get BOS, EOS and a default prompt where the model's files say so, and no template.
    pub fn new(texts: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { inputs: texts.into_iter().map(|text| Input::Text(text.into())).collect(), ..Self::default() }
    }

    /// Adds a plain text, which is treated like those given to [`new`](Self::new).
    pub fn push_text(&mut self, text: impl Into<String>) {
        self.inputs.push(Input::Text(text.into()));
    }

    /// Adds an input of exactly these token ids.
    pub fn push_ids(&mut self, ids: Vec<u32>) {
        self.inputs.push(Input::Ids(ids));
    }
}

impl Decider {
    /// Embeds every input, several in each batch. If one is refused, none is run.
    pub async fn embed(&self, request: &EmbedRequest) -> Result<Embeddings> {
        let embedder = &self.info.embedder;
        let pooling = embedder.pooling(request.pooling)?;
        let width = self.info.hidden_size;
        let usual_dimensions = embedder.dimensions.map_or(width, |dimensions| width.min(dimensions as usize));
        let dimensions = request.dimensions.unwrap_or(usual_dimensions);
        if !(1..=width).contains(&dimensions) {
            return refuse("dimensions", format!("must be from 1 to the model's {width}, not {dimensions}"));
        }
        if request.inputs.is_empty() {
            return refuse("input", "is empty; give at least one text");
        }
        let prompts = (0..request.inputs.len()).map(|index| self.input_ids(&request.inputs, index));
        let prompts: Vec<Vec<u32>> = prompts.collect::<Result<_>>()?;
        let tokens = prompts.iter().map(Vec::len).sum();

        let embed = |ids: Vec<u32>| async move {
            let positions = pooling.positions(ids.len() as u32);
            let prompt = Prompt::new(ids).exact(self.exact);
            let rows =
                self.engine.readout(ReadoutRequest::new(prompt, positions).logits(false))?.await?.hidden;
            let pooled = pooling.pool(&rows, dimensions);
            let length =
                if request.normalize == Some(false) { 1.0 } else { dot(&pooled, &pooled).sqrt().max(1e-12) };
            Result::<_>::Ok(pooled.iter().map(|value| (value / length) as f32).collect::<Vec<_>>())
        };
        let vectors = stream::iter(prompts).map(embed).buffered(self.in_flight(1)).try_collect().await?;
        Ok(Embeddings { model: self.info.name.clone(), vectors, pooling, tokens })
    }

    fn input_ids(&self, inputs: &[Input], index: usize) -> Result<Vec<u32>> {
        let field = if inputs.len() == 1 { "input".to_owned() } else { format!("input[{index}]") };
        let context = self.engine.context();
        let ids = match &inputs[index] {
            Input::Ids(ids) => ids.clone(),
            Input::Text(text) if text.is_empty() => Vec::new(),
            Input::Text(text) if self.tokenizer.surely_exceeds(text, context as usize) => {
                return Err(Error::FarTooLong { field, context });
            }
            Input::Text(text) => {
                let ids = self.tokenizer.encode(&format!("{}{text}", self.info.embedder.prompt));
                self.tokenizer.with_eos(self.tokenizer.with_bos(ids))
            }
        };
        let vocabulary = self.tokenizer.vocab_size();
        match ids.iter().find(|&&id| id as usize >= vocabulary) {
            _ if ids.is_empty() => refuse(field, "is empty; give some text"),
            _ if ids.len() > context as usize => Err(Error::TooLong { field, tokens: ids.len(), context }),
            Some(id) => {
                refuse(field, format!("holds the token {id}, outside the vocabulary of {vocabulary}"))
            }
            None => Ok(ids),
        }
    }
}
