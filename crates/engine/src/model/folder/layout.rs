//! How a tensor of `transformers` differs from its GGUF twin: in name, in order and in value.

use std::borrow::Cow;
use std::ops::Range;

use weftline_gguf::Format;

use super::config::Config;
use crate::model::recipe::gather;
use crate::model::{ModelError, Result};

const GLOBAL_NAMES: &[(&str, &str)] =
    &[("embed_tokens", "token_embd"), ("norm", "output_norm"), ("lm_head", "output")];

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

/// After `skip` indices, transposes each grid of `outer` by `inner` cells of `cell` indices.
#[derive(Clone, Copy)]
struct Transpose {
    skip: u64,
    outer: u64,
    inner: u64,
    cell: u64,
}

impl Transpose {
    /// Where the index is stored.
    fn source(&self, index: u64) -> u64 {
        let Some(index) = index.checked_sub(self.skip) else { return index };
        let place = index / self.cell;
        let cells = self.outer * self.inner;
        let grid = place / cells;
        let place = place % cells;
        let stored = grid * cells + place % self.outer * self.inner + place / self.outer;
        self.skip + stored * self.cell + index % self.cell
    }

    fn fits(&self, length: u64) -> bool {
        length
            .checked_sub(self.skip)
            .is_some_and(|rest| rest.is_multiple_of(self.outer * self.inner * self.cell))
    }
}

/// What turns stored rows into GGUF's.
#[derive(Default)]
pub struct Layout {
    rows: Option<Transpose>,
    columns: Option<Transpose>,
    /// Whether the values become F32, as GGUF's vectors and convolutions are.
    pub widens: bool,
    /// Changes each value of a tensor that widens.
    map: Option<fn(f32) -> f32>,
}

impl Layout {
    /// The stored rows that hold `rows`.
    pub fn span(&self, rows: Range<u64>) -> Range<u64> {
        let Some(order) = self.rows else { return rows };
        let sources = rows.map(|row| order.source(row));
        sources.clone().min().unwrap_or(0)..sources.max().map_or(0, |last| last + 1)
    }

    /// Makes `rows` from the bytes of their [`span`](Self::span).
    pub fn arrange<'a>(
        &self,
        mut bytes: Cow<'a, [u8]>,
        format: Format,
        columns: u64,
        rows: Range<u64>,
    ) -> Result<Cow<'a, [u8]>> {
        if let Some(order) = self.rows {
            let first = self.span(rows.clone()).start;
            let row_bytes = format.bytes_for(columns) as usize;
            bytes = gather(&bytes, row_bytes, rows.clone().map(|row| order.source(row) - first)).into();
        }
        if let Some(order) = self.columns {
            let cells = (0..(rows.end - rows.start) * columns / order.cell).map(|cell| cell * order.cell);
            let sources = cells.map(|at| (at - at % columns + order.source(at % columns)) / order.cell);
            bytes = gather(&bytes, format.bytes_for(order.cell) as usize, sources).into();
        }
        if self.widens {
            let values: Vec<f32> =
                format.decode(&bytes)?.into_iter().map(self.map.unwrap_or(|x| x)).collect();
            bytes = Format::F32.encode(&values)?.into();
        }
        Ok(bytes)
    }
}

/// The GGUF name, shape and layout of a stored tensor, or nothing if a text model has no use for it.
/// A tensor that is not known keeps its name, under which it will be refused.
pub fn translate(
    stored: &str,
    shape: &[usize],
    config: &Config,
) -> Result<Option<(String, Vec<u64>, Layout)>> {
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
        return Ok(Some((stored.into(), dims, Layout::default())));
    };

    let mut layout = Layout { widens: dims.len() == 1 || name == "ssm_conv1d", ..Layout::default() };
    if config.architecture == "qwen35" {
        match name {
            "ffn_norm" => name = "post_attention_norm",
            "ssm_a" => layout.map = Some(|log| -log.exp()),
            "ssm_conv1d" => dims.retain(|&dim| dim != 1),
            _ => {}
        }
        if name.ends_with("_norm") && name != "ssm_norm" {
            layout.map = Some(|offset| 1.0 + offset);
        }
    }
    if let Some(order) = order(name, config)? {
        // The order is that of a layer's outputs, but for the one layer that reads the reordered heads.
        let by_column = dims.len() == 1 || name == "ssm_out";
        if dims.is_empty() || !order.fits(if by_column { dims[0] } else { dims[1..].iter().product() }) {
            return Err(wrong_shape(dims, "the heads that config.json describes"));
        }
        *(if by_column { &mut layout.columns } else { &mut layout.rows }) = Some(order);
    }
    Ok(Some((format!("{prefix}{name}{}", &path[stem.len()..]), dims, layout)))
}

fn order(name: &str, config: &Config) -> Result<Option<Transpose>> {
    Ok(match (config.architecture, name) {
        // RoPE's pairs are the halves of a head in `transformers`, but adjacent in GGUF.
        ("llama", "attn_q" | "attn_k") => {
            Some(Transpose { skip: 0, outer: 2, inner: config.head_size()?.div_ceil(2).into(), cell: 1 })
        }
        // Value heads are grouped by their key head in `transformers`, but cycle through them in GGUF.
        ("qwen35", _) => {
            let (key_heads, heads, size) = config.linear_heads()?;
            let outer = key_heads.into();
            let inner = (heads / key_heads).into();
            let size = u64::from(size);
            let (skip, cell) = match name {
                "attn_qkv" | "ssm_conv1d" => (2 * outer * size, size),
                "attn_gate" | "ssm_out" => (0, size),
                "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt.bias" => (0, 1),
                _ => return Ok(None),
            };
            (inner > 1).then_some(Transpose { skip, outer, inner, cell })
        }
        _ => None,
    })
}
