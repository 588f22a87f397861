//! Translates a tensor of `transformers` to its GGUF counterpart, which may differ in its name, in the permutation
//! of its rows or columns, and in its values.

use std::borrow::Cow;
use std::ops::Range;

use weftline_gguf::Format;

use super::config::{LinearHeads, ModelConfig};
use crate::model::weight_loader::gather;
use crate::model::{ModelError, Result};

/// The names of the tensors outside the layers, in `transformers` and in GGUF.
const GLOBAL_NAMES: &[(&str, &str)] =
    &[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")];

/// The names of a layer's tensors, in `transformers` and in GGUF.
const LAYER_NAMES: &[(&str, &str)] = &[
    ("input_layernorm", "attn_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn.q_proj", "attn_q"),
    ("self_attn.k_proj", "attn_k"),
    ("self_attn.v_proj", "attn_v"),
    ("self_attn.o_proj", "attn_output"),
    ("self_attn.q_norm", "attn_q_norm"),
    ("self_attn.k_norm", "attn_k_norm"),
    ("mlp.gate_proj", "ffn_gate"),
    ("mlp.up_proj", "ffn_up"),
    ("mlp.down_proj", "ffn_down"),
    ("linear_attn.in_proj_qkv", "attn_qkv"),
    ("linear_attn.in_proj_z", "attn_gate"),
    ("linear_attn.in_proj_a", "ssm_alpha"),
    ("linear_attn.in_proj_b", "ssm_beta"),
    ("linear_attn.conv1d", "ssm_conv1d"),
    ("linear_attn.A_log", "ssm_a"),
    ("linear_attn.dt_bias", "ssm_dt.bias"),
    ("linear_attn.norm", "ssm_norm"),
    ("linear_attn.out_proj", "ssm_out"),
];

/// A permutation of rows or columns. The first `skip` indices stay in place. The rest form grids of `outer`
/// by `inner` cells, with `cell` indices in each cell, and each grid is transposed.
#[derive(Clone, Copy)]
struct Permutation {
    skip: u64,
    outer: u64,
    inner: u64,
    cell: u64,
}

impl Permutation {
    /// The stored index of the row or column that GGUF has at `index`.
    fn source(&self, index: u64) -> u64 {
        let Some(index) = index.checked_sub(self.skip) else { return index };
        let place = index / self.cell;
        let cells = self.outer * self.inner;
        let grid = place / cells;
        let place = place % cells;
        let stored = grid * cells + place % self.outer * self.inner + place / self.outer;
        self.skip + stored * self.cell + index % self.cell
    }

    /// Whether an axis of this `length` is a whole number of grids after the skipped indices.
    fn fits(&self, length: u64) -> bool {
        length
            .checked_sub(self.skip)
            .is_some_and(|rest| rest.is_multiple_of(self.outer * self.inner * self.cell))
    }
}

/// A stored tensor as GGUF would have it.
pub struct GgufTensor {
    pub name: String,
    /// The shape, fastest axis first.
    pub dims: Vec<u64>,
    pub transform: TensorTransform,
}

/// The steps that turn the stored rows of a tensor into GGUF's rows.
#[derive(Default)]
pub struct TensorTransform {
    rows: Option<Permutation>,
    columns: Option<Permutation>,
    /// Whether the values become F32, as GGUF's vectors and convolutions are.
    pub to_f32: bool,
    /// A function that is applied to each value of a tensor that becomes F32.
    map: Option<fn(f32) -> f32>,
}

impl TensorTransform {
    /// The range of stored rows that contains GGUF's `rows`.
    pub fn stored_rows(&self, rows: Range<u64>) -> Range<u64> {
        let Some(permutation) = self.rows else { return rows };
        let sources = rows.map(|row| permutation.source(row));
        sources.clone().min().unwrap_or(0)..sources.max().map_or(0, |last| last + 1)
    }

    /// Makes GGUF's `rows` from the bytes of their [`stored_rows`](Self::stored_rows).
    pub fn apply<'a>(
        &self,
        mut bytes: Cow<'a, [u8]>,
        format: Format,
        columns: u64,
        rows: Range<u64>,
    ) -> Result<Cow<'a, [u8]>> {
        if let Some(permutation) = self.rows {
            let first = self.stored_rows(rows.clone()).start;
            let row_bytes = format.bytes_for(columns) as usize;
            bytes = gather(&bytes, row_bytes, rows.clone().map(|row| permutation.source(row) - first)).into();
        }
        if let Some(permutation) = self.columns {
            let cells =
                (0..(rows.end - rows.start) * columns / permutation.cell).map(|cell| cell * permutation.cell);
            let sources =
                cells.map(|at| (at - at % columns + permutation.source(at % columns)) / permutation.cell);
            bytes = gather(&bytes, format.bytes_for(permutation.cell) as usize, sources).into();
        }
        if self.to_f32 {
            let values: Vec<f32> =
                format.decode(&bytes)?.into_iter().map(self.map.unwrap_or(|x| x)).collect();
            bytes = Format::F32.encode(&values)?.into();
        }
        Ok(bytes)
    }
}

