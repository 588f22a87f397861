//! Embeddings: hidden states, pooled.

use futures_util::{StreamExt, TryStreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use weftline_engine::ReadoutRequest;

use crate::error::refuse;
use crate::json::{Fields, from_json};
use crate::math::{add_scaled, dot, widen};
use crate::{Decider, Error, Result};

/// In a request that comes as JSON. It is OpenAI's limit too.
const MAX_INPUTS: usize = 2048;

/// How a text's hidden states become one vector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Pooling {
    /// The last token's.
    Last,
    /// The mean of all.
    Mean,
}

/// Texts to embed. In JSON it is OpenAI's embeddings request, with `pooling` and `normalize` added.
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
    /// Whether the client asked for base64, which only [`Embeddings::to_openai`] can give.
    pub base64: bool,
    /// The model that the client named. It chooses nothing here.
    pub model: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(untagged)]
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
    /// Plain texts. They get BOS and EOS where the model's metadata says so, and no template.
    pub fn new(texts: impl IntoIterator<Item: Into<String>>) -> Self {
        Self { inputs: texts.into_iter().map(|text| Input::Text(text.into())).collect(), ..Self::default() }
    }

    /// Checks parsed JSON.
    pub fn from_value(value: Value) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Inputs {
            Many(Vec<Input>),
            One(Input),
        }
        #[derive(Deserialize, PartialEq)]
        #[serde(rename_all = "lowercase")]
        enum Encoding {
            Float,
            Base64,
        }
        let known = ["input", "model", "encoding_format", "dimensions", "user", "pooling", "normalize"];
        let mut fields = Fields::new(value, "", &known)?;
        Ok(Self {
            inputs: match fields.required("input", "a text, a list of token ids, or a list of either")? {
                Inputs::Many(inputs) if inputs.len() > MAX_INPUTS => {
                    return refuse("input", format!("may hold {MAX_INPUTS} texts, not {}", inputs.len()));
                }
                Inputs::Many(inputs) => inputs,
                Inputs::One(input) => vec![input],
            },
            pooling: fields.optional("pooling", "\"last\" or \"mean\"")?,
            normalize: fields.optional("normalize", "true or false")?,
            dimensions: fields.optional("dimensions", "a whole number")?,
            base64: fields.optional("encoding_format", "\"float\" or \"base64\"")? == Some(Encoding::Base64),
            model: fields.optional("model", "a string")?,
        })
    }
}

from_json!(EmbedRequest);

impl Embeddings {
    /// The body of OpenAI's embeddings response. With `base64`, each vector is its little-endian bytes.
    pub fn to_openai(&self, base64: bool) -> Value {
        use base64::Engine;
        let data = self.vectors.iter().enumerate().map(|(index, vector)| {
            let bytes = || vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>();
            let embedding =
                if base64 { json!(base64::prelude::BASE64_STANDARD.encode(bytes())) } else { json!(vector) };
            json!({"object": "embedding", "index": index, "embedding": embedding})
        });
        let usage = json!({"prompt_tokens": self.tokens, "total_tokens": self.tokens});
        json!({"object": "list", "data": data.collect::<Value>(), "model": self.model, "usage": usage})
    }
}

impl Decider {
    /// Embeds every input, several in each batch. If one is refused, none is run.
    pub async fn embed(&self, request: &EmbedRequest) -> Result<Embeddings> {
        let pooling = match (request.pooling, self.info.pooling) {
            (Some(pooling), _) => pooling,
            (None, Some(1)) => Pooling::Mean,
            (None, None | Some(0 | 3)) => Pooling::Last,
            (None, Some(other)) => {
                return refuse(
                    "pooling",
                    format!("must be given: the model's own, type {other}, is not supported"),
                );
            }
        };
        let width = self.info.hidden_size;
        let dimensions = request.dimensions.unwrap_or(width);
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
            let end = ids.len() as u32;
            let positions = if pooling == Pooling::Mean { 0..end } else { end - 1..end };
            let rows = self.engine.readout(ReadoutRequest::new(ids, positions).logits(false))?.await?.hidden;
            let mut mean = vec![0.0; dimensions];
            rows.iter().for_each(|row| add_scaled(&mut mean, 1.0 / rows.len() as f64, &widen(row)));
            let length =
                if request.normalize == Some(false) { 1.0 } else { dot(&mean, &mean).sqrt().max(1e-12) };
            Result::<_>::Ok(mean.iter().map(|value| (value / length) as f32).collect::<Vec<_>>())
        };
        let vectors = stream::iter(prompts).map(embed).buffered(self.in_flight(1)).try_collect().await?;
        Ok(Embeddings { model: self.info.name.clone(), vectors, pooling, tokens })
    }

    fn input_ids(&self, inputs: &[Input], index: usize) -> Result<Vec<u32>> {
        let field = if inputs.len() == 1 { "input".to_owned() } else { format!("input[{index}]") };
        let ids = match &inputs[index] {
            Input::Ids(ids) => ids.clone(),
            Input::Text(text) if text.is_empty() => Vec::new(),
            Input::Text(text) => {
                let eos = self.tokenizer.eos().filter(|_| self.info.adds_eos);
                self.tokenizer.with_bos(self.tokenizer.encode(text)).into_iter().chain(eos).collect()
            }
        };
        let (context, vocabulary) = (self.engine.context(), self.tokenizer.vocab_size());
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
