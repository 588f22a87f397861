//! Heads and their files.

use std::fmt;

use half::f16;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::math::{dot, widen};
use crate::{Error, Result};

const MAX_HEADER_BYTES: usize = 1 << 20;
/// Of each of the two matrices.
const MAX_WEIGHTS: u64 = 1 << 24;

/// The token at which a head reads its query.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Mark {
    /// The state's last token.
    State,
    /// The profile's decide mark, which ends the question.
    Question,
}

/// A bilinear form over two hidden states: `(Wq·a + bq) · (Wk·b + bk) / temperature + score_offset`.
#[derive(Clone, PartialEq)]
pub struct Head {
    pub(crate) query: Affine,
    pub(crate) key: Affine,
    pub(crate) temperature: f64,
    pub(crate) offset: f64,
    pub(crate) mark: Mark,
    /// The rest of the file's JSON: what the head was fitted for.
    pub(crate) origin: Map<String, Value>,
}

/// `W·x + b`, with a row of `weights` for each of `bias`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Affine {
    pub weights: Vec<f64>,
    pub bias: Vec<f64>,
}

impl Affine {
    pub fn width(&self) -> usize {
        self.weights.len() / self.bias.len()
    }

    pub fn apply(&self, x: &[f64]) -> Vec<f64> {
        self.weights.chunks(self.width()).zip(&self.bias).map(|(row, bias)| dot(row, x) + bias).collect()
    }
}

impl Head {
    /// Reads a head file: a little-endian `u32` length, that much JSON, then Wq, bq, Wk and bk as `f16`.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let Some((length, rest)) = bytes.split_first_chunk() else {
            return damaged("length", format!("takes 4 bytes, but the file has {}", bytes.len()));
        };
        let length = u32::from_le_bytes(*length) as usize;
        let Some((json, values)) = rest.split_at_checked(length) else {
            let problem =
                format!("is {length}, but {} bytes follow; it is cut short or not a head", rest.len());
            return damaged("length", problem);
        };
        if length > MAX_HEADER_BYTES {
            return damaged("header", format!("has {length} bytes, over the limit of {MAX_HEADER_BYTES}"));
        }
        let mut origin: Map<String, Value> = serde_json::from_slice(json)
            .or_else(|error| damaged("header", format!("is not a JSON object ({error})")))?;

        let mut size = |field| match origin.shift_remove(field).and_then(|value| value.as_u64()) {
            Some(size @ 1..0x100_0000) => Ok(size),
            _ => damaged(field, "must be a whole number from 1 to 16777215"),
        };
        let rows = size("headDim")?;
        let width = size("hiddenSize")?;
        if rows * width > MAX_WEIGHTS {
            return damaged("headDim", format!("times `hiddenSize` is over the limit of {MAX_WEIGHTS}"));
        }
        let temperature = origin.shift_remove("temperature").and_then(|value| value.as_f64());
        let Some(temperature) = temperature.filter(|&temperature| temperature >= 1e-30) else {
            return damaged("temperature", "must be a number above 0");
        };
        let mut optional = |field| origin.shift_remove(field).filter(|value| !value.is_null());
        let Some(offset) = optional("score_offset").map_or(Some(0.0), |value| value.as_f64()) else {
            return damaged("score_offset", "must be a number");
        };
        let Ok(mark) = optional("marks").map_or(Ok(Mark::Question), Mark::deserialize) else {
            return damaged("marks", "must be \"state\" or \"question\"");
        };

        let mut rest = values;
        let shape = format!("for `headDim` {rows} and `hiddenSize` {width}");
        let mut part = |field, count: u64| {
            let Some(bytes) = usize::try_from(2 * count).ok().and_then(|size| rest.split_off(..size)) else {
                return damaged(field, format!("is cut short {shape}; get the file again"));
            };
            let values: Vec<f64> =
                bytes.as_chunks().0.iter().map(|&v| f16::from_le_bytes(v).to_f64()).collect();
            match values.iter().all(|value| value.is_finite()) {
                true => Ok(values),
                false => damaged(field, "holds a number that is not finite; get the file again"),
            }
        };
        let query = Affine { weights: part("Wq", rows * width)?, bias: part("bq", rows)? };
        let key = Affine { weights: part("Wk", rows * width)?, bias: part("bk", rows)? };
        if !rest.is_empty() {
            return damaged("bk", format!("is followed by {} bytes too many {shape}", rest.len()));
        }
        Ok(Self { query, key, temperature, offset, mark, origin })
    }

    /// The contents of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut header = serde_json::json!({
            "headDim": self.query.bias.len(),
            "hiddenSize": self.hidden_size(),
            "temperature": self.temperature,
            "score_offset": self.offset,
            "marks": self.mark,
        });
        self.origin.iter().for_each(|(key, value)| header[key] = value.clone());
        let header = header.to_string();
        let values = [&self.query, &self.key].into_iter().flat_map(|map| map.weights.iter().chain(&map.bias));
        let values = values.flat_map(|&value| f16::from_f64(value).to_le_bytes());
        (header.len() as u32).to_le_bytes().into_iter().chain(header.bytes()).chain(values).collect()
    }

    /// The width of the hidden states that it reads.
    pub fn hidden_size(&self) -> usize {
        self.query.width()
    }

    /// Whether the second hidden state has no effect, and so need not be read.
    pub(crate) fn is_linear(&self) -> bool {
        self.key.weights.iter().all(|&weight| weight == 0.0)
    }

    /// The raw value of `a` with each of `keys`.
    pub(crate) fn raws(&self, a: &[f32], keys: &[Vec<f32>]) -> Vec<f64> {
        let query = self.query.apply(&widen(a));
        keys.iter()
            .map(|b| dot(&query, &self.key.apply(&widen(b))) / self.temperature + self.offset)
            .collect()
    }
}

impl fmt::Debug for Head {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Head").field("mark", &self.mark).field("origin", &self.origin).finish_non_exhaustive()
    }
}

pub(crate) fn damaged<T>(field: &'static str, problem: impl Into<String>) -> Result<T> {
    Err(Error::Head { field, problem: problem.into() })
}