/// Translates a stored tensor, or returns `None` if a text model does not use it. An unknown tensor keeps its
/// name, under which planning will refuse it.
pub fn translate(stored: &str, shape: &[usize], config: &ModelConfig) -> Result<Option<GgufTensor>> {
    let mut path = stored;
    while let Some(rest) = path.strip_prefix("model.").or(path.strip_prefix("language_model.")) {
        path = rest;
    }
    if path.starts_with("visual.") || path.starts_with("mtp.") || path.ends_with("rotary_emb.inv_freq") {
        return Ok(None);
    }
    let mut dims: Vec<u64> = shape.iter().rev().map(|&dim| dim as u64).collect();
    let wrong_shape = |found, expected: &str| ModelError::TensorShape {
        tensor: stored.into(),
        found,
        expected: expected.into(),
    };
    if dims.contains(&0) {
        return Err(wrong_shape(dims, "no empty axis"));
    }
    let (prefix, names, path) = match path.strip_prefix("layers.").and_then(|rest| rest.split_once('.')) {
        Some((layer, rest)) => (format!("blk.{layer}."), LAYER_NAMES, rest),
        None => (String::new(), GLOBAL_NAMES, path),
    };
    let stem = path.strip_suffix(".weight").or(path.strip_suffix(".bias")).unwrap_or(path);
    let Some(&(_, mut name)) = names.iter().find(|(known, _)| *known == stem) else {
        return Ok(Some(GgufTensor { name: stored.into(), dims, transform: TensorTransform::default() }));
    };

    let mut transform =
        TensorTransform { to_f32: dims.len() == 1 || name == "ssm_conv1d", ..TensorTransform::default() };
    if config.architecture == "qwen35" {
        match name {
            "ffn_norm" => name = "post_attention_norm",
            "ssm_a" => transform.map = Some(|log| -log.exp()),
            "ssm_conv1d" => dims.retain(|&dim| dim != 1),
            _ => {}
        }
        if name.ends_with("_norm") && name != "ssm_norm" {
            transform.map = Some(|offset| 1.0 + offset);
        }
    }
    if let Some(permutation) = permutation(name, config)? {
        // The permutation applies to a layer's outputs, which are the rows of a matrix or the values of a
        // vector. The exception is `ssm_out`, which has the permuted heads as its inputs.
        let by_column = dims.len() == 1 || name == "ssm_out";
        if dims.is_empty() || !permutation.fits(if by_column { dims[0] } else { dims[1..].iter().product() })
        {
            return Err(wrong_shape(dims, "the heads that config.json describes"));
        }
        if by_column {
            transform.columns = Some(permutation);
        } else {
            transform.rows = Some(permutation);
        }
    }
    let suffix = &path[stem.len()..];
    Ok(Some(GgufTensor { name: format!("{prefix}{name}{suffix}"), dims, transform }))
}

/// The permutation between the two layouts of the tensor that GGUF calls `name`, if they differ.
fn permutation(name: &str, config: &ModelConfig) -> Result<Option<Permutation>> {
    Ok(match (config.architecture, name) {
        // RoPE's pairs are the halves of a head in `transformers`, but adjacent in GGUF.
        ("llama", "attn_q" | "attn_k") => {
            Some(Permutation { skip: 0, outer: 2, inner: config.head_dim()?.div_ceil(2).into(), cell: 1 })
        }
        // Value heads are grouped by their key head in `transformers`, but cycle through them in GGUF.
        ("qwen35", _) => {
            let LinearHeads { num_k_heads, num_v_heads, head_dim } = config.linear_heads()?;
            let outer = num_k_heads.into();
            let inner = (num_v_heads / num_k_heads).into();
            let size = u64::from(head_dim);
            let (skip, cell) = match name {
                "attn_qkv" | "ssm_conv1d" => (2 * outer * size, size),
                "attn_gate" | "ssm_out" => (0, size),
                "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt.bias" => (0, 1),
                _ => return Ok(None),
            };
            (inner > 1).then_some(Permutation { skip, outer, inner, cell })
        }
        _ => None,
    })
}
