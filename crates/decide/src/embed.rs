//! Text embeddings: the model's final hidden states, pooled into one vector.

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
    /// The hidden state of the last token.
    Last,
    /// The mean of all hidden states.
    Mean,
    /// The hidden state of the first token (CLS pooling).
    First,
    /// The largest value in each dimension.
    Max,
    /// The mean in which the nth token has the weight n.
    WeightedMean,
    /// The sum of all hidden states, divided by the square root of their number.
    MeanSqrtLen,
}

impl Pooling {
    /// The positions whose hidden states this pooling needs, in a text of `length` tokens.
    fn positions(self, length: u32) -> Range<u32> {
        match self {
            Self::Last => length - 1..length,
            Self::First => 0..1,
            _ => 0..length,
        }
    }

    /// Pools the first `dimensions` values of `rows`, which are the hidden states at
    /// [`positions`](Self::positions).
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

/// The embedding settings in a model's metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct EmbeddingConfig {
    /// The model's pooling, or the name of one that is not supported.
    pooling: Result<Pooling, String>,
    /// The default prompt, which is put before every text.
    prompt: String,
    /// How many leading values a vector keeps by default.
    dimensions: Option<u32>,
    /// A step of the model's pipeline that cannot be done, such as a dense layer after pooling.
    unsupported: Option<String>,
}

impl EmbeddingConfig {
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
    inputs: Vec<EmbeddingInput>,
    /// The pooling. The default is what the model's metadata says, or else [`Pooling::Last`].
    pub pooling: Option<Pooling>,
    /// Whether to scale each vector to length 1, as by default.
    pub normalize: Option<bool>,
    /// Keeps only this many leading values of each vector, which suits Matryoshka embedding models.
    pub dimensions: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
enum EmbeddingInput {
    Text(String),
    Ids(Vec<u32>),
}

/// A vector for each input.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Embeddings {
    /// The model's name.
    pub model: String,
    /// The vectors, in the order of the inputs.
    pub vectors: Vec<Vec<f32>>,
    /// The pooling that was used.
    pub pooling: Pooling,
    /// The number of tokens in all inputs.
    pub tokens: usize,
}

impl EmbedRequest {
    /// A request for plain texts. Each text gets BOS, EOS and a default prompt where the model's files say so.
    /// No chat template is applied.
    pub fn new(texts: impl IntoIterator<Item: Into<String>>) -> Self {
        Self {
            inputs: texts.into_iter().map(|text| EmbeddingInput::Text(text.into())).collect(),
            ..Self::default()
        }
    }

    /// Adds a plain text, which is treated like those given to [`new`](Self::new).
    pub fn push_text(&mut self, text: impl Into<String>) {
        self.inputs.push(EmbeddingInput::Text(text.into()));
    }

    /// Adds an input of exactly these token ids.
    pub fn push_ids(&mut self, ids: Vec<u32>) {
        self.inputs.push(EmbeddingInput::Ids(ids));
    }
}

impl Decider {
    /// Embeds every input, several in each batch. If any input is refused, none is run.
    pub async fn embed(&self, request: &EmbedRequest) -> Result<Embeddings> {
        let embedding = &self.info.embedding;
        let pooling = embedding.pooling(request.pooling)?;
        let width = self.info.hidden_size;
        let usual_dimensions =
            embedding.dimensions.map_or(width, |dimensions| width.min(dimensions as usize));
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

    fn input_ids(&self, inputs: &[EmbeddingInput], index: usize) -> Result<Vec<u32>> {
        let field = if inputs.len() == 1 { "input".to_owned() } else { format!("input[{index}]") };
        let context = self.engine.context();
        let ids = match &inputs[index] {
            EmbeddingInput::Ids(ids) => ids.clone(),
            EmbeddingInput::Text(text) if text.is_empty() => Vec::new(),
            EmbeddingInput::Text(text) if self.tokenizer.surely_exceeds(text, context as usize) => {
                return Err(Error::FarTooLong { field, context });
            }
            EmbeddingInput::Text(text) => {
                let ids = self.tokenizer.encode(&format!("{}{text}", self.info.embedding.prompt));
                self.tokenizer.with_eos(self.tokenizer.with_bos(ids))
            }
        };
        let vocabulary = self.tokenizer.vocab_size();
        if ids.is_empty() {
            return refuse(field, "is empty; give some text");
        }
        if ids.len() > context as usize {
            return Err(Error::TooLong { field, tokens: ids.len(), context });
        }
        if let Some(id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            return refuse(field, format!("holds the token {id}, outside the vocabulary of {vocabulary}"));
        }
        Ok(ids)
    }
}
